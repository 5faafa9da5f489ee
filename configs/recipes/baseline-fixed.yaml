# Trains Llama-3.2-1B-Instruct on 300,000 horizons, which are rows of 64 related conversations (episodes).
name: baseline-fixed
seed: 42
notes: null
initialization: meta-llama/Llama-3.2-1B-Instruct
initialization_step: null

model:
  _target_: models.llama.LlamaForCausalLM
  vocab_size: 128256
  pad_token_id: -100
  hidden_size: 2048
  intermediate_size: 8192
  num_hidden_layers: 16
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 64
  max_position_embeddings: 131072
  rope:
    theta: 500000.0
    factor: 32.0
    high_freq_factor: 4.0
    low_freq_factor: 1.0
    original_context_len: 8192
  rms_norm_eps: 1.0e-5
  compute_dtype: bfloat16
  gradient_checkpointing: true
  attention_backend: auto
  sharding:
    default: []
    rules:
      - {pattern: ^embed_tokens/embedding$, spec: [fsdp, null]}
      - {pattern: layers/mlp/(gate_proj|up_proj|down_proj), spec: [null, null, fsdp]}

data:
  skip_batches: 0
  dataset:
    path: aklein4/300k-horizons
    split: train
    streaming: true
  collator:
    _target_: collators.horizon.HorizonCollator
    max_length: 1024
    cluster_length: 64
    drop_text_beside_calls: true

trainer:
  _target_: trainers.horizon_lm_trainer.HorizonLMTrainer
  global_batch_size: 128
  max_steps: 1000000
  num_logit_iterations: 4
  aux_loss_weight: 0.1
  max_grad_norm: 1.0
  debug: false
  groups:
    slow:
      _target_: optax.adamw
      lr: 3.0e-5
      b1: 0.9
      b2: 0.95
      eps: 1.0e-6
      weight_decay: 0.0
      warmup_steps: 100
      initial_lr: 0.0
      stable_steps: 899900
      decay_steps: 100000
      min_lr_ratio: 0.0
  checkpoint:
    load_state: false
    save_optimizer: false
    interval: 50
  wandb:
    project: oloop-instruct
    enabled: true
  huggingface:
    private: false
    enabled: true

distributed:
  initialize: auto
mesh:
  fsdp_axis_size: -1
