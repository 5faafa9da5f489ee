"""Gemma 3: five sliding-window layers for each full one, and norms before and after each block."""

from typing import Any

import flax.linen as nn
from pydantic import PositiveFloat, PositiveInt

from configs.schema.base import Section
from models.families import (
    Family,
    LayerTypes,
    attention_of_type,
    layer_types,
    read_two_ropes,
    with_interval,
    write_two_ropes,
)
from models.layers.layer import NORMS_AROUND, LayerKind
from models.layers.mlp import MLPSpec


class Options(Section):
    layer_types: LayerTypes = None
    query_pre_attn_scalar: PositiveInt = 256
    rope_local_base_freq: PositiveFloat = 10000.0
    final_logit_softcapping: PositiveFloat | None = None


def layers(shape: Any) -> list[LayerKind]:
    own = {"scale": shape.options.query_pre_attn_scalar**-0.5, "qk_norm": "head"}
    mlp = MLPSpec(shape.intermediate_size, nn.gelu)
    return [LayerKind(attention_of_type(shape, kind, **own), mlp, NORMS_AROUND) for kind in layer_types(shape, 6)]


FAMILY = Family(
    "Gemma3ForCausalLM",
    layers,
    Options,
    defaults={
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "pad_token_id": 0,
        "tie_word_embeddings": True,
        "sliding_window": 4096,
        "rope_theta": 1e6,
    },
    fixed={
        "hidden_activation": "gelu_pytorch_tanh",
        "attn_logit_softcapping": None,
        "use_bidirectional_attention": False,
    },
    read_config=lambda config: read_two_ropes(with_interval(config, "sliding_window_pattern")),
    write_config=write_two_ropes,
    unembedded_tokens=("<image_soft_token>",),  # in the sizes without a vision tower
    reward_class_suffix="TextForSequenceClassification",
    has_window=True,
    has_centred_norms=True,
    embedding_scale=lambda shape: shape.hidden_size**0.5,
    logit_cap=lambda shape: shape.options.final_logit_softcapping,
)
