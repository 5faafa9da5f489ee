"""Softmax attention with grouped queries, and the variations of it that the families use."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.tree_util import Partial

from models.kernels.attention import ATTENTION_RESIDUALS, AttentionShape
from models.kernels.paged import NO_PAGE, PAGED_ATTENTION
from models.kernels.paged_backends import paged_kernel
from models.layers.base import Block, BlockConfig, CacheAccess, Context, MixerSpec, PackedRows, RMSNorm, SharedKV
from models.parameters import ParameterSpec, Table, norm, projection
from models.rope import Rotary, Rotation, rotate
from models.token_layout import CachingMix, Mix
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
    has_output_bias: bool = False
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
        if self.has_sinks:
            table["sinks"] = ParameterSpec.of("bias", "zeros", heads=self.heads)
        if self.has_output_bias:
            table["o_proj/bias"] = ParameterSpec.of("bias", "zeros", hidden=hidden)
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

    @property
    def remembers(self) -> float:
        return self.window or math.inf

    def page_types(self, platform: Platform, dtype: Any, parts: int) -> Any:
        return paged_kernel(platform, own := self.split(parts)).page_types(own, dtype)

    def index_pages(self, platform: Platform, parts: int, pages: np.ndarray) -> Any:
        return paged_kernel(platform, self.split(parts)).index(pages)

    def prefill(self, mix: Mix, cache: CacheAccess) -> CachingMix:
        def attend(query: jax.Array, key: jax.Array, value: jax.Array, scale: float, **sinks: jax.Array) -> tuple:
            return mix(query, key, value, scale, **sinks), self._stored(cache, key, value)

        return attend

    def decode(self, cache: CacheAccess) -> CachingMix:
        """All rows are stored before any is read, so several may be consecutive tokens of one text."""
        layout, table = cache.layout, cache.table
        lengths = jnp.where(layout.segments[:, 0] > 0, layout.positions[:, 0] + 1 - table.offsets, 0)

        def attend(query: jax.Array, key: jax.Array, value: jax.Array, _: float, **sinks: jax.Array) -> tuple:
            own, pool = self.split(self.kv_heads // key.shape[2]), self._stored(cache, key, value)
            with jax.named_scope(PAGED_ATTENTION):
                kernel = paged_kernel(cache.platform, own)
                mixed = kernel.attend(own, pool, cache.layer, table, lengths, query[:, 0], **sinks)
            return mixed[:, None], pool

        return attend

    def _stored(self, cache: CacheAccess, key: jax.Array, value: jax.Array) -> Any:
        if not self.has_cache:
            return cache.pool
        rows, tokens = cache.layout.segments.ravel() - 1, cache.platform.page_tokens
        places = cache.layout.positions.ravel() - cache.table.offsets[rows]
        pages = jnp.where((rows >= 0) & (places >= 0), cache.table.pages[rows, places // tokens], NO_PAGE)
        kernel = paged_kernel(cache.platform, self.split(self.kv_heads // key.shape[2]))
        by_token = (jax.lax.collapse(each, 0, 2) for each in (key, value))
        return kernel.write(cache.pool, cache.layer, pages, places % tokens, *by_token)


class Attention(Block):
    @nn.nowrap
    def weights(self, name: str) -> Any:
        """The devices along `tensor` add up their outputs, so each adds its share of the output's bias."""
        weights, axis = super().weights(name), self.config.parallelism.tensor_axis
        if name == "o_proj" and "bias" in weights and axis:
            return {**weights, "bias": weights["bias"].astype(jnp.float32) / jax.lax.axis_size(axis)}
        return weights

    @nn.compact
    def __call__(self, hidden: jax.Array, context: Context, shared: SharedKV) -> tuple[jax.Array, dict]:
        spec: AttentionSpec = context.kind.mixer

        def in_heads(features: jax.Array, width: int = spec.head_dim) -> jax.Array:  # [batch, length, heads, width]
            return features.reshape(*hidden.shape[:2], -1, width)

        def norm_and_rotate(features: jax.Array, name: str, rotation: Rotation | None) -> jax.Array:
            if spec.qk_norm:  # The norm's gradient needs its inputs.
                features = checkpoint_name(features, NORM_INPUTS)
            if spec.qk_norm == "projection":
                features = self.norm(name, features, self.config.parallelism.tensor_axis)
            heads = self.norm(name if spec.qk_norm == "head" else None, in_heads(features))
            return rotate(heads, rotation) if rotation else heads

        query = self.linear("q_proj", hidden)
        if spec.has_output_gate:
            query, gate = jnp.split(in_heads(query, 2 * spec.head_dim), 2, axis=-1)
        if spec.sharing == "borrows":
            key, value = shared[spec.name]
        else:
            raw_key = self.linear("k_proj", hidden)
            key = norm_and_rotate(raw_key, "k_norm", context.rotation)
            value = in_heads(raw_key if spec.keys_are_values else self.linear("v_proj", hidden))
            if spec.has_value_norm:
                value = RMSNorm(self.config.norm.epsilon)(value, 1.0)
        if spec.sharing == "lends":
            shared = shared | {spec.name: (key, value)}
        query = norm_and_rotate(query, "q_norm", context.rotation and context.rotation.of_queries())
        chex.assert_shape([query, key, value], (*hidden.shape[:2], None, spec.head_dim))
        chex.assert_equal_shape([key, value])
        chex.assert_is_divisible(query.shape[2], key.shape[2])
        sinks = {"sinks": self.weights("sinks").astype(jnp.float32)} if spec.has_sinks else {}
        mixed = context.mix(query, key, value, spec.scale, **sinks)
        if spec.has_output_gate:
            gate = checkpoint_name(gate, ATTENTION_RESIDUALS)
            mixed = (mixed * nn.sigmoid(gate.astype(jnp.float32))).astype(hidden.dtype)
        return self.linear("o_proj", mixed.reshape(*hidden.shape[:2], -1)), shared
