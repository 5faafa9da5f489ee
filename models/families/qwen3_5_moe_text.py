"""Qwen3.5 with experts in every layer, beside one that all tokens share."""

import dataclasses
from typing import Any

from pydantic import PositiveInt

from models.families import qwen3_5_text as dense
from models.layers.experts import ExpertsSpec
from models.layers.layer import LayerKind
from models.layers.mlp import MLPSpec


class Options(dense.Options):
    num_experts: PositiveInt = 256
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 512
    shared_expert_intermediate_size: PositiveInt = 512


def experts(shape: Any, renormalises: bool = True) -> ExpertsSpec:
    own, shared = shape.options, MLPSpec(shape.options.shared_expert_intermediate_size)
    return ExpertsSpec(own.num_experts, own.num_experts_per_tok, own.moe_intermediate_size, renormalises, shared)


def layers(shape: Any) -> list[LayerKind]:
    """No layer has an MLP of `intermediate_size`."""
    return [dataclasses.replace(kind, mlp=experts(shape)) for kind in dense.layers(shape)]


FAMILY = dataclasses.replace(
    dense.FAMILY,
    class_name="Qwen3_5MoeForCausalLM",
    layers=layers,
    options=Options,
    defaults={**dense.FAMILY.defaults, "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2},
    reward_class_suffix=None,
)
