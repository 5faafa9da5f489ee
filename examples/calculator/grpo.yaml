# Rewards right answers, from which the model learns to call the calculator. docs/agents.md has the commands.
defaults: [grpo, _self_]

name: calculator-grpo
initialization: local_data/runs/calculator-sft

data:
  dataset:
    path: local_data/calculator/train.jsonl
  eval_dataset:
    path: local_data/calculator/test.jsonl
  collator:
    max_completion_length: 72

trainer:
  tools: [examples/calculator/calculator.py:calculator]
  rewards: [math]
  max_steps: 12
  global_batch_size: 4
  num_generations_eval: 2
  groups:
    slow:
      lr: 1.0e-5
      warmup_steps: 2
  report: true
