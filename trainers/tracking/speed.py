"""How much useful work an update held, and how well it used the devices."""

import functools
import math
import resource
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from collators.examples import MicroBatch
from models.architecture import Architecture, is_stacked
from models.matmul import contract
from trainers.step.state import StateLayout

# Dense bfloat16 TFLOP/s of one JAX device, as the makers publish them. The first name found in its kind counts.
_PEAK_TFLOPS = {
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5": 459,
    "TPU v6 lite": 918,
    "A100": 312,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "H200": 989,
    "L40S": 362,
}


class Work(NamedTuple):
    tokens: int
    targets: int
    attended_pairs: int
    slots: int
    """Tokens and padding."""

    @classmethod
    def of(cls, micro_batches: Sequence[MicroBatch], window: int | None = None) -> "Work":
        counts = np.zeros(4, np.int64)
        for batch in micro_batches:
            real = batch.segments > 0
            seen = np.clip(batch.positions[real] + 1, 1, window)
            counts += real.sum(), np.count_nonzero(batch.targets.weights), seen.sum(), real.size
        return cls(*map(int, counts))


def necessary_flops(work: Work, layout: StateLayout) -> float:
    """The products that the update needs: no padding, no recomputation, and no gradient that nothing uses."""
    shape = layout.architecture

    def matrix_size(arrays: dict[str, Any]) -> int:
        return sum(math.prod(array.shape) for path, array in arrays.items() if is_stacked(path) and array.ndim == 3)

    backward_share = 1 - layout.selection.lowest_layer(shape.num_hidden_layers) / shape.num_hidden_layers
    layers = 2 * (1 + backward_share) * matrix_size(layout.params) + 2 * matrix_size(layout.trainable)
    head = (6 if shape.head_path in layout.selection else 4) * shape.vocab_size * shape.hidden_size
    attention = (4 + 8 * backward_share) * shape.num_hidden_layers * shape.num_attention_heads * shape.head_dim
    total = work.tokens * layers + work.targets * head + work.attended_pairs * attention
    if layout.reference and not layout.reference.is_precomputed:
        total += _forward_flops(work, layout.reference.architecture)
    return float(total)


def _forward_flops(work: Work, shape: Architecture) -> int:
    matrices = sum(math.prod(sizes) for sizes in shape.parameter_shapes().values() if len(sizes) == 3)
    attention = 2 * shape.num_hidden_layers * shape.num_attention_heads * shape.head_dim
    head = shape.vocab_size * shape.hidden_size
    return 2 * (work.tokens * matrices + work.targets * head + work.attended_pairs * attention)


def published_flops(device_kind: str) -> float | None:
    return next((teraflops * 1e12 for name, teraflops in _PEAK_TFLOPS.items() if name in device_kind), None)


def peak_flops(devices: Sequence[Any], dtype: Any) -> float:
    """FLOP/s of all devices together: published where the chip is known, otherwise measured."""
    if dtype == jnp.bfloat16 and (published := published_flops(devices[0].device_kind)):
        return published * len(devices)
    is_cpu = devices[0].platform == "cpu"  # its devices share the same cores
    return measured_matmul_flops(jnp.dtype(dtype), 1024 if is_cpu else 8192) * (
        jax.process_count() if is_cpu else len(devices)
    )


@functools.cache
def measured_matmul_flops(dtype: Any, size: int, repeats: int = 5) -> float:
    multiply, matrix = jax.jit(functools.partial(contract, "ij,jk->ik")), jnp.ones((size, size), dtype)
    seconds = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        multiply(matrix, matrix).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def peak_memory_bytes(devices: Sequence[Any]) -> int:
    """Of the fullest of this host's `devices`, or on a CPU of this process."""
    if peaks := [stats["peak_bytes_in_use"] for device in devices if (stats := device.memory_stats())]:
        return max(peaks)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
