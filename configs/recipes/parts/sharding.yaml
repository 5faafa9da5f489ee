# @package _global_
# Every matrix is stored in as many shards as the mesh has devices, apart from those along `data`.
model:
  sharding:
    rules:
      # Along the hidden axis, which device counts divide more often than they divide a vocabulary.
      - {pattern: ^embed_tokens/, spec: [null, [fsdp, sequence, tensor]]}
      - {pattern: ^lm_head/, spec: [[fsdp, sequence, tensor], null], optional: true}
      - {pattern: (q|k|v|gate|up)_proj/kernel, spec: [null, [fsdp, sequence], tensor]}
      - {pattern: (o|down)_proj/kernel, spec: [null, tensor, [fsdp, sequence]]}
