"""Qwen3: each head's queries and keys are normalised."""

from models.families import Family, all_alike

FAMILY = Family(
    "Qwen3ForCausalLM",
    all_alike(qk_norm="head"),
    defaults={"num_key_value_heads": 32, "max_position_embeddings": 32768, "head_dim": 128},
    read_config=lambda config: config | {"sliding_window": None},  # A window needs `use_sliding_window`.
)
