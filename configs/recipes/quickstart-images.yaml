# In about ten minutes on a laptop, SmolVLM-256M-Instruct learns to count and name the shapes in a picture.
defaults: [sft, _self_]

name: quickstart-images
initialization: HuggingFaceTB/SmolVLM-256M-Instruct

model:
  lora:
    rank: 16

data:
  dataset:
    path: builtin:shapes
  eval_dataset:
    path: builtin:shapes
    split: test
  collator:
    image_processor:
      do_image_splitting: false # The pictures are small, so one tile of each will do.

trainer:
  global_batch_size: 8
  epochs: 2
  groups:
    slow:
      lr: 5.0e-4
      warmup_steps: 2
      decay_steps: 0.5
  checkpoint:
    resume_interval: 10
  sample_held_out: 4
  sample_tokens: 16
  report: true
