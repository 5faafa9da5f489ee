"""The table of TPUs and GPUs, with their published specifications and the clouds' names for them."""

import math
from typing import NamedTuple

from sharding.memory import GPU_MEMORY_SHARE

_MIB, _GIB = 2**20, 2**30
_2D_TOPOLOGIES = "1x1 2x2 2x4 4x4 4x8 8x8 8x16 16x16"
_3D_TOPOLOGIES = "2x2x1 2x2x2 2x2x4 2x4x4 4x4x4 4x4x8 4x8x8 8x8x8 8x8x16"


class GpuSpec(NamedTuple):
    """The properties that XLA needs to compile for a GPU. Threads and shared memory are per multiprocessor."""

    capability: tuple[int, int]
    multiprocessors: int
    resident_threads: int
    shared_kib: int
    clock_ghz: float
    cache_mib: int
    memory: int
    memory_bandwidth: float


class Chip(NamedTuple):
    """An accelerator model. Its figures are those of one JAX device."""

    teraflops: dict[str, float]
    """The dense bfloat16 peak under each of JAX's names for the chip or a variant. The usual name is first."""
    memory: float
    """Programs may use this many bytes."""
    link_bandwidth: float
    """It can receive this many bytes a second from other chips, over all its links."""
    gke_names: tuple[str, ...]
    spec: GpuSpec | None = None
    product_names: tuple[str, ...] = ()
    """NVIDIA's GPU operator labels Kubernetes nodes with these names."""

    @property
    def kind(self) -> str:
        return next(iter(self.teraflops))


class Tpu(NamedTuple):
    """A TPU generation, and the slices that it comes in."""

    chip: Chip
    topologies: str
    cores: int
    """The size in a slice's name, such as the 32 in `v4-32`, counts this many for each chip."""
    host_gb: int
    """A VM has this much memory for each of its chips."""
    api_name: str | None = None
    """The Cloud TPU API calls it this. It is `None` for a generation that only GKE offers."""
    runtime: str = ""
    devices: int = 1
    """JAX sees a chip as this many devices."""

    @property
    def slices(self) -> dict[int, str]:
        """Map each usual slice size to its topology, as in `{16: "4x4"}`."""
        return {self.cores * math.prod(map(int, shape.split("x"))): shape for shape in self.topologies.split()}

    def hosts(self, size: int) -> int:
        return 1 if size <= 8 else size // self.cores // 4


class Cluster(NamedTuple):
    """A TPU slice or a number of GPUs that a run can be planned for."""

    name: str
    chip: Chip
    chips: int
    topology: str | None = None
    """The TPU compiler needs this, as in `v5e:4x4`. GPUs have none."""


def _tpu(names: tuple[str, ...], teraflops: float, memory_gib: float, link_bandwidth: float, gke_name: str) -> Chip:
    return Chip(dict.fromkeys(names, teraflops), memory_gib * _GIB, link_bandwidth, (gke_name,))


def _gpu(teraflops: dict[str, float], link_bandwidth: float, spec: GpuSpec, gke_names: str, products: str) -> Chip:
    nvidia = tuple(f"NVIDIA-{name}" for name in products.split())
    return Chip(teraflops, GPU_MEMORY_SHARE * spec.memory, link_bandwidth, tuple(gke_names.split()), spec, nvidia)


_V4 = _tpu(("TPU v4",), 275, 30.75, 300e9, "tpu-v4-podslice")
_V5E = _tpu(("TPU v5 lite", "TPU v5e"), 197, 15.75, 200e9, "tpu-v5-lite-podslice")
_V5P = _tpu(("TPU v5", "TPU v5p"), 459, 95, 600e9, "tpu-v5p-slice")
_V6E = _tpu(("TPU v6 lite", "TPU v6e"), 918, 31.25, 448e9, "tpu-v6e-slice")
_7X = _tpu(("TPU7x",), 2307 / 2, 192 / 2, 600e9 / 2, "tpu7x")
TPUS = {
    "v4": Tpu(_V4, _3D_TOPOLOGIES, 2, 100, "v4", "tpu-ubuntu2204-base"),
    "v5e": Tpu(_V5E, _2D_TOPOLOGIES, 1, 48, "v5litepod", "v2-alpha-tpuv5-lite"),
    "v5p": Tpu(_V5P, _3D_TOPOLOGIES, 2, 112, "v5p", "v2-alpha-tpuv5"),
    "v6e": Tpu(_V6E, _2D_TOPOLOGIES, 1, 176, "v6e", "v2-alpha-tpuv6e"),
    "tpu7x": Tpu(_7X, _3D_TOPOLOGIES, 2, 240, devices=2),
}
# A card's memory is what CUDA reports, which is a little less than its name says.
_A100 = GpuSpec((8, 0), 108, 2048, 164, 1.41, 40, 81000 * _MIB, 2039e9)
_H100 = GpuSpec((9, 0), 132, 2048, 228, 1.98, 50, 81000 * _MIB, 3350e9)
_A100_40GB = _A100._replace(memory=40300 * _MIB, memory_bandwidth=1555e9)
_H200 = _H100._replace(memory=143000 * _MIB, memory_bandwidth=4800e9)
_H100_RATES = {"H100": 989.0, "H100 PCIe": 756.0, "H100 NVL": 835.0}
GPUS = {
    "a100": _gpu({"A100": 312}, 300e9, _A100, "nvidia-a100-80gb", "A100-SXM4-80GB A100-80GB-PCIe"),
    "a100_40gb": _gpu({"A100": 312}, 300e9, _A100_40GB, "nvidia-tesla-a100", "A100-SXM4-40GB A100-PCIE-40GB"),
    "h100": _gpu(_H100_RATES, 450e9, _H100, "nvidia-h100-80gb nvidia-h100-mega-80gb", "H100-80GB-HBM3 H100-PCIe"),
    "h200": _gpu({"H200": 989}, 450e9, _H200, "nvidia-h200-141gb", "H200"),
    "l40s": _gpu({"L40S": 362}, 32e9, GpuSpec((8, 9), 142, 1536, 100, 2.52, 96, 45400 * _MIB, 864e9), "", "L40S"),
}


def published_flops(device_kind: str) -> float | None:
    """Return a device's peak bfloat16 FLOP/s, by the longest name in the table that its `device_kind` contains."""
    chips = (*(tpu.chip for tpu in TPUS.values()), *GPUS.values())
    rates = {name: rate for chip in chips for name, rate in chip.teraflops.items() if name in device_kind}
    return rates[max(rates, key=len)] * 1e12 if rates else None


def split_name(name: str) -> tuple[str, int | None]:
    """Split a name such as `v5litepod-16` or `h100-8` into its kind (`v5e`, `h100`) and its size."""
    kind, _, size = name.lower().replace("v5litepod", "v5e").partition("-")
    return kind, int(size) or None if size.isdecimal() else None
