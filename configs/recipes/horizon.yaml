# Trains your model for one epoch on your horizons, which are rows of related conversations.
defaults: [parts/sharding, _self_]

name: horizon
initialization: ???

data:
  dataset:
    path: ???

trainer:
  global_batch_size: 8
  aux_loss_weight: 0.1
  groups:
    slow:
      _target_: optax.adamw
      lr: 3.0e-5
      b1: 0.9
      b2: 0.95
      eps: 1.0e-6
      weight_decay: 0.0
      warmup_steps: 0.05
      decay_steps: 0.2
  checkpoint:
    resume_interval: 50
