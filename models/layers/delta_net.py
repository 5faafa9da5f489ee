"""Gated DeltaNet (Yang et al., 2024): in place of attention, each head keeps a matrix that tokens write and read."""

import functools
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.tree_util import Partial

from models.kernels.attention import ATTENTION_RESIDUALS
from models.kernels.delta_rule import (
    DeltaInputs,
    DeltaSettings,
    RecurrentState,
    delta_rule,
    next_token,
    with_final_states,
)
from models.layers.base import Block, BlockConfig, CacheAccess, Context, MixerSpec, PackedRows, RMSNorm
from models.layers.mlp import gated
from models.parameters import ParameterSpec, Table, projection
from models.token_layout import CachingMix, Mix, in_lanes
from sharding.collectives import recur_over_whole_rows
from sharding.platforms import Platform


@dataclass(frozen=True)
class DeltaNetSpec(MixerSpec):
    heads: int  # value heads
    kv_heads: int  # query and key heads
    key_dim: int
    value_dim: int
    taps: int  # the length of the convolution
    name: str = "linear_attn"
    is_always_recomputed = True  # The backward pass would otherwise keep the state of every chunk.

    @property
    def inputs(self) -> dict[str, tuple[int, int]]:
        """The number and the width of the heads of queries, keys and values."""
        return {
            "q": (self.kv_heads, self.key_dim),
            "k": (self.kv_heads, self.key_dim),
            "v": (self.heads, self.value_dim),
        }

    def parameters(self, hidden: int, centred_norms: bool) -> Table:
        """DeltaNet's own norm is never centred."""
        table: Table = {}
        for letter, (heads, width) in self.inputs.items():
            table |= projection(f"{letter}_proj", hidden=hidden, heads=heads * width)
            filters = ParameterSpec.of("filter", "normal", heads=heads * width, one=1, tap=self.taps)
            table[f"{letter}_conv/kernel"] = filters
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

    def prepare(self, rows: PackedRows) -> tuple[Mix, None]:
        return in_lanes(delta_rule, rows.lanes)(rows.layout), None

    def forward(self, config: BlockConfig, hidden: jax.Array, context: Context, shared: Any) -> tuple[jax.Array, Any]:
        return DeltaNet(config, name=self.name)(hidden, context), shared

    def multiplications(self, tokens: int, attended_pairs: int) -> int:
        """Each token takes three products with the state."""
        return 3 * tokens * self.heads * self.key_dim * self.value_dim

    @property
    def kept_features(self) -> int:
        return 2 * self.kv_heads * self.key_dim + 3 * self.heads * self.value_dim

    def sequence_parallel(self, mix: Mix) -> Mix:
        return Partial(recur_over_whole_rows, mix)

    @property
    def sequence_parallel_heads(self) -> tuple[str, int]:
        return "num_key_value_heads", self.kv_heads

    @property
    def remembers(self) -> float:
        return 0

    def page_types(self, platform: Platform, dtype: Any, parts: int) -> RecurrentState:
        matrix = jax.ShapeDtypeStruct((self.heads // parts, self.key_dim, self.value_dim), jnp.float32)
        recent = (matrix.update(shape=(heads // parts, self.taps - 1, width)) for heads, width in self.inputs.values())
        return RecurrentState(matrix, tuple(recent))

    def prefill(self, mix: Mix, cache: CacheAccess) -> CachingMix:
        states = cache.table.pages[:, 0]

        def read(*inputs: Any) -> tuple[jax.Array, RecurrentState]:
            output, finals = with_final_states(cache.layout, 1 + jnp.arange(len(states)), *inputs)
            return output, jax.tree.map(
                lambda old, new: old.at[cache.layer, states].set(new, mode="drop"), cache.pool, finals
            )

        return read

    def decode(self, cache: CacheAccess) -> CachingMix:
        """Row `n` has state `n`, so the states are updated where they lie, without a gather."""
        return functools.partial(next_token, cache.pool, cache.layer, cache.layout.segments[:, 0] > 0)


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
        settings = DeltaSettings(filters, self.config.platform)
        mixed = context.mix(DeltaInputs(features, log_decay, nn.sigmoid(strength)), settings)
        mixed = checkpoint_name(mixed, ATTENTION_RESIDUALS)
        mixed = RMSNorm(self.config.norm.epsilon)(mixed, self.weights("norm")["scale"])
        mixed = gated(nn.silu, heads("z_proj", spec.value_dim), mixed)
        return self.linear("o_proj", mixed.reshape(*hidden.shape[:2], -1))
