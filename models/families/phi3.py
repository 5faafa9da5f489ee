"""Phi-3, Phi-3.5 and Phi-4: fused projections, a rotation of part of each head, and LongRoPE."""

from typing import Any

from pydantic import Field

from configs.schema.base import Section
from models.families import Config, Family, all_alike
from models.layers.layer import LayerKind
from models.rope import Rotary

_ORIGINAL = "original_max_position_embeddings"


class Options(Section):
    partial_rotary_factor: float = Field(default=1.0, gt=0, le=1)


def layers(shape: Any) -> list[LayerKind]:
    return all_alike(rotary=Rotary(shape.rope, int(shape.head_dim * shape.options.partial_rotary_factor)))(shape)


def read_config(config: Config) -> Config:
    def read(rope: Config | None) -> Config | None:
        if not rope or rope.get("rope_type", rope.get("type")) not in ("longrope", "su", "yarn"):  # its older names
            return rope
        return rope | {"rope_type": "longrope", _ORIGINAL: config[_ORIGINAL]}

    return config | {key: read(config.get(key)) for key in ("rope_parameters", "rope_scaling")}


def write_config(config: Config) -> Config:
    """transformers 4 takes only the type and the two lists in `rope_scaling`."""
    if not (rope := dict(config["rope_scaling"] or {})):
        return config
    rope["type"], original = rope.pop("rope_type"), rope.pop(_ORIGINAL)
    if rope["factor"] == config["max_position_embeddings"] / original:
        del rope["factor"]
    return config | {"rope_scaling": rope, _ORIGINAL: original}


FAMILY = Family(
    "Phi3ForCausalLM",
    layers,
    Options,
    defaults={"max_position_embeddings": 4096, _ORIGINAL: 4096, "rms_norm_eps": 1e-5, "pad_token_id": 32000},
    fixed={"resid_pdrop": 0.0, "embd_pdrop": 0.0},
    read_config=read_config,
    write_config=write_config,
    stored_modules={
        "self_attn.qkv_proj": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "mlp.gate_up_proj": ("mlp.gate_proj", "mlp.up_proj"),
    },
    has_window=True,
    rope_types=("longrope",),
)
