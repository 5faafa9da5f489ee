"""Regex rules that give each parameter its sharding."""

import math
import re
from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from horizonlm_base.errors import UserError, suggest
from configs.schema import ShardingConfig, ShardingRule


def parameter_shardings(
    shapes: Mapping[str, tuple[int, ...]],
    config: ShardingConfig,
    mesh: Mesh,
    vocabulary_axes: Mapping[str, int] | None = None,
) -> dict[str, NamedSharding]:
    """Give each parameter the sharding of the first rule that matches its path, or the default.

    `vocabulary_axes` names the vocabulary axis of the embedding and the head. If the vocabulary does not divide among
    the devices, the matrix is sharded along its other axis.
    """
    for rule in config.rules:
        if not rule.optional and not any(re.search(rule.pattern, path) for path in shapes):
            raise UserError(
                f"The sharding rule {rule.pattern!r} matches no parameter. Correct it, or mark it `optional: true`. "
                f"The parameters are {', '.join(shapes)}."
            )
    shardings = {}
    for path, shape in shapes.items():
        match = matching_rule(path, config)
        spec: list[Any] = match.spec if match else config.default
        if vocabulary_axes and path in vocabulary_axes:
            spec = _unshard_if_indivisible(spec, shape, vocabulary_axes[path], mesh)
        if problem := _find_problem(spec, shape, mesh):
            origin = f"the rule {match.pattern!r}" if match else "model.sharding.default"
            raise UserError(f"Cannot shard {path} of shape {shape} as {spec}, from {origin}: {problem}")
        shardings[path] = NamedSharding(mesh, PartitionSpec(*(axes_of(entry) or None for entry in spec)))
    return shardings


def matching_rule(path: str, config: ShardingConfig) -> ShardingRule | None:
    return next((rule for rule in config.rules if re.search(rule.pattern, path)), None)


def split_among_replicas(array: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """Also shard an array over the mesh axes that replicate it (ZeRO-1), along its longest axis that divides."""
    mesh, spec = array.sharding.mesh, [*array.sharding.spec, *[None] * array.ndim][: array.ndim]
    for axis in replica_axes(array):
        sizes = NamedSharding(mesh, PartitionSpec(*spec)).shard_shape(array.shape)
        if dividing := [number for number, size in enumerate(sizes) if size % mesh.shape[axis] == 0]:
            longest = max(dividing, key=sizes.__getitem__)
            spec[longest] = (*axes_of(spec[longest]), axis)
    return array.update(sharding=NamedSharding(mesh, PartitionSpec(*spec)))


def replica_axes(array: jax.ShapeDtypeStruct) -> tuple[str, ...]:
    """Return the mesh axes along which an array is replicated."""
    used = {axis for entry in array.sharding.spec for axis in axes_of(entry)}
    return tuple(axis for axis, size in array.sharding.mesh.shape.items() if axis not in used and size > 1)


def axes_of(entry: Any) -> tuple[str, ...]:
    """Return the mesh axes in one entry of a partition spec, which may be `None`, a name or several names."""
    return () if entry is None else (entry,) if isinstance(entry, str) else tuple(entry)


def _unshard_if_indivisible(spec: list[Any], shape: tuple[int, ...], axis: int, mesh: Mesh) -> list[Any]:
    entries = [axes_of(entry) for entry in (*spec, None, None)]
    if len(spec) > 2 or shape[axis] % math.prod(mesh.shape.get(name, 1) for name in entries[axis]) == 0:
        return spec
    moved = [*entries[1 - axis], *entries[axis]]
    return [moved, None] if axis else [None, moved]


def _find_problem(spec: list[Any], shape: tuple[int, ...], mesh: Mesh) -> str | None:
    used = [axis for entry in spec for axis in axes_of(entry)]
    for axis in used:
        if axis not in mesh.shape:
            return f"the mesh has no axis {axis!r}, only {', '.join(mesh.shape)}.{suggest(axis, mesh.shape)}"
        if used.count(axis) > 1:
            return f"the axis {axis!r} can be used only once."
    if len(spec) > len(shape):
        return f"the spec has more entries than the parameter has axes. Give at most {len(shape)}."
    for size, entry in zip(shape, spec, strict=False):
        parts = math.prod(mesh.shape[axis] for axis in axes_of(entry))
        if size % parts:
            return f"{size} does not divide into {parts} shards. Shard another axis, or change the mesh."
    return None
