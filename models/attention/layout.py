"""Where each token of a packed row stands, and so what it may attend to."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

ATTENTION_RESIDUALS = "attention_residuals"
"""Marks what a back end's backward pass needs of its forward pass, for the recomputation policy."""


class TokenLayout(NamedTuple):
    """Int32 arrays `[batch, length]`. A segment's tokens are contiguous; segment 0 is padding."""

    positions: jax.Array
    segments: jax.Array
    branches: jax.Array
    earliest: jax.Array | None = None
    """With a sliding window, the earliest position that each token sees."""

    def within_window(self, window: int | None) -> "TokenLayout":
        return self._replace(earliest=self.positions - window + 1) if window else self

    @classmethod
    def unpacked(cls, batch: int, length: int) -> "TokenLayout":
        """One sequence a row."""
        positions = jnp.broadcast_to(jnp.arange(length, dtype=jnp.int32), (batch, length))
        return cls(positions, jnp.ones_like(positions), jnp.zeros_like(positions))


Attend = Callable[[jax.Array, jax.Array, jax.Array, float], jax.Array]
"""Queries `[batch, length, heads, dim]`, keys and values `[batch, length, kv_heads, dim]` and the scale of the
scores -> the queries' shape."""

Backend = Callable[[TokenLayout], Attend]
"""Does once what all layers share, such as building a mask. The result is a pytree, so it can be passed to a scan."""


class Places(NamedTuple):
    """All that visibility depends on, for tokens in any arrangement."""

    indices: jax.Array
    segments: jax.Array
    branches: jax.Array
    window: tuple[jax.Array, jax.Array] | None
    """Each token's position and the earliest that it sees."""

    @classmethod
    def of(cls, layout: TokenLayout) -> "Places":
        indices = jnp.broadcast_to(jnp.arange(layout.segments.shape[1]), layout.segments.shape)
        window = None if layout.earliest is None else (layout.positions, layout.earliest)
        return cls(indices, layout.segments, layout.branches, window)

    def at(self, index: Any) -> "Places":
        return jax.tree.map(lambda array: array[index], self)


def sees(query: Places, key: Places) -> jax.Array:
    """A token sees those up to itself in its segment that are on branch 0 or on its own branch. Broadcasts."""
    on_the_way = (key.branches == 0) | (key.branches == query.branches)
    if query.window and key.window:
        on_the_way &= key.window[0] >= query.window[1]
    return (key.indices <= query.indices) & (key.segments == query.segments) & on_the_way


def visibility(layout: TokenLayout) -> jax.Array:
    """The whole mask, `[batch, queries, keys]`."""
    places = Places.of(layout)
    return sees(places.at(jnp.s_[:, :, None]), places.at(jnp.s_[:, None, :]))
