# Trains marin-8b-instruct, which has the shape of Llama-3.1-8B, with DPO at a rising learning rate.
defaults: [parts/sharding, _self_]
name: marin-dpo
initialization: marin-community/marin-8b-instruct

model:
  vocab_size: 128256
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 128
  compute_dtype: bfloat16

data:
  dataset:
    path: ???
  collator:
    max_length: 4096
    max_prompt_length: 2048
    max_completion_length: 2048

trainer:
  _target_: trainers.dpo_trainer.DPOTrainer
  global_batch_size: 4
  epochs: 4
  beta: 0.5
  groups:
    slow:
      _target_: optax.adamw
      lr: 1.0e-7
      b1: 0.9
      b2: 0.999
      eps: 1.0e-8
      weight_decay: 0.01
      schedule: linear
      final_lr: 5.0e-7
  max_skipped_updates: 1
  log_interval: 5
  progress: json
  weight_stats: {pattern: .*, interval: 100}
  checkpoint:
    interval: 1000
    keep_last: 5
