# Preference training on answers that are each labelled true or false, or on pairs, against a frozen copy of the model.
defaults: [dpo, _self_]
name: kto

trainer:
  _target_: trainers.kto_trainer.KTOTrainer
