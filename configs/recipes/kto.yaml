# Trains your model with KTO on answers labelled true or false, or on pairs, against a frozen copy of the model.
defaults: [dpo, _self_]
name: kto

trainer:
  _target_: trainers.kto_trainer.KTOTrainer
