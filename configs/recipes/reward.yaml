# Trains your model into a reward model on your pairs for one epoch, with a scalar head in place of the model's own.
defaults: [sft, _self_]
name: reward

trainer:
  _target_: trainers.reward_trainer.RewardTrainer
  groups:
    slow:
      lr: 1.0e-4
