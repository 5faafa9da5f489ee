"""Softmax attention with grouped queries, and the variations of it that the families use."""

import functools
from dataclasses import dataclass
from typing import Any, Literal

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.tree_util import Partial

from models.kernels.attention import ATTENTION_RESIDUALS, Attend, AttentionShape, KeysValues, cached_attention
from models.layers.base import Block, BlockConfig, Context, DecodeStep, MixerSpec, PackedRows, RMSNorm, SharedKV
from models.parameters import ParameterSpec, Table, norm, projection
from models.rope import Rotary, Rotation, rotate
from models.stacks import Stack
from models.token_layout import CachingMix, Mix, TokenLayout
from sharding.collectives import attend_to_whole_rows
from sharding.platforms import Platform

NORM_INPUTS = "qk_norm_inputs"
"""The `checkpoint_name` of the queries and keys before their norms."""


@dataclass(frozen=True)
class AttentionSpec(AttentionShape, MixerSpec):
    rotary: Rotary | None
    name: str = "self_attn"
    has_bias: bool = False
    """Whether the projections of queries, keys and values have a bias."""
    qk_norm: Literal["head", "projection"] | None = None
    """Whether queries and keys are normalised within each head, or over the whole projection."""
    has_value_norm: bool = False
    """Whether values are normalised too, without a learned scale."""
    keys_are_values: bool = False
    """Whether `k_proj` gives the values too."""
    has_output_gate: bool = False
    """Whether `q_proj` gives each head a sigmoid gate for its output, after its query."""
    sharing: Literal["lends", "borrows"] | None = None
    """A layer that borrows reuses the keys and values of the layer of the same `name` that lends."""

    def parameters(self, hidden: int, centred_norms: bool) -> Table:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        widths = {"q": {"heads": queries * (1 + self.has_output_gate)}}
        if self.sharing != "borrows":
            widths |= {letter: {"kv_heads": keys} for letter in ("k" if self.keys_are_values else "kv")}
        table: Table = {}
        for letter, width in widths.items():
            table |= projection(f"{letter}_proj", hidden=hidden, **width)
            if self.has_bias:
                table[f"{letter}_proj/bias"] = ParameterSpec.of("bias", "zeros", **width)
            if self.qk_norm and letter != "v":
                span = {"head_dim": self.head_dim} if self.qk_norm == "head" else width
                table |= norm(f"{letter}_norm", centred_norms, **span)
        return table | projection("o_proj", heads=queries, hidden=hidden)

    def prepare(self, rows: PackedRows) -> tuple[Mix, Rotation | None]:
        return rows.attention(self.window), rows.rotation(self.rotary)

    def forward(self, config: BlockConfig, hidden: jax.Array, context: Context, shared: Any) -> tuple[jax.Array, Any]:
        return Attention(config, name=self.name)(hidden, context, shared)

    def initial_shared(self, config: BlockConfig, hidden: jax.Array) -> SharedKV:
        if self.sharing != "lends":
            return {}
        tokens, axis = config.parallelism.enter(hidden).shape[:2], config.parallelism.tensor_axis
        heads = self.kv_heads // (jax.lax.axis_size(axis) if axis else 1)
        return {self.name: (jnp.zeros((*tokens, heads, self.head_dim), hidden.dtype),) * 2}

    def multiplications(self, tokens: int, attended_pairs: int) -> int:
        return 2 * attended_pairs * self.heads * self.head_dim

    @property
    def kept_features(self) -> int:
        return 2 * self.head_dim * (self.heads + self.kv_heads * (self.sharing != "borrows"))

    def sequence_parallel(self, mix: Mix) -> Mix:
        return Partial(attend_to_whole_rows, mix)

    @property
    def sequence_parallel_heads(self) -> tuple[str, int]:
        return "num_attention_heads", self.heads  # Key heads are repeated where they do not divide.

    @property
    def has_cache(self) -> bool:
        return self.sharing != "borrows"

    def cache_types(self, capacity: int, dtype: Any) -> KeysValues:
        keys = jax.ShapeDtypeStruct((self.kv_heads, self.head_dim, capacity), dtype)
        return KeysValues(keys, keys.update(shape=(self.kv_heads, capacity, self.head_dim)))

    def prefill(self, platform: Platform, mix: Mix, layout: TokenLayout, segments: jax.Array) -> CachingMix:
        return _with_keys_values(platform, mix)

    def decode(self, step: DecodeStep) -> CachingMix:
        prompts, answers = jax.tree.map(lambda bits: Stack(bits, step.dtype)[step.layer], (step.prompts, step.answers))
        attend = functools.partial(cached_attention, prompts, answers, step.groups, step.filled, self.window)
        return _with_keys_values(step.platform, attend)


def _with_keys_values(platform: Platform, attend: Attend) -> CachingMix:
    return lambda *inputs: (attend(*inputs), KeysValues(*map(platform.as_bits, inputs[1:3])))


class Attention(Block):
    @nn.compact
    def __call__(self, hidden: jax.Array, context: Context, shared: SharedKV) -> tuple[jax.Array, dict]:
        spec: AttentionSpec = context.kind.mixer

        def in_heads(features: jax.Array, width: int = spec.head_dim) -> jax.Array:  # [batch, length, heads, width]
            return features.reshape(*hidden.shape[:2], -1, width)

        def norm_and_rotate(features: jax.Array, name: str) -> jax.Array:
            if spec.qk_norm:  # The norm's gradient needs its inputs.
                features = checkpoint_name(features, NORM_INPUTS)
            if spec.qk_norm == "projection":
                features = self.norm(name, features, self.config.parallelism.tensor_axis)
            heads = self.norm(name if spec.qk_norm == "head" else None, in_heads(features))
            return rotate(heads, *context.rotation) if context.rotation else heads

        query = self.linear("q_proj", hidden)
        if spec.has_output_gate:
            query, gate = jnp.split(in_heads(query, 2 * spec.head_dim), 2, axis=-1)
        if spec.sharing == "borrows":
            key, value = shared[spec.name]
        else:
            raw_key = self.linear("k_proj", hidden)
            key = norm_and_rotate(raw_key, "k_norm")
            value = in_heads(raw_key if spec.keys_are_values else self.linear("v_proj", hidden))
            if spec.has_value_norm:
                value = RMSNorm(self.config.norm.epsilon)(value, 1.0)
        if spec.sharing == "lends":
            shared = shared | {spec.name: (key, value)}
        query = norm_and_rotate(query, "q_norm")
        chex.assert_shape([query, key, value], (*hidden.shape[:2], None, spec.head_dim))
        chex.assert_equal_shape([key, value])
        chex.assert_is_divisible(query.shape[2], key.shape[2])
        mixed = context.mix(query, key, value, spec.scale)
        if spec.has_output_gate:
            gate = checkpoint_name(gate, ATTENTION_RESIDUALS)
            mixed = (mixed * nn.sigmoid(gate.astype(jnp.float32))).astype(hidden.dtype)
        return self.linear("o_proj", mixed.reshape(*hidden.shape[:2], -1)), shared
