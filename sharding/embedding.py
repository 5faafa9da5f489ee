"""An embedding whose devices each hold some columns of every row. They exchange tokens' rows, and never the table."""

import jax

from sharding.collectives import gather

Axes = tuple[str, ...]
"""The mesh axes that split the columns. It may be none."""


def look_up(shard: jax.Array, axes: Axes, tokens: jax.Array, dtype: jax.typing.DTypeLike) -> jax.Array:
    """This device's tokens `[1, length]` -> their whole rows `[1, length, hidden]`."""
    own_columns = shard[gather(tokens, [axes])].astype(dtype)
    return jax.lax.all_to_all(own_columns, axes, 0, 2, tiled=True) if axes else own_columns


def add_to_rows(total: jax.Array, axes: Axes, tokens: jax.Array, gradient: jax.Array) -> jax.Array:
    """Add the gradient of `look_up`'s result to the shard's `total`, `[1, vocabulary, columns]`, in place."""
    own_columns = jax.lax.all_to_all(gradient, axes, 2, 0, tiled=True) if axes else gradient
    return total.at[0, gather(tokens, [axes])].add(own_columns.astype(total.dtype))
