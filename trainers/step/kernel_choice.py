"""Choosing a run's kernels: the fastest by measurement or by estimate, of those that pass a check on its devices."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from horizonlm_base.activity import doing
from horizonlm_base.errors import UserError, log
from collators.packing import Demand
from models.architecture import Architecture
from models.kernels.backends import (
    BACKENDS,
    attention_candidates,
    attention_work,
    backend_for,
    describe_backend,
    head_sizes,
)
from models.kernels.checks import find_expert_mismatch, find_mismatch, find_refusal
from models.kernels.expert_backends import ExpertShape, expert_candidates, expert_seconds
from models.kernels.experts import LOOP
from models.kernels.paged_backends import PLAIN, paged_candidates
from models.kernels.paged_checks import find_paged_mismatch, find_paged_refusal
from models.token_layout import TokenLayout
from sharding import hosts
from sharding.mesh import EXPERT, SEQUENCE, TENSOR
from trainers.step.kernel_timings import KernelTimings, describe_device
from trainers.step.layout import ModelLayout
from trainers.step.programs import Plan

_LANES_CHECKED, _ROWS_CHECKED = 2, 64
_TOKENS_SAMPLED = 2**18
_UNTRIED, _WORTH_THE_RISK = ("block_sparse", "mosaic", "megablox"), 2
"""These kernels have never run on their chips. Unless it has been timed, one must promise this gain to be chosen."""


class Kernels(NamedTuple):
    """The values of `model.attention_backend` and `model.expert_backend`, as requested or as chosen."""

    attention: str = "auto"
    experts: str = "auto"

    def describe(self, layout: ModelLayout) -> str:
        experts = "experts in a loop" if self.experts == LOOP else f"experts as grouped products ({self.experts})"
        attention = describe_backend(self.attention, layout.platform, layout.architecture)
        return f"{attention}, {experts}" if layout.architecture.experts else attention


class SamplingKernels(NamedTuple):
    prefill: str = "blockwise"
    paged: str = PLAIN
    experts: str = LOOP


@dataclass(frozen=True)
class KernelChoice:
    layout: ModelLayout
    demand: Demand
    requested: Kernels = field(default_factory=Kernels)
    earlier: dict[str, Any] | None = None
    """The `record` of the run being resumed. Its kernels are kept if they can be, so that rounding stays the same."""
    has_devices: bool = True
    """If false, this is a forecast, which can only trace a kernel and knows no timings."""
    _chosen: dict[tuple[int, int], Kernels] = field(default_factory=dict)
    _problems: dict[tuple, str | None] = field(default_factory=dict)

    def for_plan(self, plan: Plan) -> Kernels:
        if (size := (plan.lanes, plan.lane_tokens)) not in self._chosen:
            self._chosen[size] = Kernels(self._attention(plan), self._experts(plan))
        return self._chosen[size]

    def for_sampling(self, plan: Plan | None = None) -> SamplingKernels:
        """Prompts are read with the plan's attention. In decoding, the experts' loop would copy more than it reads."""
        layout, sizes = self.layout, self.layout.mesh.shape
        tokens = _ROWS_CHECKED * sizes[SEQUENCE]
        shapes = [expert_shape(layout, layout.architecture, tokens)] if layout.architecture.experts else []
        names = expert_candidates(layout.platform, layout.compute_dtype)
        names = names if shapes and self.requested.experts != LOOP else [LOOP]
        experts = self._checked_experts("The sampler's kernel for experts", names, shapes, "sampling")
        return SamplingKernels(self.for_plan(plan).attention if plan else "blockwise", self._paged(), experts)

    def record(self, plan: Plan, sampling: SamplingKernels | None = None) -> dict[str, Any]:
        """Returns what a checkpoint stores of the choice."""
        paged = {"paged": sampling.paged} if sampling else {}
        return self.for_plan(plan)._asdict() | paged | {"chosen_for": self._circumstances}

    @property
    def _circumstances(self) -> list[str]:
        """On other devices the rounding differs anyway, and a kernel that once was the fallback should not stay."""
        return [describe_device(self.layout.mesh.local_devices[0]), *self.requested]

    def _attention(self, plan: Plan) -> str:
        layout, length, lanes = self.layout, plan.lane_tokens, min(plan.lanes, _LANES_CHECKED)
        kinds = [kind for each in self._architectures for kind in each.attentions]

        def find_problem(name: str) -> str | None:
            backend, dtype = backend_for(name, layout.platform), layout.compute_dtype
            if not self.has_devices:
                return find_refusal(backend, kinds, dtype) if isinstance(layout.mesh, jax.sharding.Mesh) else None
            check = functools.partial(find_mismatch, backend, kinds, dtype, length, lanes, layout.compiler_options)
            return check() or (check(with_image=True) if _looks_ahead(layout.architecture) else None)

        if self.requested.attention == "auto":
            ranked = hosts.from_leader("the attention kernels", lambda: self._ranked_attention(plan))
            names = self._with_earlier_first("attention", ranked)
        else:
            names = [_runnable(self.requested.attention, layout)]
        fused = [name for name in names if BACKENDS[name].is_fused]
        return self._first_that_passes("model.attention_backend", names, fused, find_problem, (length, lanes))

    def _ranked_attention(self, plan: Plan) -> list[str]:
        platform, architecture = self.layout.platform, self.layout.architecture
        names = attention_candidates(platform, architecture, self.layout.compute_dtype, plan.lane_tokens)
        names = [name for name in names if not (BACKENDS[name].is_only_causal and _looks_ahead(architecture))]
        is_timed = len(names) > 1 and all(self._timings.attention.get(name) for name in names)
        if not is_timed and not set(_UNTRIED) & set(names):
            return names
        sample, seconds = sample_layout(self.demand, plan), dict.fromkeys(names, 0.0)
        for kind, layers in Counter(architecture.attentions).items():
            # Layers that no fused kernel takes cost the same with all, and would hide the difference.
            for name in names if BACKENDS[names[0]].takes(kind.head_dim, platform) else ():
                work = attention_work(name, platform, kind, sample)
                factor = self._timings.slowdown(work.backend, kind.head_dim) if is_timed else 1
                seconds[name] += layers * work.seconds * factor
        return _fastest_first(seconds, is_timed)

    def _paged(self) -> str:
        """A fused kernel moves a third of the plain form's bytes, so it comes first unless it was timed as slower."""
        layout, parts = self.layout, self.layout.mesh.shape[TENSOR]
        kinds = list(dict.fromkeys(kind.split(parts) for kind in layout.architecture.attentions))
        is_plain = self.requested.attention != "auto" and not BACKENDS[self.requested.attention].is_fused
        names = [PLAIN] if is_plain else paged_candidates(layout.platform, kinds, layout.compute_dtype)
        if len(names) > 1:
            times = self._timings.paged
            names = layout.exchange(
                "paged kernels", sorted(names, key=times.__getitem__) if times.keys() >= set(names) else names
            )[0]

        def find_problem(name: str) -> str | None:
            arguments = name, layout.platform, kinds, layout.compute_dtype
            if self.has_devices:
                return find_paged_mismatch(*arguments, layout.compiler_options)
            return find_paged_refusal(*arguments) if isinstance(layout.mesh, jax.sharding.Mesh) else None

        names, fused = self._with_earlier_first("paged", names), [name for name in names if name != PLAIN]
        return self._first_that_passes("The sampler's attention", names, fused, find_problem, "sampling")

    def _experts(self, plan: Plan) -> str:
        layout, requested = self.layout, self.requested.experts
        shapes = [expert_shape(layout, each, plan.row_tokens) for each in self._architectures if each.experts]
        if not shapes:
            return LOOP

        def ranked() -> list[str]:
            is_timed = len(names) > 1 and self._timings.experts.keys() >= set(names)
            factors = self._timings.experts if is_timed else dict.fromkeys(names, 1.0)
            seconds = {name: factors[name] * expert_seconds(name, layout.platform, shapes[0]) for name in names}
            return _fastest_first(seconds, is_timed)

        names = expert_candidates(layout.platform, layout.compute_dtype)
        if requested == "auto":
            names = self._with_earlier_first("experts", hosts.from_leader("the experts' kernels", ranked))
        elif requested in names:
            names = [requested]
        else:
            raise UserError(
                f"model.expert_backend={requested} does not run here. mosaic needs a Hopper card, such as the H100, "
                "megablox needs a TPU, and both need bfloat16. Set it to auto."
            )
        return self._checked_experts("model.expert_backend", names, shapes, plan.row_tokens)

    def _checked_experts(self, key: str, names: list[str], shapes: list[ExpertShape], size: Any) -> str:
        layout = self.layout

        def find_problem(name: str) -> str | None:
            if not self.has_devices:
                return None
            return find_expert_mismatch(name, layout.platform, shapes, layout.compute_dtype, layout.compiler_options)

        return self._first_that_passes(key, names, [name for name in names if name != LOOP], find_problem, size)

    def _with_earlier_first(self, part: str, names: list[str]) -> list[str]:
        kept = self.earlier.get(part) if self.earlier and self.earlier["chosen_for"] == self._circumstances else None
        return sorted(names, key=lambda name: name != kept)

    def _first_that_passes(
        self, key: str, names: Sequence[str], checked: list[str], find_problem: Callable[[str], str | None], size: Any
    ) -> str:
        """A kernel must pass on all hosts. It is checked once at each `size`, and the plain form needs no check."""
        for name, following in zip(names, [*names[1:], None], strict=True):
            if name not in checked:
                return name
            if is_new := (name, size) not in self._problems:
                with doing(f"checking the kernel {name}"):
                    self._problems[name, size] = next(
                        filter(None, self.layout.exchange(name, find_problem(name))), None
                    )
            if (problem := self._problems[name, size]) is None:
                return name
            if is_new and following:
                log.warning(f"{key} falls back from {name} to {following}, which may be slower: {problem}.")
        raise UserError(f"{key}={names[-1]} cannot be used: {problem}. Set it to auto.")

    @functools.cached_property
    def _timings(self) -> KernelTimings:
        return KernelTimings.load(self.layout.mesh.local_devices[0]) if self.has_devices else KernelTimings()

    @property
    def _architectures(self) -> list[Architecture]:
        """A companion, such as a teacher, runs on the same kernels."""
        return [self.layout.architecture, *(each.model.architecture for each in self.layout.companions.values())]


def _fastest_first(seconds: dict[str, float], is_timed: bool) -> list[str]:
    return sorted(
        seconds, key=lambda name: seconds[name] * (1 if is_timed or name not in _UNTRIED else _WORTH_THE_RISK)
    )


def _looks_ahead(architecture: Architecture) -> bool:
    return any(map(architecture.sees_whole_images, architecture.windows))


def _runnable(name: str, layout: ModelLayout) -> str:
    kernel, platform, sizes = BACKENDS[name], layout.platform, head_sizes(layout.architecture)
    if not kernel.runs_on(platform):
        card = " from before Ampere" if not platform.multiplies_bfloat16 else ""
        card = " other than Hopper's, such as the H100" if (name, platform.name) == ("block_sparse", "gpu") else card
        raise UserError(f"model.attention_backend={name} does not run on a {platform.name}{card}. Set it to auto.")
    if kernel.is_only_causal and _looks_ahead(layout.architecture):
        raise UserError(f"model.attention_backend={name} cannot let an image attend to all of itself. Set it to auto.")
    if sizes and not any(kernel.takes(size, platform) for size in sizes):
        raise UserError(
            f"model.attention_backend={name} takes no heads of {min(sizes)} on this {platform.name}. Set it to auto."
        )
    return name


def expert_shape(layout: ModelLayout, architecture: Architecture, row_tokens: int) -> ExpertShape:
    """Returns a device's work in one layer. It sees the rows of all devices that split the experts or their width."""
    assert architecture.experts
    sizes = layout.mesh.shape
    tokens = row_tokens // sizes[SEQUENCE] * sizes[TENSOR] * sizes[EXPERT]
    adapters = architecture.adapters
    return architecture.experts.shape(architecture.hidden_size, tokens, sizes[EXPERT], sizes[TENSOR], adapters)


def sample_layout(demand: Demand, plan: Plan) -> TokenLayout:
    """Packs examples like the demand's into a few micro-batches, `[samples, lanes, length]`, as NumPy arrays."""
    length, shares = plan.lane_tokens, np.cumsum(demand.parts) / sum(demand.parts)
    lanes = demand.sample_rows(plan.lanes * max(1, _TOKENS_SAMPLED // plan.row_tokens), length)
    fields: Any = np.zeros((3, len(lanes), length), np.int32)
    for lane, sizes in enumerate(lanes):
        for segment, (size, end) in enumerate(zip(sizes, np.cumsum(sizes), strict=True), 1):
            indices, ends = np.arange(size), np.ceil(shares * size)
            branches = np.searchsorted(ends, indices, side="right")
            positions = np.where(branches > 0, indices - ends[branches - 1] + ends[0], indices)
            fields[:, lane, end - size : end] = np.broadcast_arrays(positions, segment, branches)
    return TokenLayout(*fields.reshape(3, -1, plan.lanes, length))
