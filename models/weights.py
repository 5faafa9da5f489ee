"""Loading stored parameters onto the devices, a slice at a time and straight into their shards."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from horizonlm_base.activity import BYTES, Activity, doing
from horizonlm_base.errors import UserError
from configs.schema.model import Quantization
from models.architecture import Architecture
from models.quantization import Quantized

Index = tuple[slice, ...]
_BLOCK_BYTES = 64 * 2**20


class StoredArrays(Protocol):
    """Arrays on disk or in a bucket, under our paths and in our layout."""

    @property
    def types(self) -> Mapping[str, jax.ShapeDtypeStruct]: ...

    @property
    def outer_axes(self) -> Mapping[str, int]:
        """For each array that is stored unsharded, the axis along which a layer's slices are contiguous bytes."""

    def read(self, path: str, index: Index) -> np.ndarray:
        """Returns the part of one array that `index` selects, with a slice for each axis."""


def read_codes(stored: StoredArrays, path: str, index: Index, codec: Quantization, block: int) -> Quantized | None:
    """Returns the codes and scales of whole blocks of a kernel, if `stored` widens all of them from `codec`."""
    return stored.read_codes(path, index, codec, block) if hasattr(stored, "read_codes") else None


class CombinedArrays:
    """Takes each of `paths` from the first of `sources` that has it."""

    def __init__(self, paths: Iterable[str], *sources: StoredArrays) -> None:
        self._sources = {path: next(each for each in sources if path in each.types) for path in paths}
        self.types = {path: each.types[path] for path, each in self._sources.items()}
        self.outer_axes = {
            path: each.outer_axes[path] for path, each in self._sources.items() if path in each.outer_axes
        }

    def read(self, path: str, index: Index) -> np.ndarray:
        return self._sources[path].read(path, index)

    def read_codes(self, path: str, index: Index, codec: Quantization, block: int) -> Quantized | None:
        return read_codes(self._sources[path], path, index, codec, block)


def by_path(tree: Any) -> dict[str, Any]:
    """Returns a pytree's leaves, in order, under slash-separated paths."""
    return {
        jax.tree_util.keystr(keys, simple=True, separator="/"): leaf for keys, leaf in jax.tree.leaves_with_path(tree)
    }


def check_shapes(weights: StoredArrays, architecture: Architecture, origin: str) -> None:
    expected = architecture.parameter_shapes()
    for path in expected.keys() | weights.types.keys():
        shape = weights.types[path].shape if path in weights.types else None
        if shape != expected.get(path):
            raise UserError(
                f"The weights of {origin} do not fit its own config: {path} should be "
                f"{expected.get(path, 'absent')} and is {shape or 'absent'}. Check that the files belong together."
            )


def load_arrays(stored: StoredArrays, targets: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
    """Loads each target in its type and sharding. All hosts call this, and each reads only its own shards."""
    with doing("loading arrays", BYTES, sum(map(byte_size, targets.values()))) as loading:
        return {path: _load(stored, path, target, loading) for path, target in targets.items()}


def byte_size(array: jax.ShapeDtypeStruct) -> int:
    return array.size * array.dtype.itemsize


def _load(stored: StoredArrays, path: str, target: jax.ShapeDtypeStruct, loading: Activity) -> jax.Array:
    """A large stack is filled a few layers at a time, so that the host's memory does not grow with its depth."""
    source = _sharding_to_read(target, stored.outer_axes.get(path))
    shard = source.shard_shape(target.shape)
    own_bytes = math.prod(shard) * target.dtype.itemsize * len(source.addressable_devices)
    if target.ndim < 3 or shard[0] != target.shape[0] or own_bytes <= _BLOCK_BYTES:
        array = jax.device_put(_read(stored, path, target, source), target.sharding).block_until_ready()
        loading.done += byte_size(target)
        return array
    layers, on_device = max(1, _BLOCK_BYTES * shard[0] // own_bytes), target.sharding.with_memory_kind("device")
    array = jnp.zeros(target.shape, target.dtype, device=on_device)
    for first in range(0, shard[0], layers):
        block = target.update(shape=(min(layers, shard[0] - first), *target.shape[1:]))
        block = jax.device_put(_read(stored, path, block, source.with_memory_kind("device"), first), on_device)
        array = _insert(array, block, first).block_until_ready()
        loading.done += byte_size(block)
    return jax.device_put(array, target.sharding)


def _sharding_to_read(target: jax.ShapeDtypeStruct, outer_axis: int | None) -> jax.sharding.Sharding:
    """A shard of columns is spread over a whole file, so each device reads rows, which are resharded afterwards."""
    sharding = target.sharding
    if outer_axis is None or sharding.num_devices == 1 or target.shape[outer_axis] % sharding.num_devices:
        return sharding
    return NamedSharding(sharding.mesh, PartitionSpec(*[None] * outer_axis, sharding.mesh.axis_names))


def _read(
    stored: StoredArrays, path: str, block: jax.ShapeDtypeStruct, sharding: jax.sharding.Sharding, first_layer: int = 0
) -> jax.Array:
    @functools.cache  # several of a host's devices may hold the same shard
    def read(*box: range) -> np.ndarray:
        shifts = (first_layer, *[0] * len(box))
        index = tuple(slice(axis.start + shift, axis.stop + shift) for axis, shift in zip(box, shifts, strict=False))
        return np.asarray(stored.read(path, index), block.dtype, order="C")

    def read_shard(index: Index | None) -> np.ndarray:
        return read(*(range(size)[part] for size, part in zip(block.shape, index or (), strict=True)))

    return jax.make_array_from_callback(block.shape, sharding, read_shard)


@functools.partial(jax.jit, donate_argnums=0)
def _insert(stack: jax.Array, layers: jax.Array, first: int) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(stack, layers, first, axis=0)
