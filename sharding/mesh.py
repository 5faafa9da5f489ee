"""The device mesh."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import AxisType, Mesh

from configs.errors import UserError
from configs.schema import MeshConfig

BATCH_AXES = ("data", "fsdp")
"""Each device along these axes computes its own packed row."""


def make_mesh(config: MeshConfig, devices: Sequence[Any] | None = None) -> Mesh:
    devices = jax.devices() if devices is None else devices
    asked = [config.data_axis_size, config.fsdp_axis_size]
    remaining = len(devices) // math.prod(size for size in asked if size != -1)
    sizes = [remaining if size == -1 else size for size in asked]
    if math.prod(sizes) != len(devices):
        raise UserError(
            f"mesh.data_axis_size={asked[0]} and mesh.fsdp_axis_size={asked[1]} do not fit {len(devices)} device(s). "
            "Their product must be the number of devices; -1 takes the remaining ones."
        )
    return jax.make_mesh(sizes, BATCH_AXES, axis_types=(AxisType.Auto,) * len(sizes), devices=devices)
