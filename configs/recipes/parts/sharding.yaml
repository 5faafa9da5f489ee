# @package _global_
# Every matrix is stored in as many shards as the mesh has devices, apart from those along `data`.
model:
  sharding:
    rules:
      # Along the hidden axis, which device counts divide more often than they divide a vocabulary.
      - {pattern: ^embed_tokens, spec: [null, [fsdp, expert, sequence, tensor]]}
      - {pattern: ^lm_head/, spec: [[fsdp, expert, sequence, tensor], null], optional: true}
      - {pattern: experts/(gate|up)_proj/kernel, spec: [null, expert, [fsdp, sequence], tensor], optional: true}
      - {pattern: experts/down_proj/kernel, spec: [null, expert, tensor, [fsdp, sequence]], optional: true}
      - {pattern: experts/.*/lora_, spec: [null, expert], optional: true}
      - {pattern: (q|k|v|z|gate|up)_proj/kernel, spec: [null, [fsdp, expert, sequence], tensor]}
      - {pattern: (o|down)_proj/kernel, spec: [null, tensor, [fsdp, expert, sequence]]}
