"""Device utilisation: the tokens and useful FLOPs of an update, and the devices' peak FLOP/s and memory."""

import functools
import math
import resource
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from collators.examples import MicroBatch
from models.architecture import Architecture
from models.layers.layer import LayerKind
from models.matmul import contract
from models.parameters import ParameterSpec, sibling_path
from models.quantization import KERNEL
from sharding.chips import published_flops
from sharding.platforms import platform_of
from trainers.step.layout import ModelLayout

_MULTIPLIED = ("projection", "router", "adapter")


class Work(NamedTuple):
    """The counts of an update that its FLOPs follow from."""

    tokens: int
    targets: int
    attended_pairs: int
    """The pairs of a query and a key that it attends to, in an average layer."""
    slots: int
    """The number of tokens with the padding included."""

    @classmethod
    def of(cls, micro_batches: Sequence[MicroBatch], windows: Iterable[int | None] = (None,)) -> "Work":
        """Counts the micro-batches. `windows` lists each layer's sliding window, or is a `Counter` of them."""
        counts, weights = np.zeros(4, np.int64), Counter(windows)
        for batch in micro_batches:
            real = batch.segments > 0
            seen = sum(n * np.clip(batch.positions[real] + 1, 1, window).sum() for window, n in weights.items())
            seen //= max(1, weights.total())
            counts += np.array([real.sum(), np.count_nonzero(batch.targets.weights), seen, real.size])
        return cls(*map(int, counts))


def necessary_flops(work: Work, layout: ModelLayout) -> float:
    """Counts the FLOPs that the decoder needs, without padding, recomputation or unused gradients."""
    shape, selection = layout.architecture.unquantized, layout.selection
    lowest, specs = selection.lowest_layer(shape.num_hidden_layers), shape.decoder_parameters
    trained = selection.shapes(shape.parameter_shapes())
    weight_gradients = sum(
        math.prod(sizes) * _share_used(shape, specs[path]) for path, sizes in trained.items() if path in specs
    )
    head = (1 + (shape.head_path in selection)) * specs[shape.head_path].size
    backward = work.tokens * (_projections(shape, lowest) + weight_gradients) + work.targets * head
    backward += 2 * _mixing(work, shape.layers[lowest:])
    if shape.adapter_dropout:  # DoRA then multiplies the dropped inputs by the kernel too.
        kernels = [sibling_path(path, KERNEL) for path in shape.magnitudes]
        backward += work.tokens * (_projections(shape, 0, kernels) + _projections(shape, lowest, kernels))
    companions = (each.model.architecture.unquantized for each in layout.running_companions.values())
    return 2.0 * (backward + sum(_forward_products(work, each) for each in (shape, *companions)))


def _forward_products(work: Work, shape: Architecture) -> float:
    head = shape.parameters[shape.head_path].size
    return work.tokens * _projections(shape) + work.targets * head + _mixing(work, shape.layers)


def _projections(shape: Architecture, lowest: int = 0, paths: Iterable[str] | None = None) -> float:
    """Counts one token's multiply-adds from layer `lowest` on. A matrix outside the layers counts as layer 0."""
    return sum(
        spec.size * _share_used(shape, spec) * statistics.fmean(layer >= lowest for layer in spec.layers or [0])
        for spec in (shape.parameters[path] for path in (shape.decoder_parameters if paths is None else paths))
    )


def _share_used(shape: Architecture, spec: ParameterSpec) -> float:
    """Returns the share of a parameter that each token is multiplied with."""
    share = shape.experts.chosen / shape.experts.count if shape.experts and "expert" in spec.axes else 1
    return share * (spec.role in _MULTIPLIED)


def _mixing(work: Work, layers: Sequence[LayerKind]) -> int:
    return sum(kind.mixer.multiplications(work.tokens, work.attended_pairs) for kind in layers)


def peak_flops(devices: Sequence[Any], dtype: Any) -> float:
    """Returns the FLOP/s of all devices together: published where the chip is known, and otherwise measured."""
    if dtype == platform_of(devices[0]).best_dtype and (published := published_flops(devices[0].device_kind)):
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


def peak_memory_bytes(devices: Sequence[Any]) -> float:
    """Returns the peak memory of the fullest of `devices` (NaN if they do not say), or on a CPU this process's."""
    if peaks := [stats["peak_bytes_in_use"] for device in devices if (stats := device.memory_stats())]:
        return max(peaks)
    if devices[0].platform != "cpu":
        return math.nan
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
