"""gpt-oss: attention with sinks and alternating windows, and experts with biases and a clamped activation."""

from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from pydantic import PositiveFloat, PositiveInt

from configs.schema.base import Section
from models.families import FULL, Config, Family, LayerTypes, attention, layer_types, with_default_rope
from models.layers.experts import ExpertsSpec
from models.layers.layer import LayerKind

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class Options(Section):
    layer_types: LayerTypes = None
    num_local_experts: PositiveInt = 128
    num_experts_per_tok: PositiveInt = 4
    swiglu_alpha: PositiveFloat = 1.702
    swiglu_limit: PositiveFloat = 7.0


@dataclass(frozen=True)
class ClampedSwiGLU:
    """A value at the limit has its whole gradient, as in PyTorch, where `jnp.clip` would give it half."""

    alpha: float
    limit: float

    def __call__(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        gate, wide = gate.astype(jnp.float32), up.astype(jnp.float32)
        gate = jnp.where(gate > self.limit, self.limit, gate)
        wide = jnp.where(jnp.abs(wide) > self.limit, jnp.sign(wide) * self.limit, wide)
        return ((wide + 1) * gate * nn.sigmoid(self.alpha * gate)).astype(up.dtype)


def layers(shape: Any) -> list[LayerKind]:
    """A softmax over the chosen experts equals one over all that is then renormalised."""
    own, mixer = shape.options, {"has_bias": True, "has_output_bias": True, "has_sinks": True}
    sizes = own.num_local_experts, own.num_experts_per_tok, shape.intermediate_size
    experts = ExpertsSpec(*sizes, True, gating=ClampedSwiGLU(own.swiglu_alpha, own.swiglu_limit), has_bias=True)
    windows = (None if kind == FULL else shape.sliding_window for kind in layer_types(shape, 2))
    return [LayerKind(attention(shape, window=window, **mixer), experts) for window in windows]


def read_config(config: Config) -> Config:
    count = {"num_local_experts": config["num_experts"]} if "num_experts" in config else {}
    return with_default_rope(config, _YARN) | count


FAMILY = Family(
    "GptOssForCausalLM",
    layers,
    Options,
    defaults={
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "sliding_window": 128,
        "rope_theta": 150000.0,
    },
    fixed={"attention_bias": True},
    read_config=read_config,
    write_config=lambda config: config | {"rope_scaling": config["rope_scaling"] or {"rope_type": "default"}},
    renamed={".mlp.gate.": ".mlp.router."},
    interleaved=lambda shape: {"gate_up_proj": shape.intermediate_size},
    fuses_experts=True,
    experts_have_outputs_last=True,
    has_window=True,
)
