# Distils a teacher into your model for one epoch, on the data's answers unless trainer.on_policy is set.
defaults: [sft, _self_]
name: distill

trainer:
  _target_: trainers.distill_trainer.DistillTrainer
  teacher: ???
