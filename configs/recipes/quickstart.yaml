# In a few minutes on a laptop, SmolLM2-135M-Instruct learns to turn orders into ticket lines.
defaults: [horizon, _self_]

name: quickstart
initialization: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  dataset:
    path: builtin:orders
  eval_dataset:
    path: builtin:orders
    split: test
  max_eval_rows: 6

trainer:
  global_batch_size: 3
  max_steps: 20
  groups:
    slow:
      lr: 3.0e-4
      warmup_steps: 2
      decay_steps: 0.4
      min_lr_ratio: 0.1
  sample_prompts:
    - Could you send 12 crates of apricots to Tallinn by Friday?
  sample_tokens: 48
  report: true
