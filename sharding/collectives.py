"""What one device needs of a sharded parameter, inside `shard_map`."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from sharding.mesh import BATCH_AXES
from sharding.rules import axes_of


def gather(shard: jax.Array, spec: Sequence[Any]) -> jax.Array:
    """The whole array. Its gradient is summed over the same devices and comes back as a shard."""
    for dimension, entry in enumerate(spec):
        if axes := tuple(axis for axis in axes_of(entry) if jax.lax.axis_size(axis) > 1):
            shard = jax.lax.all_gather(shard, axes, axis=dimension, tiled=True)
    return shard


def per_replica(array: jax.ShapeDtypeStruct, dtype: Any) -> jax.ShapeDtypeStruct:
    """The type of `[replicas, *array.shape]`: one unreduced sum for each copy that the mesh holds of `array`.

    Gradients accumulate in this form with no traffic between replicas, and are reduced once an update.
    """
    mesh, spec = array.sharding.mesh, array.sharding.spec
    used = {axis for entry in spec for axis in axes_of(entry)}
    replica_axes = tuple(axis for axis in BATCH_AXES if axis not in used)
    replicas = math.prod(mesh.shape[axis] for axis in replica_axes)
    sharding = NamedSharding(mesh, PartitionSpec(replica_axes or None, *spec))
    return jax.ShapeDtypeStruct((replicas, *array.shape), dtype, sharding=sharding)
