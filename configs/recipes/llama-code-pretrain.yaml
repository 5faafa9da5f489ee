# Continues pre-training Llama-2-13B with a larger vocabulary, on code and C4 in equal parts.
# Float32 weights and gradients take 108 GB, more than a chip has, so they are sharded. The optimizer state is split
# among all devices, and is kept in host memory between updates.
defaults: [parts/sharding, _self_]

name: llama-code-pretrain
initialization: meta-llama/Llama-2-13b-chat-hf

model:
  vocab_size: 79458
  extend_vocabulary: true
  hidden_size: 5120
  intermediate_size: 13824
  num_hidden_layers: 40
  num_attention_heads: 40
  num_key_value_heads: 40
  head_dim: 128
  max_position_embeddings: 4096
  rope: {theta: 10000.0}
  rms_norm_eps: 1.0e-5
  tie_word_embeddings: false
  compute_dtype: bfloat16

data:
  mixture:
    code:
      path: ???
      streaming: true
    c4:
      path: allenai/c4
      name: en
      streaming: true
  collator:
    tokenizer_url: ???
    max_length: 2048
    overlong: keep_start

trainer:
  _target_: trainers.pretrain_trainer.PretrainTrainer
  global_batch_size: 4096
  max_steps: 4882
  groups:
    slow:
      _target_: optax.adamw
      lr: 1.0e-5
      b1: 0.9
      b2: 0.96
      eps: 1.0e-6
      weight_decay: 0.01
      schedule: linear
  shard_optimizer: true
  offload_optimizer: true
  checkpoint:
    interval: 250
