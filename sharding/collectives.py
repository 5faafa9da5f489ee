"""The collective operations that run inside `shard_map`.

Each one is linear, and its gradient is its transpose. So on any mesh, the gradient that a device computes is its term
of the whole gradient's sum.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from sharding.mesh import SEQUENCE, TENSOR
from sharding.rules import axes_of, replica_axes

Axes = tuple[str, ...]


def split_axes(entry: Any) -> Axes:
    """Return the mesh axes in one entry of a partition spec that have more than one device."""
    return tuple(axis for axis in axes_of(entry) if jax.lax.axis_size(axis) > 1)


def gather(shard: jax.Array, spec: Iterable[Any]) -> jax.Array:
    """All-gather a shard into the whole array. The backward pass reduce-scatters the gradient."""
    for dimension, entry in enumerate(spec):
        if axes := split_axes(entry):
            shard = jax.lax.all_gather(shard, axes, axis=dimension, tiled=True)
    return shard


def own_part(array: jax.Array, dimension: int, axis: str) -> jax.Array:
    """Slice out this device's shard along the mesh's `axis`, from an array that the device holds whole."""
    if (parts := jax.lax.axis_size(axis)) == 1:
        return array
    size = array.shape[dimension] // parts
    return jax.lax.dynamic_slice_in_dim(array, jax.lax.axis_index(axis) * size, size, dimension % array.ndim)


def gather_own_part(shard: jax.Array, spec: Sequence[Any], shared: Mapping[int, str]) -> jax.Array:
    """All-gather a weight, but leave each dimension in `shared` sharded along the mesh axis given for it.

    A dimension that is already stored that way needs no communication along that axis.
    """
    entries = [axes_of(entry) for entry in (*spec, *[None] * (shard.ndim - len(spec)))]
    stored = {dimension for dimension, axis in shared.items() if entries[dimension][:1] == (axis,)}
    for dimension in stored:
        entries[dimension] = entries[dimension][1:]
    array = gather(shard, entries)
    for dimension in shared.keys() - stored:
        array = own_part(array, dimension, shared[dimension])
    return array


def gather_rows(array: jax.Array) -> jax.Array:
    """All-gather the rows along `tensor`, since each device computes its heads and features for all of them."""
    return gather(array, [TENSOR])


def scatter_rows(partial_sums: jax.Array) -> jax.Array:
    """Reduce-scatter along `tensor`, so that each device gets the complete result for its own row."""
    return scatter(partial_sums, TENSOR)


def scatter(partial_sums: jax.Array, axis: str | None) -> jax.Array:
    """Reduce-scatter along the mesh's `axis`: sum over its devices, and keep this device's share of the rows."""
    return jax.lax.psum_scatter(partial_sums, axis, tiled=True) if split_axes(axis) else partial_sums


def attend_to_whole_rows(
    attend: Callable[..., jax.Array],
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    scale: float,
    **by_head: jax.Array,
) -> jax.Array:
    """Run attention on `[rows, tokens, heads, dim]` arrays whose tokens are sharded along `sequence`.

    An all-to-all gives each device all tokens of some heads, as in DeepSpeed-Ulysses (Jacobs et al., 2023).
    """
    if (parts := jax.lax.axis_size(SEQUENCE)) == 1:
        return attend(query, key, value, scale, **by_head)
    copies = parts // math.gcd(parts, key.shape[2])  # Each device needs the keys of its query heads.
    inputs = query, jnp.repeat(key, copies, axis=2), jnp.repeat(value, copies, axis=2)
    own = {name: own_part(array, 0, SEQUENCE) for name, array in by_head.items()}
    output = attend(*(jax.lax.all_to_all(array, SEQUENCE, 2, 1, tiled=True) for array in inputs), scale, **own)
    return jax.lax.all_to_all(output, SEQUENCE, 1, 2, tiled=True)


def recur_over_whole_rows(recur: Callable[..., jax.Array], by_token: Any, by_head: Any) -> jax.Array:
    """Run a recurrence over tokens that are sharded along `sequence`, with the same all-to-all as attention.

    The arrays of `by_token` are `[rows, tokens, heads, …]`, and the weights in `by_head` are `[heads, …]`.
    """
    if jax.lax.axis_size(SEQUENCE) == 1:
        return recur(by_token, by_head)
    inputs = jax.tree.map(lambda array: jax.lax.all_to_all(array, SEQUENCE, 2, 1, tiled=True), by_token)
    output = recur(inputs, jax.tree.map(lambda array: own_part(array, 0, SEQUENCE), by_head))
    return jax.lax.all_to_all(output, SEQUENCE, 1, 2, tiled=True)


def per_replica(array: jax.ShapeDtypeStruct, dtype: Any) -> jax.ShapeDtypeStruct:
    """Return the abstract array `[replicas, *array.shape]`, which has one partial sum for each replica of `array`.

    Gradients accumulate in this form with no communication between replicas, and are reduced once an update.
    """
    mesh, axes = array.sharding.mesh, replica_axes(array)
    sharding = NamedSharding(mesh, PartitionSpec(axes or None, *array.sharding.spec))
    return jax.ShapeDtypeStruct((math.prod(mesh.shape[axis] for axis in axes), *array.shape), dtype, sharding=sharding)


def look_up_embedding(shard: jax.Array, axes: Axes, tokens: jax.Array, dtype: jax.typing.DTypeLike) -> jax.Array:
    """Embed this device's tokens `[1, length]` as `[1, length, hidden]`, from a table sharded by columns.

    `axes` shard the columns, and may be empty. The devices exchange the tokens' rows, and never the table.
    """
    own_columns = shard[gather(tokens, [axes])].astype(dtype)
    return jax.lax.all_to_all(own_columns, axes, 0, 2, tiled=True) if axes else own_columns


def add_embedding_gradient(total: jax.Array, axes: Axes, tokens: jax.Array, gradient: jax.Array) -> jax.Array:
    """Add the gradient of `look_up_embedding`'s result to this shard's total, `[1, vocabulary, columns]`."""
    own_columns = jax.lax.all_to_all(gradient, axes, 2, 0, tiled=True) if axes else gradient
    return total.at[0, gather(tokens, [axes])].add(own_columns.astype(total.dtype))
