# Trains your model with ORPO on preference pairs: supervised and preference training in one, with no reference model.
defaults: [dpo, _self_]
name: orpo

trainer:
  _target_: trainers.orpo_trainer.ORPOTrainer
  groups:
    slow:
      lr: 8.0e-6
