"""Devices that only describe GPUs, so that XLA compiles for them on a machine that has none."""

import contextlib
import dataclasses
import importlib.util
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
from jax._src import xla_bridge
from jax._src.cudnn import fused_attention_stablehlo

from sharding.chips import GpuDesign
from sharding.platforms import GPU
from tools.planning.hardware import Cluster

JAX_VERSION = "0.11.2"
"""The extra `gpu-plan` pins it: these calls are private, and on 0.12.1 cuDNN's attention wants a real GPU."""
UNTUNED_GPU = dataclasses.replace(GPU, options=(*GPU.options, ("xla_gpu_autotune_level", 0)))  # tuning runs kernels

_CUDNN_MAJOR, _CUDNN_MINOR = 9, 19


def missing_for_compiling() -> str | None:
    if not any(map(importlib.util.find_spec, ("jax_cuda12_plugin", "jax_cuda13_plugin"))):
        return "JAX's CUDA plug-in is not installed"
    return None if jax.__version__ == JAX_VERSION else f"JAX is {jax.__version__} and not {JAX_VERSION}"


@contextlib.contextmanager
def absent_gpus(cluster: Cluster) -> Iterator[list[Any]]:
    design = cluster.chip.design
    assert design is not None
    jax.config.update("jax_enable_compilation_cache", False)  # only a real GPU could load an entry
    jax.devices()  # loads the plug-in, which registers the factory
    topology: Any = xla_bridge._topology_factories["cuda"](
        "", target_config=_target_config(cluster.chip.kind, design), topology=f"1x1x{cluster.chips}"
    )
    # While it traces attention, JAX would put these questions to the first GPU.
    with mock.patch.multiple(
        fused_attention_stablehlo,
        check_cudnn_version=lambda: 10000 * _CUDNN_MAJOR + 100 * _CUDNN_MINOR,
        check_compute_capability=lambda least: tuple(map(int, least.split("."))) <= design.capability,
    ):
        yield topology._make_compile_only_devices()


def _target_config(name: str, design: GpuDesign) -> str:
    """XLA's `GpuTargetConfigProto`, as text."""
    sizes = {
        "core_count": design.multiprocessors,
        "fpus_per_core": 64 if design.capability == (8, 0) else 128,
        "clock_rate_ghz": design.clock_ghz,
        "device_memory_size": design.memory,
        "memory_bandwidth": int(design.memory_speed),
        "l2_cache_size": design.cache_mib * 2**20,
        "threads_per_core_limit": design.resident_threads,
        "shared_memory_per_core": design.shared_kib * 1024,
        "shared_memory_per_block_optin": (design.shared_kib - 1) * 1024,
        # The rest is the same on all of them.
        "shared_memory_per_block": 48 * 1024,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        **dict.fromkeys(("registers_per_core_limit", "registers_per_block_limit"), 2**16),
        **dict.fromkeys(("block_dim_limit_y", "block_dim_limit_z"), 2**16 - 1),
        "block_dim_limit_x": 2**31 - 1,
    }
    fields = " ".join(f"{field}: {size}" for field, size in sizes.items())
    major, minor = design.capability
    return (
        f'platform_name: "CUDA" device_description_str: "NVIDIA {name}" '
        f"dnn_version_info {{ major: {_CUDNN_MAJOR} minor: {_CUDNN_MINOR} }} "
        f"gpu_device_info {{ {fields} cuda_compute_capability {{ major: {major} minor: {minor} }} }}"
    )
