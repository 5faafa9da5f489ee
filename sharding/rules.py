"""Regex rules that give each parameter its sharding."""

import math
import re
from collections.abc import Mapping
from typing import Any

from jax.sharding import Mesh, NamedSharding, PartitionSpec

from configs.errors import UserError, suggest
from configs.schema import ShardingConfig


def parameter_shardings(
    shapes: Mapping[str, tuple[int, ...]], config: ShardingConfig, mesh: Mesh
) -> dict[str, NamedSharding]:
    for rule in config.rules:
        if not rule.optional and not any(re.search(rule.pattern, path) for path in shapes):
            raise UserError(
                f"The sharding rule {rule.pattern!r} matches no parameter. Correct it, or mark it `optional: true`. "
                f"The parameters are {', '.join(shapes)}."
            )
    shardings = {}
    for path, shape in shapes.items():
        match = next((rule for rule in config.rules if re.search(rule.pattern, path)), None)
        spec = match.spec if match else config.default
        if problem := _find_problem(spec, shape, mesh):
            origin = f"the rule {match.pattern!r}" if match else "model.sharding.default"
            raise UserError(f"Cannot shard {path} of shape {shape} as {spec}, from {origin}: {problem}")
        shardings[path] = NamedSharding(mesh, PartitionSpec(*(axes_of(entry) or None for entry in spec)))
    return shardings


def axes_of(entry: Any) -> tuple[str, ...]:
    """The mesh axes in one entry of a spec."""
    return () if entry is None else (entry,) if isinstance(entry, str) else tuple(entry)


def _find_problem(spec: list[Any], shape: tuple[int, ...], mesh: Mesh) -> str | None:
    used = [axis for entry in spec for axis in axes_of(entry)]
    for axis in used:
        if axis not in mesh.shape:
            return f"the mesh has no axis {axis!r}, only {' and '.join(mesh.shape)}.{suggest(axis, mesh.shape)}"
        if used.count(axis) > 1:
            return f"the axis {axis!r} can be used only once."
    if len(spec) > len(shape):
        return f"the spec has more entries than the parameter has axes. Give at most {len(shape)}."
    for size, entry in zip(shape, spec, strict=False):
        parts = math.prod(mesh.shape[axis] for axis in axes_of(entry))
        if size % parts:
            return f"{size} does not divide into {parts} shards. Shard another axis, or change the mesh."
    return None
