"""Attention as its formula, with the whole score matrix: the standard that the other back ends are held to."""

import jax
import jax.numpy as jnp

from models.attention.layout import TokenLayout, visibility
from models.matmul import contract


def masked_attention(query: jax.Array, key: jax.Array, value: jax.Array, visible: jax.Array) -> jax.Array:
    """`visible` is `[batch, queries, keys]`."""
    batch, length, _, dim = query.shape
    grouped = query.reshape(batch, length, key.shape[2], -1, dim)  # [batch, queries, kv_heads, group, dim]
    scores = contract("bqhgd,bkhd->bhgqk", grouped, key) * dim**-0.5
    weights = jax.nn.softmax(jnp.where(visible[:, None, None], scores, -jnp.inf))
    return contract("bhgqk,bkhd->bqhgd", weights.astype(value.dtype), value).reshape(query.shape).astype(query.dtype)


def plain_attention(query: jax.Array, key: jax.Array, value: jax.Array, layout: TokenLayout) -> jax.Array:
    indices = jnp.arange(query.shape[1])
    return masked_attention(query, key, value, visibility(layout, indices, indices))
