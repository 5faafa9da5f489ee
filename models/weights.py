"""Stored parameters, read a slice at a time straight into their shards."""

from collections.abc import Mapping
from typing import Any, Protocol

import jax
import numpy as np

from horizonlm_base.errors import UserError
from models.architecture import Architecture

Index = tuple[slice, ...]


class StoredArrays(Protocol):
    """Arrays on disk or in a bucket, under our paths and in our layout."""

    @property
    def types(self) -> Mapping[str, jax.ShapeDtypeStruct]: ...

    def read(self, path: str, index: Index) -> np.ndarray:
        """The part of one array that `index` selects, with a slice for each axis."""


def by_path(tree: Any) -> dict[str, Any]:
    """A pytree's leaves, in its order, under slash-separated paths."""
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
    """Build each target, with its type and sharding. The host reads only its own shards, an array at a time."""

    def load(path: str, target: jax.ShapeDtypeStruct) -> jax.Array:
        return jax.make_array_from_callback(
            target.shape,
            target.sharding,
            lambda index: np.asarray(stored.read(path, index or ()), target.dtype, order="C"),
        ).block_until_ready()

    return {path: load(path, target) for path, target in targets.items()}
