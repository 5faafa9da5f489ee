# Trains your model with GRPO on your prompts for one epoch, sampling 8 answers to each.
defaults: [sft, _self_]
name: grpo

data:
  collator:
    max_completion_length: 512

trainer:
  _target_: trainers.grpo_trainer.GRPOTrainer
  global_batch_size: 8
  groups:
    slow:
      lr: 1.0e-6
  checkpoint:
    resume_interval: 10
