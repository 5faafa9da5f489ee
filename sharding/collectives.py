"""What devices exchange inside `shard_map`.

Each exchange is linear, and its gradient is its transpose. So a device's gradients are its share of a sum, on any mesh.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from sharding.mesh import SEQUENCE, TENSOR
from sharding.rules import axes_of, replica_axes


def split_axes(entry: Any) -> tuple[str, ...]:
    """The mesh axes in one entry of a spec that have more than one device."""
    return tuple(axis for axis in axes_of(entry) if jax.lax.axis_size(axis) > 1)


def gather(shard: jax.Array, spec: Iterable[Any]) -> jax.Array:
    """The whole array. Its gradient is summed over the same devices and comes back as a shard."""
    for dimension, entry in enumerate(spec):
        if axes := split_axes(entry):
            shard = jax.lax.all_gather(shard, axes, axis=dimension, tiled=True)
    return shard


def own_part(array: jax.Array, dimension: int, axis: str) -> jax.Array:
    """This device's share, along the mesh's `axis`, of an array that it has whole."""
    if (parts := jax.lax.axis_size(axis)) == 1:
        return array
    size = array.shape[dimension] // parts
    return jax.lax.dynamic_slice_in_dim(array, jax.lax.axis_index(axis) * size, size, dimension % array.ndim)


def gather_own_part(shard: jax.Array, spec: Sequence[Any], shared: Mapping[int, str]) -> jax.Array:
    """This device's share of each `shared` dimension along its mesh axis, with the rest whole.

    A dimension that is stored in those shares needs no traffic along that axis.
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
    """`[1, …]` -> the rows of all devices along `tensor`, since each computes its heads and features for all."""
    return gather(array, [TENSOR])


def scatter_rows(partial_sums: jax.Array) -> jax.Array:
    """The way back."""
    return scatter(partial_sums, TENSOR)


def scatter(partial_sums: jax.Array, axis: str | None) -> jax.Array:
    """This device's share of the rows, summed over the devices along `axis`."""
    return jax.lax.psum_scatter(partial_sums, axis, tiled=True) if split_axes(axis) else partial_sums


def attend_to_whole_rows(
    attend: Callable[..., jax.Array], query: jax.Array, key: jax.Array, value: jax.Array, scale: float
) -> jax.Array:
    """Attention where each device along `sequence` has a part of the tokens, `[rows, tokens, heads, dim]`.

    The devices trade all heads of some tokens for some heads of all tokens, as in Ulysses (Jacobs et al., 2023).
    """
    if (parts := jax.lax.axis_size(SEQUENCE)) == 1:
        return attend(query, key, value, scale)
    copies = parts // math.gcd(parts, key.shape[2])  # every device needs the keys of its queries
    inputs = query, jnp.repeat(key, copies, axis=2), jnp.repeat(value, copies, axis=2)
    output = attend(*(jax.lax.all_to_all(array, SEQUENCE, 2, 1, tiled=True) for array in inputs), scale)
    return jax.lax.all_to_all(output, SEQUENCE, 1, 2, tiled=True)


def recur_over_whole_rows(recur: Callable[..., jax.Array], by_token: Any, by_head: Any) -> jax.Array:
    """The same trade for a recurrence, whose inputs are `[rows, tokens, heads, …]` and whose weights `[heads, …]`."""
    if jax.lax.axis_size(SEQUENCE) == 1:
        return recur(by_token, by_head)
    inputs = jax.tree.map(lambda array: jax.lax.all_to_all(array, SEQUENCE, 2, 1, tiled=True), by_token)
    output = recur(inputs, jax.tree.map(lambda array: own_part(array, 0, SEQUENCE), by_head))
    return jax.lax.all_to_all(output, SEQUENCE, 1, 2, tiled=True)


def per_replica(array: jax.ShapeDtypeStruct, dtype: Any) -> jax.ShapeDtypeStruct:
    """The type of `[replicas, *array.shape]`: one unreduced sum for each copy that the mesh holds of `array`.

    Gradients accumulate in this form with no traffic between replicas, and are reduced once an update.
    """
    mesh, axes = array.sharding.mesh, replica_axes(array)
    sharding = NamedSharding(mesh, PartitionSpec(axes or None, *array.sharding.spec))
    return jax.ShapeDtypeStruct((math.prod(mesh.shape[axis] for axis in axes), *array.shape), dtype, sharding=sharding)
