# Trains your model with SimPO on preference pairs, with no reference model: an answer's reward is its mean log-probability.
defaults: [dpo, _self_]
name: simpo

trainer:
  _target_: trainers.simpo_trainer.SimPOTrainer
  beta: 2.0
