"""Ministral 3: Mistral with YaRN, and queries that grow with each original context that lies before them."""

from typing import Any

from pydantic import NonNegativeFloat

from horizonlm_base.errors import UserError
from configs.schema.base import Section
from models.families import Family, all_alike, with_default_rope, write_rope_parameters
from models.layers.layer import LayerKind
from models.rope import Rotary

_GROWTH = "llama_4_scaling_beta"
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "attention_factor": 1.0,
    _GROWTH: 0.1,
}


class Options(Section):
    llama_4_scaling_beta: NonNegativeFloat = 0.0


def layers(shape: Any) -> list[LayerKind]:
    if shape.rope.factor is None:  # transformers takes the original length from YaRN's settings.
        raise UserError("A ministral3 model needs YaRN. Set model.rope.type=yarn, and model.rope.factor, at least 1.")
    rotary = Rotary(shape.rope, shape.head_dim, query_growth=shape.options.llama_4_scaling_beta)
    return all_alike(rotary=rotary)(shape)


FAMILY = Family(
    "Ministral3ForCausalLM",
    layers,
    Options,
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
        "pad_token_id": 11,
    },
    read_config=lambda config: with_default_rope(config, _YARN),
    write_config=lambda config: write_rope_parameters(config, _GROWTH),
    has_window=True,
    rope_types=("yarn",),
)
