"""The interface of attention kernels, and the reference that all must match."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.tree_util import Partial

from models.matmul import contract
from models.token_layout import TokenLayout, visibility

ATTENTION_RESIDUALS = "attention_residuals"
"""The `checkpoint_name` of what a kernel's backward pass needs from its forward pass."""
MASKED = -1e30  # A masked score is finite, so that a query that sees no key in a block gives no NaN.

Attend = Callable[..., jax.Array]
"""Takes queries `[batch, length, heads, dim]`, keys and values `[batch, length, kv_heads, dim]`, and the scale.

The keyword `sinks`, float32 `[heads]`, gives each head one more score in its softmax, whose value is 0.
"""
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
    has_sinks: bool = field(default=False, kw_only=True)

    def split(self, parts: int) -> "AttentionShape":
        """Returns the share of one of `parts` devices that divide the heads among themselves."""
        heads = self.heads // parts, self.kv_heads // parts
        return AttentionShape(*heads, self.head_dim, self.scale, self.window, has_sinks=self.has_sinks)


def softmax_beside(scores: jax.Array, sinks: jax.Array | None) -> jax.Array:
    """A softmax over the last axis, in which the `sinks` take their share. They broadcast with the other axes."""
    if sinks is None:
        return jax.nn.softmax(scores)
    return jnp.exp(scores - jnp.logaddexp(jax.nn.logsumexp(scores, axis=-1), sinks)[..., None])


def plain_attention(layout: TokenLayout) -> Attend:
    """Computes attention by its formula, in float32 and with the whole matrix of scores."""
    return Partial(_masked_attention, visibility(layout))


def _masked_attention(
    visible: jax.Array, query: jax.Array, key: jax.Array, value: jax.Array, scale: float, sinks: Any = None
) -> jax.Array:
    query, key, value = checkpoint_name((query, key, value), ATTENTION_RESIDUALS)
    batch, length, _, dim = query.shape
    grouped = query.reshape(batch, length, key.shape[2], -1, dim)  # [batch, queries, kv_heads, group, dim]
    scores = contract("bqhgd,bkhd->bhgqk", grouped.astype(jnp.float32), key.astype(jnp.float32)) * scale
    sinks = None if sinks is None else sinks.reshape(key.shape[2], -1, 1)
    weights = softmax_beside(jnp.where(visible[:, None, None], scores, -jnp.inf), sinks)
    return contract("bhgqk,bkhd->bqhgd", weights, value.astype(jnp.float32)).reshape(query.shape).astype(query.dtype)
