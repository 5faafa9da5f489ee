# A reward model from your own model and your own pairs: one epoch, with a scalar head in place of the model's own.
defaults: [sft, _self_]
name: reward


trainer:
  _target_: trainers.reward_trainer.RewardTrainer
  groups:
    slow:
      lr: 1.0e-4
