"""The accelerators that HorizonLM knows, with their makers' figures and the clouds' names for them."""

import math
from typing import NamedTuple

from sharding.allocator import GPU_MEMORY_SHARE

_MIB, _GIB = 2**20, 2**30
_PLANES = "1x1 2x2 2x4 4x4 4x8 8x8 8x16 16x16"
_CUBES = "2x2x1 2x2x2 2x2x4 2x4x4 4x4x4 4x4x8 4x8x8 8x8x8 8x8x16"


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
    """Its figures are those of one JAX device."""

    teraflops: dict[str, float]
    """Dense bfloat16, by each name that JAX has for it or for a variant. The first is the usual one."""
    memory: float
    """Bytes that programs may use."""
    link_speed: float
    """Bytes a second that it can receive from other chips, over all its links."""
    gke_names: tuple[str, ...]
    design: GpuDesign | None = None
    product_names: tuple[str, ...] = ()
    """In the node label that NVIDIA's operator sets."""

    @property
    def kind(self) -> str:
        return next(iter(self.teraflops))


class Tpu(NamedTuple):
    chip: Chip
    topologies: str
    cores: int
    """Of a chip, as a slice's name counts them."""
    host_gb: int
    """A VM's memory for each of its chips."""
    api_name: str | None = None
    """In the Cloud TPU API, which does not offer the newest."""
    runtime: str = ""
    devices: int = 1
    """Of a chip, as JAX sees them."""

    @property
    def slices(self) -> dict[int, str]:
        """The usual topologies, by the size in their name."""
        return {self.cores * math.prod(map(int, shape.split("x"))): shape for shape in self.topologies.split()}

    def hosts(self, size: int) -> int:
        return 1 if size <= 8 else size // self.cores // 4


def _tpu(names: tuple[str, ...], teraflops: float, memory_gib: float, link_speed: float, gke_name: str) -> Chip:
    return Chip(dict.fromkeys(names, teraflops), memory_gib * _GIB, link_speed, (gke_name,))


def _gpu(teraflops: dict[str, float], link_speed: float, design: GpuDesign, gke_names: str, products: str) -> Chip:
    nvidia = tuple(f"NVIDIA-{name}" for name in products.split())
    return Chip(teraflops, GPU_MEMORY_SHARE * design.memory, link_speed, tuple(gke_names.split()), design, nvidia)


_V4 = _tpu(("TPU v4",), 275, 30.75, 300e9, "tpu-v4-podslice")
_V5E = _tpu(("TPU v5 lite", "TPU v5e"), 197, 15.75, 200e9, "tpu-v5-lite-podslice")
_V5P = _tpu(("TPU v5", "TPU v5p"), 459, 95, 600e9, "tpu-v5p-slice")
_V6E = _tpu(("TPU v6 lite", "TPU v6e"), 918, 31.25, 448e9, "tpu-v6e-slice")
_7X = _tpu(("TPU7x",), 2307 / 2, 192 / 2, 600e9 / 2, "tpu7x")
TPUS = {
    "v4": Tpu(_V4, _CUBES, 2, 100, "v4", "tpu-ubuntu2204-base"),
    "v5e": Tpu(_V5E, _PLANES, 1, 48, "v5litepod", "v2-alpha-tpuv5-lite"),
    "v5p": Tpu(_V5P, _CUBES, 2, 112, "v5p", "v2-alpha-tpuv5"),
    "v6e": Tpu(_V6E, _PLANES, 1, 176, "v6e", "v2-alpha-tpuv6e"),
    "tpu7x": Tpu(_7X, _CUBES, 2, 240, devices=2),
}
# A card's memory is what CUDA reports, which is a little less than its name says.
_A100 = GpuDesign((8, 0), 108, 2048, 164, 1.41, 40, 81000 * _MIB, 2039e9)
_H100 = GpuDesign((9, 0), 132, 2048, 228, 1.98, 50, 81000 * _MIB, 3350e9)
_A100_40GB = _A100._replace(memory=40300 * _MIB, memory_speed=1555e9)
_H200 = _H100._replace(memory=143000 * _MIB, memory_speed=4800e9)
_H100_RATES = {"H100": 989.0, "H100 PCIe": 756.0, "H100 NVL": 835.0}
GPUS = {
    "a100": _gpu({"A100": 312}, 300e9, _A100, "nvidia-a100-80gb", "A100-SXM4-80GB A100-80GB-PCIe"),
    "a100_40gb": _gpu({"A100": 312}, 300e9, _A100_40GB, "nvidia-tesla-a100", "A100-SXM4-40GB A100-PCIE-40GB"),
    "h100": _gpu(_H100_RATES, 450e9, _H100, "nvidia-h100-80gb nvidia-h100-mega-80gb", "H100-80GB-HBM3 H100-PCIe"),
    "h200": _gpu({"H200": 989}, 450e9, _H200, "nvidia-h200-141gb", "H200"),
    "l40s": _gpu({"L40S": 362}, 32e9, GpuDesign((8, 9), 142, 1536, 100, 2.52, 96, 45400 * _MIB, 864e9), "", "L40S"),
}


def published_flops(device_kind: str) -> float | None:
    """Of the longest known name in JAX's."""
    chips = (*(tpu.chip for tpu in TPUS.values()), *GPUS.values())
    rates = {name: rate for chip in chips for name, rate in chip.teraflops.items() if name in device_kind}
    return rates[max(rates, key=len)] * 1e12 if rates else None


def split_name(name: str) -> tuple[str, int | None]:
    """`v5litepod-16` is the kind `v5e` and the size 16."""
    kind, _, size = name.lower().replace("v5litepod", "v5e").partition("-")
    return kind, int(size) or None if size.isdecimal() else None
