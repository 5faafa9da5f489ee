"""The device mesh and the names of its axes."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, Mesh

from horizonlm_base.errors import UserError
from configs.schema import MeshConfig

EXPERT, SEQUENCE, TENSOR = "expert", "sequence", "tensor"
AXES = ("data", "fsdp", EXPERT, SEQUENCE, TENSOR)
ROW_AXES = ("data", "fsdp", EXPERT, TENSOR)
"""Each device along these axes has a packed row of its own. Those along `sequence` share one."""


def make_mesh(config: MeshConfig, devices: Sequence[Any] | None = None) -> Mesh:
    devices = jax.devices() if devices is None else devices
    return Mesh(_arrange(_axis_sizes(config, len(devices)), devices), AXES)


def abstract_mesh(config: MeshConfig, devices: int) -> Any:
    """Return a mesh with no real devices, which is enough to work out shard shapes."""
    return AbstractMesh(tuple(_axis_sizes(config, devices)), AXES)


def _axis_sizes(config: MeshConfig, devices: int) -> list[int]:
    asked = config.sizes
    remaining = devices // math.prod(size for size in asked.values() if size != -1)
    sizes = [remaining if asked[axis] == -1 else asked[axis] for axis in AXES]
    if math.prod(sizes) != devices:
        given = " and ".join(f"mesh.{axis}_axis_size={size}" for axis, size in asked.items() if size != 1)
        raise UserError(
            f"The sizes {given or 'of the mesh'} do not fit {devices} device(s). "
            "Their product must be the number of devices; -1 takes the remaining ones."
        )
    return sizes


def count_rows(mesh: Mesh) -> int:
    """Return the number of packed rows in a micro-batch."""
    return math.prod(mesh.shape[axis] for axis in ROW_AXES)


def _arrange(sizes: list[int], devices: Sequence[Any]) -> Any:
    """Order the devices so that slow links, between TPU slices or GPU nodes, fall on `data` where possible."""
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if slices == 1:
        return mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True)
    between: list[int] = []
    for size in sizes:
        between.append(math.gcd(size, slices // math.prod(between)))
    within = [size // outer for size, outer in zip(sizes, between, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(within, between, devices, allow_split_physical_axes=True)
