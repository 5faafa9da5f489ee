"""Qwen3-Next: the layers of Qwen3.5 with experts, in files that group DeltaNet's projections by key head."""

import dataclasses
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from models.families import qwen3_5_moe_text, qwen3_5_text, qwen3_moe
from models.layers.layer import LayerKind


class Options(qwen3_5_moe_text.Options):
    num_experts: PositiveInt = 512
    num_experts_per_tok: PositiveInt = 10
    norm_topk_prob: bool = True
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: tuple[NonNegativeInt, ...] | None = None


def layers(shape: Any) -> list[LayerKind]:
    experts = qwen3_5_moe_text.experts(shape, renormalises=shape.options.norm_topk_prob)
    return qwen3_moe.with_experts(shape, qwen3_5_text.layers(shape), experts)


def _in_delta_net(*modules: str) -> tuple[str, ...]:
    return tuple(f"linear_attn.{module}" for module in modules)


FAMILY = dataclasses.replace(
    qwen3_5_moe_text.FAMILY,
    class_name="Qwen3NextForCausalLM",
    layers=layers,
    options=Options,
    defaults={
        **qwen3_5_moe_text.FAMILY.defaults,
        "vocab_size": 151936,
        "intermediate_size": 5632,
        "num_hidden_layers": 48,
    },
    fixed={},
    write_config=dict,
    renamed={".linear_attn.o_proj.": ".linear_attn.out_proj."},
    stored_modules={
        "linear_attn.in_proj_qkvz": _in_delta_net("q_proj", "k_proj", "v_proj", "z_proj"),
        "linear_attn.in_proj_ba": _in_delta_net("in_proj_b", "in_proj_a"),
        "linear_attn.conv1d": _in_delta_net("q_conv", "k_conv", "v_conv"),
    },
    interleaved=lambda shape: dict.fromkeys(("in_proj_qkvz", "in_proj_ba"), shape.options.linear_num_key_heads),
    reward_class_suffix="ForSequenceClassification",
)
