"""Reading and adding to one entry of a stacked array inside a compiled loop."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from sharding.platforms import Platform


@dataclass(frozen=True)
class Stack:
    """Made outside the loop and indexed inside it."""

    bits: jax.Array
    dtype: Any

    @classmethod
    def of(cls, platform: Platform, array: jax.Array) -> "Stack":
        return cls(platform.as_bits(array), array.dtype)

    def __getitem__(self, index: Any) -> jax.Array:
        return jax.lax.dynamic_index_in_dim(self.bits, index, keepdims=False).view(self.dtype)


def in_periods(layers: range, period: int) -> list[np.ndarray]:
    """`[repeats, layers of a period]`: the whole periods, and then the rest as one. A column is of one kind."""
    whole = len(layers) // period * period
    blocks = np.reshape(layers[:whole], (-1, period)), np.reshape(layers[whole:], (1, -1))
    return [block for block in blocks if block.size]


def add_at(stack: jax.Array, index: jax.Array | int, addend: jax.Array, axis: int = 0) -> jax.Array:
    """In place. `.at[].add` would be a scatter, which is several times slower."""
    current = jax.lax.dynamic_index_in_dim(stack, index, axis)
    return jax.lax.dynamic_update_index_in_dim(stack, current + addend, index, axis)
