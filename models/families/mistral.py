"""Mistral: every layer has a sliding window."""

from models.families import Family

FAMILY = Family(
    "MistralForCausalLM",
    defaults={"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    has_window=True,
)
