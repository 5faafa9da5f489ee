"""The chips that can be planned for, with their makers' figures, and the sizes they come in."""

import math
from typing import NamedTuple

from sharding.allocator import GPU_MEMORY_SHARE

_MIB, _GIB = 2**20, 2**30


class GpuDesign(NamedTuple):
    """What XLA asks of a GPU that it compiles for."""

    capability: tuple[int, int]
    multiprocessors: int
    resident_threads: int
    """Of one multiprocessor, as is `shared_kib`."""
    shared_kib: int
    clock_ghz: float
    cache_mib: int
    memory: int
    memory_speed: float


class Chip(NamedTuple):
    kind: str
    """As JAX names it."""
    memory: float
    """Bytes that programs may use."""
    link_speed: float
    """Bytes a second that it can receive from other chips, over all its links."""
    design: GpuDesign | None = None


def _gpu(kind: str, link_speed: float, design: GpuDesign) -> Chip:
    return Chip(kind, GPU_MEMORY_SHARE * design.memory, link_speed, design)


TPUS = {
    "v4": Chip("TPU v4", 30.75 * _GIB, 300e9),
    "v5e": Chip("TPU v5 lite", 15.75 * _GIB, 200e9),
    "v5p": Chip("TPU v5", 95 * _GIB, 600e9),
    "v6e": Chip("TPU v6 lite", 31.25 * _GIB, 448e9),
}
# A card's memory is what CUDA reports, which is a little less than its name says.
GPUS = {
    "a100": _gpu("A100", 300e9, GpuDesign((8, 0), 108, 2048, 164, 1.41, 40, 81000 * _MIB, 2039e9)),
    "a100_40gb": _gpu("A100", 300e9, GpuDesign((8, 0), 108, 2048, 164, 1.41, 40, 40300 * _MIB, 1555e9)),
    "h100": _gpu("H100", 450e9, GpuDesign((9, 0), 132, 2048, 228, 1.98, 50, 81000 * _MIB, 3350e9)),
    "h200": _gpu("H200", 450e9, GpuDesign((9, 0), 132, 2048, 228, 1.98, 50, 143000 * _MIB, 4800e9)),
    "l40s": _gpu("L40S", 32e9, GpuDesign((8, 9), 142, 1536, 100, 2.52, 96, 45400 * _MIB, 864e9)),
}
_PLANES = "1x1 2x2 2x4 4x4 4x8 8x8 8x16 16x16"
_CUBES = "2x2x1 2x2x2 2x2x4 2x4x4 4x4x4 4x4x8 4x8x8 8x8x8 8x8x16"


class Cluster(NamedTuple):
    name: str
    chip: Chip
    chips: int
    topology: str | None = None
    """For the TPU's compiler. GPUs have none."""


def tpu_slices(generation: str) -> list[Cluster]:
    """Smallest first. A v4 or v5p slice is named by its cores, of which a chip has two."""
    shapes, cores = (_CUBES, 2) if generation in ("v4", "v5p") else (_PLANES, 1)
    counts = {shape: math.prod(map(int, shape.split("x"))) for shape in shapes.split()}
    return [
        Cluster(f"{generation}-{chips * cores}", TPUS[generation], chips, f"{generation}:{shape}")
        for shape, chips in counts.items()
    ]


def gpu_clusters(kind: str, *counts: int) -> list[Cluster]:
    return [Cluster(f"{kind}-{count}", GPUS[kind], count) for count in counts or (2**n for n in range(11))]
