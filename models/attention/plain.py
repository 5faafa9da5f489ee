"""Attention as its formula, in float32, with the whole score matrix: the standard for the other back ends."""

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.tree_util import Partial

from models.attention.layout import ATTENTION_RESIDUALS, Attend, TokenLayout, visibility
from models.matmul import contract


def plain_attention(layout: TokenLayout) -> Attend:
    return Partial(masked_attention, visibility(layout))


def masked_attention(visible: jax.Array, query: jax.Array, key: jax.Array, value: jax.Array, scale: float) -> jax.Array:
    """`visible` is `[batch, queries, keys]`."""
    query, key, value = checkpoint_name((query, key, value), ATTENTION_RESIDUALS)
    batch, length, _, dim = query.shape
    grouped = query.reshape(batch, length, key.shape[2], -1, dim)  # [batch, queries, kv_heads, group, dim]
    scores = contract("bqhgd,bkhd->bhgqk", grouped.astype(jnp.float32), key.astype(jnp.float32)) * scale
    weights = jax.nn.softmax(jnp.where(visible[:, None, None], scores, -jnp.inf))
    return contract("bhgqk,bkhd->bqhgd", weights, value.astype(jnp.float32)).reshape(query.shape).astype(query.dtype)
