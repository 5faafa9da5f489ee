"""Gemma 4 12B: dense Gemma 4 without per-layer embeddings."""

import dataclasses
from typing import Literal

from models.families import gemma4_text


class Options(gemma4_text.DenseOptions):
    use_bidirectional_attention: Literal["vision"] | None = "vision"


FAMILY = dataclasses.replace(
    gemma4_text.FAMILY,
    class_name="Gemma4UnifiedForCausalLM",
    layers=gemma4_text.dense_layers,
    options=Options,
    defaults={**gemma4_text.FAMILY.defaults, "max_position_embeddings": 262144, "sliding_window": 1024},
)
