"""The layout of packed rows: each token's position, example and branch, and the attention mask that follows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

Mix = Callable[..., jax.Array]
"""A kernel that mixes tokens. Its arguments are `[rows, tokens, …]`, except the last, such as a scale.
Any keyword arguments are `[heads]`."""
CachingMix = Callable[..., tuple[jax.Array, Any]]
"""A `Mix` that also returns its pool, with the new tokens stored."""


class TokenLayout(NamedTuple):
    """Int32 arrays `[batch, length]` that place each token.

    A segment is one example's contiguous tokens, and segment 0 is padding. Within a segment, branch 0 is a shared
    prompt, and each other branch is one answer to it. The branches lie in order, and a branch's positions count on from
    the prompt's.
    """

    positions: jax.Array
    segments: jax.Array
    branches: jax.Array
    earliest: jax.Array | None = None
    """With a sliding window, the earliest position that each token attends to."""
    ahead: jax.Array | None = None
    """How many later tokens each one attends to as well, which are the rest of its image."""
    offsets: jax.Array | None = None
    """What rotary embedding adds to each position for its time, row and column, `[batch, length, 3]`."""

    def within_window(self, window: int | None) -> "TokenLayout":
        return self._replace(earliest=self.positions - window + 1) if window else self

    @classmethod
    def unpacked(cls, batch: int, length: int) -> "TokenLayout":
        """Returns the layout in which each row is one sequence."""
        positions = jnp.broadcast_to(jnp.arange(length, dtype=jnp.int32), (batch, length))
        return cls(positions, jnp.ones_like(positions), jnp.zeros_like(positions))


class MaskInputs(NamedTuple):
    """All that the attention mask depends on, in a form that can be sliced or cut into blocks."""

    indices: jax.Array
    segments: jax.Array
    branches: jax.Array
    window: tuple[jax.Array, jax.Array] | None
    """Each token's position, and the earliest position that it attends to."""
    ahead: jax.Array | None

    @classmethod
    def of(cls, layout: TokenLayout) -> "MaskInputs":
        indices = jnp.broadcast_to(jnp.arange(layout.segments.shape[1]), layout.segments.shape)
        window = None if layout.earliest is None else (layout.positions, layout.earliest)
        return cls(indices, layout.segments, layout.branches, window, layout.ahead)

    def at(self, index: Any) -> "MaskInputs":
        return jax.tree.map(lambda array: array[index], self)


def can_attend(query: MaskInputs, key: MaskInputs) -> jax.Array:
    """A token attends to itself and the earlier tokens of its segment that are on branch 0 or on its own branch."""
    on_the_way = (key.branches == 0) | (key.branches == query.branches)
    if query.window and key.window:
        on_the_way &= key.window[0] >= query.window[1]
    last = query.indices if query.ahead is None else query.indices + query.ahead
    return (key.indices <= last) & (key.segments == query.segments) & on_the_way


def visibility(layout: TokenLayout) -> jax.Array:
    """Returns the whole mask, `[batch, queries, keys]`."""
    places = MaskInputs.of(layout)
    return can_attend(places.at(jnp.s_[:, :, None]), places.at(jnp.s_[:, None, :]))


def in_lanes(backend: Callable[[TokenLayout], Mix], lanes: int) -> Callable[[TokenLayout], Mix]:
    """Makes a kernel see each row as a batch of `lanes` equal parts. No example may cross from one into the next."""

    def split(array: jax.Array) -> jax.Array:  # [rows, tokens, …] -> [rows * lanes, tokens / lanes, …]
        return array.reshape(len(array) * lanes, -1, *array.shape[2:])

    def mix_by_lane(mix: Mix, *arguments: Any, **by_head: Any) -> jax.Array:
        output = mix(*jax.tree.map(split, arguments[:-1]), arguments[-1], **by_head)
        return output.reshape(len(output) // lanes, -1, *output.shape[2:])

    def by_lane(layout: TokenLayout) -> Mix:
        return Partial(mix_by_lane, backend(jax.tree.map(split, layout)))

    return backend if lanes == 1 else by_lane
