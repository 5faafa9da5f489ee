"""Gated DeltaNet (Yang et al., 2024): in place of attention, each head keeps a matrix that tokens write and read."""

from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from models.attention.delta_rule import DeltaInputs
from models.attention.layout import ATTENTION_RESIDUALS
from models.layers.block import Block, Context, rms_norm
from models.layers.mlp import gated
from models.parameters import ParameterSpec, Table, projection


@dataclass(frozen=True)
class DeltaNetSpec:
    heads: int
    """Of the values."""
    kv_heads: int
    """Of the queries and the keys."""
    key_dim: int
    value_dim: int
    taps: int
    """Of the convolution."""
    name: str = "linear_attn"

    @property
    def inputs(self) -> dict[str, tuple[int, int]]:
        """The heads and their width, of queries, keys and values."""
        return {
            "q": (self.kv_heads, self.key_dim),
            "k": (self.kv_heads, self.key_dim),
            "v": (self.heads, self.value_dim),
        }

    def parameters(self, hidden: int, centred_norms: bool) -> Table:
        """Its own norm is never centred."""
        table: Table = {}
        for letter, (heads, width) in self.inputs.items():
            table |= projection(f"{letter}_proj", hidden=hidden, heads=heads * width)
            table[f"{letter}_conv/kernel"] = ParameterSpec.of(
                "filter", "normal", heads=heads * width, one=1, tap=self.taps
            )
        return (
            table
            | projection("z_proj", hidden=hidden, heads=self.heads * self.value_dim)
            | projection("in_proj_a", hidden=hidden, heads=self.heads)
            | projection("in_proj_b", hidden=hidden, heads=self.heads)
            | {
                "A_log": ParameterSpec.of("bias", "log_rate", heads=self.heads)._replace(is_precise=True),
                "dt_bias": ParameterSpec.of("bias", "ones", heads=self.heads),
                "norm/scale": ParameterSpec.of("scale", "ones", head_dim=self.value_dim)._replace(is_precise=True),
            }
            | projection("o_proj", heads=self.heads * self.value_dim, hidden=hidden)
        )

    @property
    def kept_features(self) -> int:
        """Of each token, for the backward pass."""
        return 2 * self.kv_heads * self.key_dim + 3 * self.heads * self.value_dim

    @property
    def state_size(self) -> int:
        return self.heads * self.key_dim * self.value_dim


class DeltaNet(Block):
    @nn.compact
    def __call__(self, hidden: jax.Array, context: Context) -> jax.Array:
        spec: DeltaNetSpec = context.kind.mixer

        def heads(name: str, width: int) -> jax.Array:  # [batch, length, heads, width]
            return checkpoint_name(self.linear(name, hidden), ATTENTION_RESIDUALS).reshape(*hidden.shape[:2], -1, width)

        features = tuple(heads(f"{letter}_proj", width) for letter, (_, width) in spec.inputs.items())
        filters = tuple(
            self.weights(f"{letter}_conv")["kernel"].astype(jnp.float32).reshape(-1, width, spec.taps)
            for letter, (_, width) in spec.inputs.items()
        )
        step, strength = (heads(name, 1)[..., 0].astype(jnp.float32) for name in ("in_proj_a", "in_proj_b"))
        log_decay = -jnp.exp(self.weights("A_log").astype(jnp.float32)) * nn.softplus(step + self.weights("dt_bias"))
        mixed = context.mix(DeltaInputs(features, log_decay, nn.sigmoid(strength)), filters)
        mixed = checkpoint_name(mixed, ATTENTION_RESIDUALS)
        mixed = rms_norm(mixed, self.weights("norm")["scale"], self.setting.architecture.rms_norm_eps)
        return self.linear(
            "o_proj", gated(nn.silu, heads("z_proj", spec.value_dim), mixed).reshape(*hidden.shape[:2], -1)
        )
