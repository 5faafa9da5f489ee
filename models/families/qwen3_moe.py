"""Qwen3-MoE: Qwen3 with many small experts, in all layers or in some."""

from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from configs.schema.base import Section
from models.families import Config, Family, attention
from models.layers.experts import ExpertsSpec
from models.layers.layer import LayerKind
from models.layers.mlp import MLPSpec


class Options(Section):
    num_experts: PositiveInt = 128
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: tuple[NonNegativeInt, ...] | None = None


def layers(shape: Any) -> list[LayerKind]:
    own, mixer, dense = shape.options, attention(shape, qk_norm="head"), MLPSpec(shape.intermediate_size)
    experts = ExpertsSpec(own.num_experts, own.num_experts_per_tok, own.moe_intermediate_size, own.norm_topk_prob)
    listed = set(own.mlp_only_layers or ())

    def is_dense(layer: int) -> bool:
        return layer in listed or (layer + 1) % own.decoder_sparse_step > 0

    return [LayerKind(mixer, dense if is_dense(layer) else experts) for layer in range(shape.num_hidden_layers)]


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
