"""How much useful work an update held, and how well it used the devices."""

import functools
import math
import resource
import sys
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from collators.examples import MicroBatch
from models.architecture import Architecture
from models.matmul import contract
from sharding.chips import published_flops
from trainers.step.layout import ModelLayout


class Work(NamedTuple):
    tokens: int
    targets: int
    attended_pairs: int
    """In an average layer."""
    slots: int
    """Tokens and padding."""

    @classmethod
    def of(cls, micro_batches: Sequence[MicroBatch], windows: Sequence[int | None] = (None,)) -> "Work":
        """`windows` has each layer's."""
        counts = np.zeros(4, np.int64)
        for batch in micro_batches:
            real = batch.segments > 0
            seen = sum(
                n * np.clip(batch.positions[real] + 1, 1, window).sum() for window, n in Counter(windows).items()
            )
            counts += np.array([real.sum(), np.count_nonzero(batch.targets.weights), seen // len(windows), real.size])
        return cls(*map(int, counts))


def necessary_flops(work: Work, layout: ModelLayout) -> float:
    """The products that the update needs: no padding, no recomputation, and no gradient that nothing uses."""
    shape = layout.architecture

    def matrix_size(shapes: dict[str, tuple[int, ...]]) -> int:
        return sum(math.prod(sizes) for path, sizes in shapes.items() if path in _layer_matrices(shape))

    backward_share = 1 - layout.selection.lowest_layer(shape.num_hidden_layers) / shape.num_hidden_layers
    layers = 2 * (1 + backward_share) * sum(_layer_matrices(shape).values()) + 2 * matrix_size(
        layout.selection.shapes(shape.parameter_shapes())
    )
    head = (6 if shape.head_path in layout.selection else 4) * shape.parameters[shape.head_path].size
    attention = (4 + 8 * backward_share) * shape.num_hidden_layers * shape.num_attention_heads * shape.head_dim
    total = work.tokens * layers + work.targets * head + work.attended_pairs * attention
    return float(
        total + sum(_forward_flops(work, each.model.architecture) for each in layout.running_companions.values())
    )


def _layer_matrices(shape: Architecture) -> dict[str, int]:
    return {path: spec.size for path, spec in shape.parameters.items() if spec.is_stacked and spec.is_matrix}


def _forward_flops(work: Work, shape: Architecture) -> int:
    matrices = sum(_layer_matrices(shape).values())
    attention = 2 * shape.num_hidden_layers * shape.num_attention_heads * shape.head_dim
    head = shape.parameters[shape.head_path].size
    return 2 * (work.tokens * matrices + work.targets * head + work.attended_pairs * attention)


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
