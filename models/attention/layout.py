"""Where each token of a packed row stands, and so what it may attend to."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

ATTENTION_RESIDUALS = "attention_residuals"
"""Marks what a back end's backward pass needs of its forward pass, for the recomputation policy."""


class TokenLayout(NamedTuple):
    """Three int32 arrays `[batch, length]`. A segment's tokens are contiguous; segment 0 is padding."""

    positions: jax.Array
    segments: jax.Array
    branches: jax.Array

    @classmethod
    def unpacked(cls, batch: int, length: int) -> "TokenLayout":
        """One sequence a row."""
        positions = jnp.broadcast_to(jnp.arange(length, dtype=jnp.int32), (batch, length))
        return cls(positions, jnp.ones_like(positions), jnp.zeros_like(positions))


Attend = Callable[[jax.Array, jax.Array, jax.Array, TokenLayout], jax.Array]
"""Queries `[batch, length, heads, dim]`, keys and values `[batch, length, kv_heads, dim]` -> the queries' shape."""


def visibility(layout: TokenLayout, queries: jax.Array, keys: jax.Array) -> jax.Array:
    """`[batch, queries, keys]` for two lists of token indices.

    A token sees those up to itself in its segment that are on branch 0 or on its own branch.
    """
    key_branches = layout.branches[:, None, keys]
    return (
        (keys[None, :] <= queries[:, None])
        & (layout.segments[:, queries, None] == layout.segments[:, None, keys])
        & ((key_branches == 0) | (key_branches == layout.branches[:, queries, None]))
    )
