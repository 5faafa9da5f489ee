"""The table of expert kernels, with their estimated costs, and the dispatch to one of them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from models.kernels.experts import LOOP, Blocking, Expert, apply_experts
from models.kernels.grouped import Products, hopper_products, megablox_products
from models.kernels.grouped_experts import Grouping, apply_grouped
from sharding.chips import H100_SUSTAINED, V5P_SUSTAINED
from sharding.platforms import Platform

_TURN_SECONDS = 7e-5
"""On a GPU, the host starts about 25 kernels for each turn of the loop in both passes, or twice that with adapters."""


@dataclass(frozen=True)
class ExpertShape:
    """What one device computes of one layer's experts."""

    experts: int  # on this device
    chosen: int
    hidden: int
    width: int  # on this device
    tokens: int
    """The tokens of all devices that split the experts or their width."""
    devices: int = 1
    """How many devices split the experts."""
    rank: int = 0
    """The highest rank of the experts' adapters. With adapters, their own weights are frozen."""

    @property
    def mean_load(self) -> float:
        return self.tokens * self.chosen / (self.experts * self.devices)


@dataclass(frozen=True)
class GroupedKernel:
    products: Callable[[bool], Products]
    """Builds the products, or if given true, a form that runs on any device."""
    runs_on: Callable[[Platform], bool]


GROUPED_KERNELS = {
    "mosaic": GroupedKernel(functools.cache(hopper_products), lambda platform: platform.is_hopper),
    "megablox": GroupedKernel(functools.cache(megablox_products), lambda platform: platform.name == "tpu"),
}
"""The grouped products by their names in `model.expert_backend`."""


def expert_candidates(platform: Platform, dtype: Any) -> list[str]:
    """Lists the kernels that can run. The loop is always among them."""
    names = [name for name, kernel in GROUPED_KERNELS.items() if kernel.runs_on(platform) and dtype == jnp.bfloat16]
    return [*names, LOOP]


def expert_seconds(name: str, platform: Platform, shape: ExpertShape) -> float:
    """Estimates a kernel's time for both passes, from its FLOPs and bytes."""
    platform, weights = replace(platform, expert_kernel=name), 3 * shape.hidden * shape.width  # of one expert
    # Of all TPUs, a v5p loses least by the loop's copies.
    dense_rate, grouped_rate, bandwidth = V5P_SUSTAINED if platform.name == "tpu" else H100_SUSTAINED
    flops = (4 if shape.rank else 6) * weights  # for one row
    features = 20 * (shape.hidden + shape.width) * shape.mean_load * shape.experts  # All kernels gather and gate these.
    if name != LOOP:
        totals = 0 if shape.rank else 8 * weights * shape.experts
        return grouped_rows(platform, shape) * flops / grouped_rate + (totals + features) / bandwidth
    blocking = _blocking(platform, shape)
    blocks = blocking.expected_turns * blocking.blocks_per_turn
    recomputed = 4 / 3 * weights * (shape.devices > 1)
    # Each pass copies a block's weights. Their gradient is rounded, and then added to a float32 total.
    copied = blocks * weights * (8 if shape.rank else 18)
    rows = blocks * blocking.block
    scattered = 20 * shape.hidden * rows  # Each pass adds a block's rows to float32 totals.
    launches = (platform.name == "gpu") * blocking.expected_turns * _TURN_SECONDS * (2 if shape.rank else 1)
    return rows * (flops + recomputed) / dense_rate + (copied + scattered + features) / bandwidth + launches


def grouped_rows(platform: Platform, shape: ExpertShape) -> float:
    """Returns the rows that each grouped product multiplies at an even load. The loop has no such products."""
    return 0 if platform.expert_kernel == LOOP else _grouping(platform, shape).expected_rows


def loop_turns(platform: Platform, shape: ExpertShape) -> float:
    """Returns the loop's turns at an even load. Grouped products loop only over what exceeds their first round."""
    return _blocking(platform, shape).expected_turns if platform.expert_kernel == LOOP else 0


def dispatch(platform: Platform, shape: ExpertShape, expert: Expert, *arrays: Any) -> jax.Array:
    """Computes `apply_experts` of the weights, inputs, routing weights and choices, by the platform's kernel."""
    if platform.expert_kernel != LOOP:
        return apply_grouped(_grouping(platform, shape), expert, *arrays)
    # Along an expert axis, each device would need room for the choices of all, since they might all be its own.
    expert = expert._replace(keeps_inner=expert.keeps_inner and shape.devices == 1)
    return apply_experts(_blocking(platform, shape), expert, *arrays)


def _blocking(platform: Platform, shape: ExpertShape) -> Blocking:
    return Blocking(platform, shape.experts, shape.mean_load)


def _grouping(platform: Platform, shape: ExpertShape) -> Grouping:
    products = GROUPED_KERNELS[platform.expert_kernel].products(platform.is_simulated)
    return Grouping(products, shape.experts, shape.tokens * shape.chosen, shape.devices)
