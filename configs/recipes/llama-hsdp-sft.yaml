# Fine-tunes Llama-3.1-8B-Instruct on OpenCoder's stage-2 instructions. Each group of 8 devices shards one replica.
defaults: [parts/sharding, _self_]

name: llama-hsdp-sft
initialization: meta-llama/Llama-3.1-8B-Instruct

model:
  vocab_size: 128256
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 128
  max_position_embeddings: 131072
  rope: {theta: 500000.0, factor: 8.0}
  rms_norm_eps: 1.0e-5
  tie_word_embeddings: false
  compute_dtype: bfloat16

data:
  dataset:
    path: OpenCoder-LLM/opc-sft-stage2
    name: educational_instruct
  held_out: 4000
  last_batch: drop
  collator:
    max_length: 8192

trainer:
  _target_: trainers.sft_trainer.SFTTrainer
  global_batch_size: 768
  epochs: 20
  groups:
    slow:
      _target_: optax.adamw
      lr: 5.0e-5
      b1: 0.9
      b2: 0.999
      eps: 1.0e-8
      weight_decay: 5.0e-6
      schedule: cosine
      warmup_steps: 1000
      initial_lr: 1.0e-5
      final_lr: 1.0e-5
      floor_steps: 1000
  eval_interval: 125
  tensorboard: true
  checkpoint:
    interval: 125

mesh:
  data_axis_size: -1
  fsdp_axis_size: 8
