# In minutes on a laptop, SmolLM2-135M-Instruct learns to answer small sums in few words, from a reward alone.
defaults: [grpo, _self_]

name: quickstart-grpo
initialization: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  dataset:
    path: builtin:sums
  eval_dataset:
    path: builtin:sums
    split: test
  collator:
    max_completion_length: 24

trainer:
  rewards: [math]
  max_steps: 16
  num_generations_eval: 2
  groups:
    slow:
      lr: 3.0e-5
      warmup_steps: 2
  report: true
