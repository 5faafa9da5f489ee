"""Mixtral: Mistral with experts in every layer."""

from typing import Any

from pydantic import PositiveInt

from configs.schema.base import Section
from models.families import Family, attention, mistral
from models.layers.experts import ExpertsSpec
from models.layers.layer import LayerKind


class Options(Section):
    num_local_experts: PositiveInt = 8
    num_experts_per_tok: PositiveInt = 2


def layers(shape: Any) -> list[LayerKind]:
    options = shape.options
    experts = ExpertsSpec(options.num_local_experts, options.num_experts_per_tok, shape.intermediate_size, True)
    return [LayerKind(attention(shape), experts)] * shape.num_hidden_layers


FAMILY = Family(
    "MixtralForCausalLM",
    layers,
    Options,
    defaults={**mistral.FAMILY.defaults, "sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
    fixed={"router_jitter_noise": 0.0},
    separate_expert_modules={"mlp": "block_sparse_moe", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"},
    has_window=True,
)
