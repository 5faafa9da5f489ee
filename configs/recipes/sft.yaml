# Fine-tunes your model on your data for one epoch, with the loss on the answers.
defaults: [parts/sharding, _self_]

name: sft
initialization: ???

data:
  dataset:
    path: ???

trainer:
  _target_: trainers.sft_trainer.SFTTrainer
  global_batch_size: 32
  groups:
    slow:
      _target_: optax.adamw
      lr: 2.0e-5
      b1: 0.9
      b2: 0.95
      eps: 1.0e-8
      weight_decay: 0.0
      warmup_steps: 0.03
      decay_steps: 0.2
  checkpoint:
    resume_interval: 50
