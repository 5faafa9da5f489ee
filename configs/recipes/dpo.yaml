# Trains your model with DPO on your preference pairs for one epoch, against a frozen copy of the model.
defaults: [sft, _self_]
name: dpo

trainer:
  _target_: trainers.dpo_trainer.DPOTrainer
  beta: 0.1
  groups:
    slow:
      lr: 1.0e-6
      warmup_steps: 0.1
