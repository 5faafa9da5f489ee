# Shows SmolLM2-135M-Instruct the form of a call. docs/agents.md has the commands.
defaults: [sft, _self_]

name: calculator-sft
initialization: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  dataset:
    path: local_data/calculator/demonstrations.jsonl
  collator:
    chat_template: examples/calculator/chat_template.jinja

trainer:
  global_batch_size: 8
  groups:
    slow:
      lr: 2.0e-4
