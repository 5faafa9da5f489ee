"""A row whose examples are packed into lanes of equal length, which attention sees as a batch."""

import jax
from jax.tree_util import Partial

from models.attention.layout import Attend, Backend, TokenLayout


def in_lanes(backend: Backend, lanes: int) -> Backend:
    """No example may cross from one of a row's `lanes` into the next."""

    def split(array: jax.Array) -> jax.Array:  # [rows, tokens, …] -> [rows * lanes, tokens / lanes, …]
        return array.reshape(len(array) * lanes, -1, *array.shape[2:])

    def attend_by_lane(attend: Attend, query: jax.Array, key: jax.Array, value: jax.Array, scale: float) -> jax.Array:
        return attend(split(query), split(key), split(value), scale).reshape(query.shape)

    def by_lane(layout: TokenLayout) -> Attend:
        return Partial(attend_by_lane, backend(jax.tree.map(split, layout)))

    return backend if lanes == 1 else by_lane
