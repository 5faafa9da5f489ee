"""Dense Granite: Llama with constant factors for the embedding, the scores, each block's output and the logits."""

from typing import Any

from pydantic import PositiveFloat

from configs.schema.base import Section
from models.families import Family, attention
from models.layers.layer import LayerKind
from models.layers.mlp import MLPSpec


class Options(Section):
    embedding_multiplier: PositiveFloat = 1.0
    attention_multiplier: PositiveFloat = 1.0
    residual_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0


def layers(shape: Any) -> list[LayerKind]:
    mixer, mlp = attention(shape, scale=shape.options.attention_multiplier), MLPSpec(shape.intermediate_size)
    return [LayerKind(mixer, mlp, residual_scale=shape.options.residual_multiplier)] * shape.num_hidden_layers


FAMILY = Family(
    "GraniteForCausalLM",
    layers,
    Options,
    reward_class_suffix=None,
    embedding_scale=lambda shape: shape.options.embedding_multiplier,
    logit_scale=lambda shape: 1 / shape.options.logits_scaling,
)
