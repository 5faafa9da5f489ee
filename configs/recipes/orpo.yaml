# Supervised and preference training in one, on pairs, with no reference.
defaults: [dpo, _self_]
name: orpo

trainer:
  _target_: trainers.orpo_trainer.ORPOTrainer
  groups:
    slow:
      lr: 8.0e-6
