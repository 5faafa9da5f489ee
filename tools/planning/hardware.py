"""The chips that can be planned for, with their makers' figures, and the sizes they come in."""

import math
from typing import NamedTuple

_GIB = 2**30


class Chip(NamedTuple):
    kind: str
    """As JAX names it."""
    memory: float
    """Bytes that programs may use."""
    link_speed: float
    """Bytes a second that it can receive from other chips, over all its links."""


TPUS = {
    "v4": Chip("TPU v4", 30.75 * _GIB, 300e9),
    "v5e": Chip("TPU v5 lite", 15.75 * _GIB, 200e9),
    "v5p": Chip("TPU v5", 95 * _GIB, 600e9),
    "v6e": Chip("TPU v6 lite", 31.25 * _GIB, 448e9),
}
_JAX_TAKES = 0.75  # of a GPU's memory, unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise
GPUS = {
    "a100": Chip("A100", _JAX_TAKES * 80 * _GIB, 300e9),
    "a100_40gb": Chip("A100", _JAX_TAKES * 40 * _GIB, 300e9),
    "h100": Chip("H100", _JAX_TAKES * 80 * _GIB, 450e9),
    "h200": Chip("H200", _JAX_TAKES * 140 * _GIB, 450e9),
    "l40s": Chip("L40S", _JAX_TAKES * 45 * _GIB, 32e9),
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
