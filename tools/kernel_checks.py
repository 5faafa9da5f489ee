"""The doctor's part on kernels: it checks each that runs here, and times those between which a run can choose."""

import dataclasses
import timeit
from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import numpy as np

from collators.packing import Demand
from models.kernels.attention import AttentionShape
from models.kernels.backends import BACKENDS, attention_work, backend_for, fused_kernels
from models.kernels.checks import (
    Trial,
    attention_trial,
    expert_trial,
    find_expert_mismatch,
    find_mismatch,
    fitting_experts,
)
from models.kernels.expert_backends import ExpertShape, expert_candidates, expert_seconds
from models.kernels.experts import LOOP
from models.kernels.paged_backends import paged_candidates
from models.kernels.paged_checks import find_paged_mismatch, paged_trial
from sharding.platforms import Platform
from trainers.step.kernel_choice import sample_layout
from trainers.step.kernel_timings import KernelTimings
from trainers.step.programs import Plan

Verdict = Literal["passed", "failed", "note", "measured"]
Outcome = tuple[Verdict, str, dict[str, Any]]
"""A check returns its verdict, a line for the user, and the facts that `--json` stores."""

_ATTENTION_CASES = {
    "heads of 64": (AttentionShape(4, 2, 64, 64**-0.5, None), 1024),
    "heads of 128": (AttentionShape(8, 2, 128, 128**-0.5, None), 2048),
    "a window and an uneven length": (AttentionShape(8, 2, 128, 128**-0.5, 100), 650),
}
"""Each case has grouped queries, several examples, a prompt with two answers, and padding."""
_TIMED_HEADS, _TIMED_LANES, _TIMED_LENGTH = (64, 128, 256), 4, 4096
_EXPERTS = ExpertShape(128, 8, 2048, 768, 8192)  # Qwen3-30B-A3B's
_PAGED_KINDS = AttentionShape(32, 8, 128, 128**-0.5, None), AttentionShape(6, 2, 64, 64**-0.5, 100)
_TIMED_ROWS = 128
_REPEATS, _CALLS = 3, 5


@dataclass(frozen=True)
class KernelChecks:
    platform: Platform
    dtype: str
    timings: KernelTimings = field(default_factory=KernelTimings)

    @property
    def attention_kernels(self) -> list[str]:
        return [*fused_kernels(self.platform), "blockwise"]

    @property
    def expert_kernels(self) -> list[str]:
        """The loop is what the others are compared with, so alone it is neither checked nor timed."""
        names = expert_candidates(self.platform, jax.numpy.dtype(self.dtype))
        return names if len(names) > 1 else []

    @property
    def paged_kernels(self) -> list[str]:
        return paged_candidates(self.platform, [_PAGED_KINDS[0]], jax.numpy.dtype(self.dtype))

    def check_attention(self, name: str) -> Outcome:
        backend, options = backend_for(name, self.platform), self.platform.compiler_options()
        for case, (kind, length) in _ATTENTION_CASES.items():
            if problem := find_mismatch(backend, [kind], self.dtype, length, 2, options):
                return "failed", f"with {case}, {problem}. Try another version of JAX.", {}
        summary = f"both passes match plain attention with {', '.join(_ATTENTION_CASES)}"
        if len(self.attention_kernels) == 1:
            return "passed", summary, {}
        seconds = {
            dim: self._time_attention(name, dim) for dim in _TIMED_HEADS if BACKENDS[name].takes(dim, self.platform)
        }
        times = ", ".join(f"{1e3 * time:.3g} ms with heads of {dim}" for dim, time in seconds.items())
        return "passed", f"{summary}. Packed chats take {times}", {"seconds": seconds}

    def check_experts(self, name: str) -> Outcome:
        shapes = _EXPERTS, dataclasses.replace(_EXPERTS, rank=16)
        options = self.platform.compiler_options()
        if name != LOOP and (problem := find_expert_mismatch(name, self.platform, shapes, self.dtype, options)):
            return "failed", f"{problem}. Try another version of JAX.", {}
        seconds = self._seconds(expert_trial(name, self.platform, _EXPERTS, self.dtype))
        self.timings.experts[name] = seconds / expert_seconds(name, self.platform, fitting_experts(_EXPERTS))
        summary = f"{fitting_experts(_EXPERTS).experts} experts take {1e3 * seconds:.3g} ms"
        if name == LOOP:
            return "measured", summary, {"seconds": seconds}
        return "passed", f"both passes match the loop, also with adapters. {summary}", {"seconds": seconds}

    def check_paged(self, name: str) -> Outcome:
        if problem := find_paged_mismatch(
            name, self.platform, _PAGED_KINDS, self.dtype, self.platform.compiler_options()
        ):
            return "failed", f"{problem}. Try another version of JAX.", {}
        summary = "a decoding step matches plain attention, with shared pages and with a window"
        if len(self.paged_kernels) == 1:
            return "passed", summary, {}
        kind, lengths = _PAGED_KINDS[0], np.linspace(1, _TIMED_LENGTH // 2, _TIMED_ROWS, dtype=int).tolist()
        seconds = self.timings.paged[name] = self._seconds(paged_trial(name, self.platform, kind, self.dtype, lengths))
        rate = 4 * sum(lengths) * kind.kv_heads * kind.head_dim / seconds
        return "passed", f"{summary}. It reads pages at {rate / 1e9:,.0f} GB/s", {"seconds": seconds}

    def store_timings(self) -> Outcome:
        file = self.timings.store(jax.local_devices()[0])
        return "measured", f"runs on this machine choose their kernels by {file}", self.timings.model_dump()

    def _time_attention(self, name: str, dim: int) -> float:
        """Short examples are the hardest case for a kernel that skips blocks, so its gain is not overrated."""
        chats = np.random.default_rng(0).lognormal(np.log(400), 0.9, 512).astype(int).tolist()
        samples = sample_layout(Demand(chats, 128), Plan(_TIMED_LANES * _TIMED_LENGTH, "none", 1, _TIMED_LANES))
        layout = jax.tree.map(lambda array: array[len(array) // 2], samples)
        kind = AttentionShape(16, 4, dim, dim**-0.5, None)
        seconds = self._seconds(attention_trial(backend_for(name, self.platform), kind, self.dtype, layout))
        estimate = attention_work(name, self.platform, kind, layout).seconds
        self.timings.attention.setdefault(name, {})[dim] = seconds / estimate
        return seconds

    def _seconds(self, trial: Trial) -> float:
        function = jax.jit(trial[0], compiler_options=self.platform.compiler_options())
        arguments = jax.device_put(trial[1])

        def run() -> None:  # The calls queue up, so that the device does not wait for Python.
            jax.block_until_ready([function(*arguments)["output"] for _ in range(_CALLS)])

        return min(timeit.repeat(run, number=1, repeat=1 + _REPEATS)) / _CALLS
