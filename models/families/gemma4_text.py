"""Gemma 4: Gemma 3 with wider heads in full layers. Some sizes share keys, or add per-layer embeddings or experts."""

import dataclasses
import functools
from typing import Any, Literal

import flax.linen as nn
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from horizonlm_base.errors import UserError
from configs.schema.base import Section
from models.families import (
    FULL,
    Config,
    Family,
    LayerTypes,
    attention_of_type,
    gemma3_text,
    layer_types,
    read_two_ropes,
    write_two_ropes,
)
from models.layers.layer import NORMS_AROUND, LayerInputSpec, LayerKind
from models.layers.mlp import MLPSpec, gated
from models.layers.parallel_experts import ParallelExpertsSpec
from models.rope import Rotary

_INTERVAL = 6
_GEGLU = functools.partial(gated, nn.gelu)


class DenseOptions(Section):
    layer_types: LayerTypes = None
    global_head_dim: PositiveInt = 512
    num_global_key_value_heads: PositiveInt | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    rope_local_base_freq: PositiveFloat = 10000.0
    partial_rotary_factor: float = Field(default=0.25, gt=0, le=1)
    final_logit_softcapping: PositiveFloat | None = None
    use_bidirectional_attention: Literal["vision"] | None = None


class Options(DenseOptions):
    hidden_size_per_layer_input: NonNegativeInt | None = 256
    vocab_size_per_layer_input: NonNegativeInt = 262144
    enable_moe_block: bool = False
    num_experts: PositiveInt | None = None
    top_k_experts: PositiveInt | None = None
    moe_intermediate_size: PositiveInt | None = None


def layers(shape: Any) -> list[LayerKind]:
    changes: dict[str, Any] = {"layer_input": _layer_input(shape)}
    if shape.options.enable_moe_block:
        changes |= {"mlp": _experts(shape), "norms": NORMS_AROUND._replace(before_mlp=None)}
    return [dataclasses.replace(kind, **changes) for kind in dense_layers(shape)]


def dense_layers(shape: Any) -> list[LayerKind]:
    options, types = shape.options, [*layer_types(shape, _INTERVAL)[:-1], FULL]
    first_borrower = max(0, len(types) - options.num_kv_shared_layers)
    last_of_type = {kind: layer for layer, kind in enumerate(types[:first_borrower])}
    if last_of_type.keys() != set(types):
        raise UserError("model.options.num_kv_shared_layers leaves a type of layer with no keys to share. Lower it.")
    if options.num_global_key_value_heads and not options.attention_k_eq_v:
        raise UserError("model.options.num_global_key_value_heads has no effect without attention_k_eq_v.")
    full = {
        "name": "global_attn",
        "head_dim": options.global_head_dim,
        "kv_heads": options.num_global_key_value_heads or shape.num_key_value_heads,
        "keys_are_values": options.attention_k_eq_v,
        "rotary": Rotary(shape.rope, options.global_head_dim, options.partial_rotary_factor),
    }

    def kind_of(layer: int, kind: str) -> LayerKind:
        borrows, lends = layer >= first_borrower, layer == last_of_type[kind] and kind in types[first_borrower:]
        sharing = "borrows" if borrows else "lends" if lends else None
        own = {"scale": 1.0, "qk_norm": "head", "has_value_norm": True, "sharing": sharing}
        mixer = attention_of_type(shape, kind, **own, **(full if kind == FULL else {}))
        mlp = MLPSpec(shape.intermediate_size, nn.gelu)
        if borrows and options.use_double_wide_mlp:
            mlp = MLPSpec(2 * shape.intermediate_size, nn.gelu, "wide_mlp")
        return LayerKind(mixer, mlp, NORMS_AROUND, has_output_scale=True)

    return [kind_of(layer, kind) for layer, kind in enumerate(types)]


def _experts(shape: Any) -> ParallelExpertsSpec:
    own = shape.options
    if not (own.num_experts and own.top_k_experts and own.moe_intermediate_size):
        raise UserError("model.options.enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size.")
    if own.use_double_wide_mlp and own.num_kv_shared_layers:
        raise UserError("model.options.use_double_wide_mlp is not supported beside enable_moe_block.")
    sizes, dense = (
        (own.num_experts, own.top_k_experts, own.moe_intermediate_size),
        MLPSpec(shape.intermediate_size, nn.gelu),
    )
    return ParallelExpertsSpec(*sizes, True, dense, gating=_GEGLU)


def _layer_input(shape: Any) -> LayerInputSpec | None:
    tokens, width = shape.options.vocab_size_per_layer_input, shape.options.hidden_size_per_layer_input
    if width and tokens < shape.vocab_size:
        raise UserError(
            f"The per-layer embeddings have {tokens} rows, so the vocabulary cannot have {shape.vocab_size}. Rename "
            "unused tokens in place of adding new ones."
        )
    return LayerInputSpec(tokens, width, nn.gelu) if width else None


def read_config(config: Config) -> Config:
    if config.get("rope_parameters"):  # without them, transformers takes its defaults, whatever the older keys say
        config = read_two_ropes(config | {"rope_scaling": None})
        full = config["rope_parameters"]
        is_proportional = full.get("rope_type") == "proportional"
        # A proportional rotation is a linear one in which the slowest pairs stand still.
        rope_type = (
            ("linear" if full.get("factor", 1) != 1 else "default") if is_proportional else full.get("rope_type")
        )
        share = full.get("partial_rotary_factor", 1.0) if is_proportional else 1.0
        config["rope_parameters"] = full | {"rope_type": rope_type, "partial_rotary_factor": share}
    else:
        config = config | {"rope_theta": 1e6, "rope_scaling": None, "partial_rotary_factor": 0.25}
    if "per_layer_config" in config:
        config |= _read_full_layers(config)
    elif not config.get("attention_k_eq_v"):
        config["num_global_key_value_heads"] = None
    return config


def _read_full_layers(config: Config) -> Config:
    """Newer files repeat the full layers' sizes for each of them."""
    given = {int(layer): own for layer, own in (config["per_layer_config"] or {}).items()}
    depth = config["num_hidden_layers"]
    types = config.get("layer_types") or [FULL * (layer % _INTERVAL == 0) for layer in range(1, depth + 1)]
    sizes = given.get(depth - 1, {})
    expected = {layer: sizes for layer, kind in enumerate([*types[:-1], FULL]) if kind == FULL and sizes}
    if given != expected or sizes.keys() - {"head_dim", "num_key_value_heads"}:
        raise ValueError("per_layer_config may only give all full layers one head_dim and one num_key_value_heads")
    return {
        "global_head_dim": sizes.get("head_dim", config["head_dim"]),
        "num_global_key_value_heads": sizes.get("num_key_value_heads"),
    }


def write_config(config: Config) -> Config:
    config = write_two_ropes(config)
    config["rope_parameters"][FULL] |= {
        "rope_type": "proportional",
        "partial_rotary_factor": config["partial_rotary_factor"],
    }
    older = ("rope_theta", "rope_scaling", "rope_local_base_freq", "partial_rotary_factor")
    return {key: value for key, value in config.items() if key not in older}


FAMILY = Family(
    "Gemma4ForCausalLM",
    layers,
    Options,
    defaults={**gemma3_text.FAMILY.defaults, "vocab_size": 262144, "num_hidden_layers": 30, "sliding_window": 512},
    fixed={"hidden_activation": "gelu_pytorch_tanh"},
    read_config=read_config,
    write_config=write_config,
    renamed={
        ".global_attn.": ".self_attn.",
        ".wide_mlp.": ".mlp.",
        ".mlp.gate.": ".router.proj.",
        ".mlp.router_norm.weight": ".router.scale",
        ".mlp.per_expert_scale": ".router.per_expert_scale",
        ".mlp.experts.": ".experts.",
        ".mlp.pre_": ".pre_",
        ".mlp.post_": ".post_",
        ".mlp.shared_expert.": ".mlp.",
    },
    fuses_experts=True,
    spare_tensors=r"\.self_attn\.(k|v)_(proj|norm)\.",  # of the layers that borrow
    reward_class_suffix=None,
    has_window=True,
    rope_types=("linear",),
    embedding_scale=gemma3_text.FAMILY.embedding_scale,
    logit_cap=lambda shape: shape.options.final_logit_softcapping,
)
