"""What devices exchange inside `shard_map`.

Each exchange is linear, and its gradient is its transpose. So a device's gradients are its share of a sum, on any mesh.
"""

import math
from collections.abc import Callable, Iterable, Sequence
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


def gather_tensor_part(shard: jax.Array, spec: Sequence[Any], dimension: int | None) -> jax.Array:
    """This device's share along `tensor` of `dimension`, with the rest whole. Stored so, it needs less traffic."""
    if dimension is None:
        return gather(shard, spec)
    entries = [axes_of(entry) for entry in (*spec, *[None] * (shard.ndim - len(spec)))]
    if entries[dimension][:1] != (TENSOR,):
        return own_part(gather(shard, spec), dimension, TENSOR)
    entries[dimension] = entries[dimension][1:]
    return gather(shard, entries)


def gather_rows(array: jax.Array) -> jax.Array:
    """`[1, …]` -> the rows of all devices along `tensor`, since each computes its heads and features for all."""
    return gather(array, [TENSOR])


def scatter_rows(partial_sums: jax.Array) -> jax.Array:
    """The way back: this device's row, summed over the devices along `tensor`."""
    return jax.lax.psum_scatter(partial_sums, TENSOR, tiled=True) if jax.lax.axis_size(TENSOR) > 1 else partial_sums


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


def per_replica(array: jax.ShapeDtypeStruct, dtype: Any) -> jax.ShapeDtypeStruct:
    """The type of `[replicas, *array.shape]`: one unreduced sum for each copy that the mesh holds of `array`.

    Gradients accumulate in this form with no traffic between replicas, and are reduced once an update.
    """
    mesh, axes = array.sharding.mesh, replica_axes(array)
    sharding = NamedSharding(mesh, PartitionSpec(axes or None, *array.sharding.spec))
    return jax.ShapeDtypeStruct((math.prod(mesh.shape[axis] for axis in axes), *array.shape), dtype, sharding=sharding)
