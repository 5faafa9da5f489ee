"""Qwen3-MoE: Qwen3 with many small experts, in all layers or in some."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from configs.schema.base import Section
from models.families import Config, Family, qwen3
from models.layers.experts import ExpertsSpec
from models.layers.layer import LayerKind


class Options(Section):
    num_experts: PositiveInt = 128
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: tuple[NonNegativeInt, ...] | None = None


def layers(shape: Any) -> list[LayerKind]:
    own = shape.options
    experts = ExpertsSpec(own.num_experts, own.num_experts_per_tok, own.moe_intermediate_size, own.norm_topk_prob)
    return with_experts(shape, qwen3.FAMILY.layers(shape), experts)


def with_experts(shape: Any, dense: Sequence[LayerKind], experts: ExpertsSpec) -> list[LayerKind]:
    """Puts `experts` in place of the MLP, except in the layers that the options keep dense."""
    listed, step = set(shape.options.mlp_only_layers or ()), shape.options.decoder_sparse_step
    return [
        kind if layer in listed or (layer + 1) % step else dataclasses.replace(kind, mlp=experts)
        for layer, kind in enumerate(dense)
    ]


def read_config(config: Config) -> Config:
    """The window needs `use_sliding_window`, which is refused. transformers 5 writes the experts under another name."""
    count = {"num_experts": config["num_local_experts"]} if "num_local_experts" in config else {}
    return config | count | {"sliding_window": None}


FAMILY = Family(
    "Qwen3MoeForCausalLM",
    layers,
    Options,
    defaults={"intermediate_size": 6144, "num_key_value_heads": 4, "max_position_embeddings": 32768},
    read_config=read_config,
)
