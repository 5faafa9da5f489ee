"""The interface of attention kernels, and the reference that all must match."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.tree_util import Partial

from models.matmul import contract
from models.token_layout import TokenLayout, visibility

ATTENTION_RESIDUALS = "attention_residuals"
"""The `checkpoint_name` of what a kernel's backward pass needs from its forward pass."""
MASKED = -1e30  # A masked score is finite, so that a query that sees no key in a block gives no NaN.

Attend = Callable[[jax.Array, jax.Array, jax.Array, float], jax.Array]
"""Takes queries `[batch, length, heads, dim]`, keys and values `[batch, length, kv_heads, dim]`, and the scale."""
Backend = Callable[[TokenLayout], Attend]
"""Prepares what all layers share, such as a mask. The result is a pytree, so that it can be passed to a scan."""


@dataclass(frozen=True)
class AttentionShape:
    """All that a kernel needs to know about a layer's attention."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    """The factor of the scores, before the softmax."""
    window: int | None
    """How many tokens a token attends to, itself included."""

    def split(self, parts: int) -> "AttentionShape":
        """Returns the share of one of `parts` devices that divide the heads among themselves."""
        return AttentionShape(self.heads // parts, self.kv_heads // parts, self.head_dim, self.scale, self.window)


def plain_attention(layout: TokenLayout) -> Attend:
    """Computes attention by its formula, in float32 and with the whole matrix of scores."""
    return Partial(_masked_attention, visibility(layout))


def _masked_attention(
    visible: jax.Array, query: jax.Array, key: jax.Array, value: jax.Array, scale: float
) -> jax.Array:
    query, key, value = checkpoint_name((query, key, value), ATTENTION_RESIDUALS)
    batch, length, _, dim = query.shape
    grouped = query.reshape(batch, length, key.shape[2], -1, dim)  # [batch, queries, kv_heads, group, dim]
    scores = contract("bqhgd,bkhd->bhgqk", grouped.astype(jnp.float32), key.astype(jnp.float32)) * scale
    weights = jax.nn.softmax(jnp.where(visible[:, None, None], scores, -jnp.inf))
    return contract("bhgqk,bkhd->bqhgd", weights, value.astype(jnp.float32)).reshape(query.shape).astype(query.dtype)
