# @package _global_
# These rules shard every matrix over all the mesh's axes but `data`.
model:
  sharding:
    rules:
      # The embedding and the head are split along the hidden axis, since device counts seldom divide a vocabulary.
      - {pattern: ^embed_tokens, spec: [null, [fsdp, expert, sequence, tensor]]}
      - {pattern: ^lm_head/, spec: [[fsdp, expert, sequence, tensor], null], optional: true}
      - {pattern: experts/(gate|up)_proj/kernel, spec: [null, expert, [fsdp, sequence], tensor], optional: true}
      - {pattern: experts/down_proj/kernel, spec: [null, expert, tensor, [fsdp, sequence]], optional: true}
      - {pattern: experts/.*/lora_, spec: [null, expert], optional: true}
      - {pattern: (q|k|v|z|gate|up)_proj/kernel, spec: [null, [fsdp, expert, sequence], tensor]}
      - {pattern: (o|down)_proj/kernel, spec: [null, tensor, [fsdp, expert, sequence]]}
