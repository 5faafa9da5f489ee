"""The sizes that can be planned for."""

from typing import NamedTuple

from sharding.chips import GPUS, TPUS, Chip

PLANNED_TPUS = [name for name, tpu in TPUS.items() if tpu.devices == 1]


class Cluster(NamedTuple):
    name: str
    chip: Chip
    chips: int
    topology: str | None = None
    """For the TPU's compiler. GPUs have none."""


def tpu_slices(generation: str) -> list[Cluster]:
    """Smallest first."""
    tpu = TPUS[generation]
    return [
        Cluster(f"{generation}-{size}", tpu.chip, size // tpu.cores, f"{generation}:{shape}")
        for size, shape in tpu.slices.items()
    ]


def gpu_clusters(kind: str, *counts: int) -> list[Cluster]:
    return [Cluster(f"{kind}-{count}", GPUS[kind], count) for count in counts or (2**n for n in range(11))]
