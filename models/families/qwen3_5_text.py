"""Dense Qwen3.5: three Gated DeltaNet layers for each layer of gated attention."""

from typing import Any, Literal

from pydantic import Field, PositiveInt

from configs.schema.base import Section
from models.families import FULL, Family, attention, layer_types, with_interval, write_rope_parameters
from models.layers.delta_net import DeltaNetSpec
from models.layers.layer import LayerKind
from models.layers.mlp import MLPSpec
from models.rope import Rotary

_LINEAR = "linear_attention"
_SECTIONS = 11, 11, 10
_IN_ROPE = ("partial_rotary_factor", "mrope_section", "mrope_interleaved")


class Options(Section):
    layer_types: tuple[Literal["full_attention", "linear_attention"], ...] | None = None
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_conv_kernel_dim: int = Field(default=4, ge=2)
    partial_rotary_factor: float = Field(default=0.25, gt=0, le=1)
    # These place the tokens of an image, and change nothing for text. transformers always interleaves.
    mrope_section: tuple[int, ...] | None = None
    mrope_interleaved: bool | None = None


def layers(shape: Any) -> list[LayerKind]:
    options = shape.options
    sections = shape.tower and (options.mrope_section or _SECTIONS)
    rotary = Rotary(shape.rope, int(shape.head_dim * options.partial_rotary_factor), sections=sections)
    full = attention(shape, rotary=rotary, qk_norm="head", has_output_gate=True)
    linear = DeltaNetSpec(
        options.linear_num_value_heads,
        options.linear_num_key_heads,
        options.linear_key_head_dim,
        options.linear_value_head_dim,
        options.linear_conv_kernel_dim,
    )
    mlp = MLPSpec(shape.intermediate_size)
    return [LayerKind(full if kind == FULL else linear, mlp) for kind in layer_types(shape, 4, _LINEAR)]


FAMILY = Family(
    "Qwen3_5ForCausalLM",
    layers,
    Options,
    defaults={
        "vocab_size": 248320,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32768,
    },
    fixed={"attn_output_gate": True},
    read_config=lambda config: with_interval(config, "full_attention_interval", _LINEAR),
    write_config=lambda config: write_rope_parameters(config, *_IN_ROPE),
    renamed={".linear_attn.z_proj.": ".linear_attn.in_proj_z.", ".linear_attn.o_proj.": ".linear_attn.out_proj."},
    stored_modules={
        "linear_attn.in_proj_qkv": ("linear_attn.q_proj", "linear_attn.k_proj", "linear_attn.v_proj"),
        "linear_attn.conv1d": ("linear_attn.q_conv", "linear_attn.k_conv", "linear_attn.v_conv"),
    },
    spare_tensors=r"^mtp\.",  # a head that drafts further tokens
    reward_class_suffix="TextForSequenceClassification",
    has_centred_norms=True,
)
