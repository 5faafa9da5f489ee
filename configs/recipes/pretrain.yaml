# Continues pre-training your model on your text for one epoch, with the loss on every token.
defaults: [sft, _self_]

name: pretrain

trainer:
  _target_: trainers.pretrain_trainer.PretrainTrainer
  global_batch_size: 64
  groups:
    slow:
      lr: 3.0e-5
      min_lr_ratio: 0.1
