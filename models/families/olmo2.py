"""OLMo 2: norms follow each block, and those of the queries and keys span all heads."""

from typing import Any

from models.families import Family, attention
from models.layers.layer import NORMS_AFTER, LayerKind
from models.layers.mlp import MLPSpec


def layers(shape: Any) -> list[LayerKind]:
    kind = LayerKind(attention(shape, qk_norm="projection"), MLPSpec(shape.intermediate_size), NORMS_AFTER)
    return [kind] * shape.num_hidden_layers


FAMILY = Family("Olmo2ForCausalLM", layers, defaults={"rms_norm_eps": 1e-5, "pad_token_id": 1})
