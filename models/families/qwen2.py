"""Qwen2 and Qwen2.5: queries, keys and values have biases."""

from models.families import Family, all_alike

FAMILY = Family(
    "Qwen2ForCausalLM",
    all_alike(has_bias=True),
    defaults={"num_key_value_heads": 32, "max_position_embeddings": 32768},
    read_config=lambda config: config | {"sliding_window": None},  # A window needs `use_sliding_window`.
)
