"""Attention over the keys and values of earlier calls, for generation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from models.architecture import Architecture
from models.attention.layout import TokenLayout
from models.attention.plain import masked_attention


class KVCache(NamedTuple):
    """`[layers, batch, slots, kv_heads, dim]` each; a layer sees its own slice. A token's slot is its position."""

    keys: jax.Array
    values: jax.Array

    @classmethod
    def empty(cls, architecture: Architecture, batch: int, slots: int, dtype: Any) -> "KVCache":
        shape = (architecture.num_hidden_layers, batch, slots, architecture.num_key_value_heads, architecture.head_dim)
        return cls(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))


def cached_attention(
    query: jax.Array, key: jax.Array, value: jax.Array, scale: float, layout: TokenLayout, cache: KVCache
) -> tuple[jax.Array, KVCache]:
    positions, slots = layout.positions, jnp.arange(cache.keys.shape[1])
    rows = jnp.arange(len(positions))[:, None]
    cache = KVCache(cache.keys.at[rows, positions].set(key), cache.values.at[rows, positions].set(value))
    visible = slots <= positions[..., None]  # [batch, queries, slots]
    if layout.earliest is not None:
        visible &= slots >= layout.earliest[..., None]
    return masked_attention(visible, query, cache.keys, cache.values, scale), cache
