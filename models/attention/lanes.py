"""A row whose examples are packed into lanes of equal length, which attention sees as a batch."""

from collections.abc import Callable
from typing import Any

import jax
from jax.tree_util import Partial

from models.attention.layout import TokenLayout

Mix = Callable[..., jax.Array]
"""Its last argument is the same for all tokens, such as a scale. The others are `[rows, tokens, …]`."""


def in_lanes(backend: Callable[[TokenLayout], Mix], lanes: int) -> Callable[[TokenLayout], Mix]:
    """No example may cross from one of a row's `lanes` into the next."""

    def split(array: jax.Array) -> jax.Array:  # [rows, tokens, …] -> [rows * lanes, tokens / lanes, …]
        return array.reshape(len(array) * lanes, -1, *array.shape[2:])

    def mix_by_lane(mix: Mix, *arguments: Any) -> jax.Array:
        output = mix(*jax.tree.map(split, arguments[:-1]), arguments[-1])
        return output.reshape(len(output) // lanes, -1, *output.shape[2:])

    def by_lane(layout: TokenLayout) -> Mix:
        return Partial(mix_by_lane, backend(jax.tree.map(split, layout)))

    return backend if lanes == 1 else by_lane
