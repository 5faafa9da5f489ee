"""The checks behind `horizonlm doctor`: of the libraries, the devices, the kernels and the training step."""

import dataclasses
import functools
import importlib.metadata
import math
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from platform import python_version
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from horizonlm_base.errors import first_line
from collators.examples import MicroBatch
from collators.packing import Demand, pack
from configs.schema import RunConfig
from models.architecture import Architecture
from models.kernels.backends import backend_for
from sharding.chips import published_flops
from sharding.memory import device_memory
from sharding.mesh import count_rows, make_mesh
from sharding.platforms import Platform, local_platform
from tools.benchmarks.synthetic import LLAMA_3_2_1B, MAX_LENGTH, random_episodes
from tools.benchmarks.systems.ours import as_example
from tools.kernel_checks import KernelChecks, Outcome, Verdict
from trainers.sft_trainer import SFTTrainer
from trainers.step.learner import Learner, divisor_of
from trainers.step.planning import PlanRequest, candidate_plans, fit_into_memory
from trainers.step.programs import Programs
from trainers.step.state import StateLayout
from trainers.step.utilization import Work, measured_matmul_flops, necessary_flops

SMALL = Architecture(512, 256, 512, 2, 4, 2, 64, tie_word_embeddings=True)
_LOSS_TOLERANCE, _GRADIENT_TOLERANCE = 0.002, 0.05
_MEASURED_SHAPES = {
    32e9: LLAMA_3_2_1B,
    16e9: dataclasses.replace(LLAMA_3_2_1B, num_hidden_layers=4),
    0: dataclasses.replace(LLAMA_3_2_1B, num_hidden_layers=2, vocab_size=16384),
}
"""The step is measured on the first of these for which all devices together have that many bytes."""
_REPEATS = 3
_LIBRARIES = re.compile(r"jax|jaxlib|jax-cuda\d+-(plugin|pjrt)|libtpu|flax|optax|nvidia-(cudnn|cublas|nccl)(-cu\d+)?")
_FASTEST_JAX = (0, 11, 2)  # JAX 0.10.2 also computes the gradient of cuDNN's mask, as large as the scores.


class Finding(NamedTuple):
    name: str
    verdict: Verdict
    summary: str
    facts: dict[str, Any]


def run_checks() -> Iterator[Finding]:
    """Run all checks in order. One that fails does not keep the others from running."""
    yield _run("Versions", check_versions)
    yield (devices := _run("Devices", check_devices))
    if not devices.facts:  # JAX did not start.
        return
    platform = local_platform()
    working, kernels = [], KernelChecks(_with_usable_kernels(platform), _dtype_to_check(platform))
    for name in kernels.attention_kernels:
        yield (kernel := _run(f"Attention by {name}", functools.partial(kernels.check_attention, name)))
        working += [name] if kernel.verdict == "passed" else []
    for name in kernels.expert_kernels:
        yield _run(f"Experts by {name}", functools.partial(kernels.check_experts, name))
    for name in kernels.paged_kernels:
        yield _run(f"Decoding by {name}", functools.partial(kernels.check_paged, name))
    if kernels.timings.attention:
        yield _run("Timings", kernels.store_timings)
    step = StepChecks(platform, working[0] if working else "plain")
    reference = "float32" if platform.multiplies_bfloat16 else "plain attention"
    yield _run(f"A {step.dtype} update against {reference}", step.check_update)
    yield _run("Repeating an update", lambda: step.check_repeats(deterministic=False))
    if platform.deterministic_options:
        yield _run("Repeating it with trainer.deterministic", lambda: step.check_repeats(deterministic=True))
    yield _run("Matrix rate", step.measure_matrix_rate)
    yield _run("Step", step.measure_step)


def _with_usable_kernels(platform: Platform) -> Platform:
    """An older JAX lacks what Hopper's kernels need. That is a note among the versions, and not a failure."""
    return dataclasses.replace(platform, is_hopper=platform.is_hopper and jax.__version_info__ >= _FASTEST_JAX)


def _dtype_to_check(platform: Platform) -> str:
    """On a CPU it is always bfloat16, in which more can go wrong."""
    return "bfloat16" if platform.multiplies_bfloat16 else "float32"


def _run(name: str, check: Callable[[], Outcome]) -> Finding:
    try:
        return Finding(name, *check())
    except Exception as error:  # A driver or a library may raise anything, and that is the finding.
        return Finding(name, "failed", f"{type(error).__name__}: {first_line(error)}", {})


def installed_versions() -> dict[str, str]:
    found = {each.name.lower().replace("_", "-"): each.version for each in importlib.metadata.distributions()}
    return {"python": python_version()} | {n: found[n] for n in sorted(found) if _LIBRARIES.fullmatch(n)}


def check_versions() -> Outcome:
    versions = installed_versions()
    summary = ", ".join(f"{name} {version}" for name, version in versions.items())
    if odd := [name for name in versions if name.startswith("jax-cuda") and versions[name] != versions.get("jaxlib")]:
        return "failed", f"{summary}. Install {odd[0]} in the version of jaxlib.", versions
    if local_platform().kernel == "cudnn" and jax.__version_info__ < _FASTEST_JAX:
        advice = "With JAX 0.11.2, on Python 3.12, attention's backward pass does less work"
        hopper = ", and this card has kernels for long examples and for experts" * local_platform().is_hopper
        return "note", f"{summary}. {advice}{hopper}.", versions
    return "passed", summary, versions


def check_devices(device_files: Path = Path("/dev")) -> Outcome:
    devices = jax.local_devices()
    memory = None if devices[0].platform == "cpu" else device_memory(devices[0], len(devices))
    facts = {"platform": devices[0].platform, "kind": devices[0].device_kind, "count": len(devices), "bytes": memory}
    room = f", each with {memory / 1e9:.1f} GB for arrays" if memory else ""
    summary = f"{len(devices)} x {devices[0].device_kind}{room}"
    if devices[0].platform != "cpu":
        return "passed", summary, facts
    is_unused = any(device_files.glob("nvidia[0-9]*")) or any(device_files.glob("accel[0-9]*"))
    if is_unused and jax.config.values["jax_platforms"] != "cpu":
        return "failed", f"{summary}, though the machine has an accelerator. Install the extra cuda or tpu.", facts
    return "note", f"{summary}. No accelerator is in use, so all that follows is about the CPU.", facts


@dataclass(frozen=True)
class StepChecks:
    """Checks that updates of a model with random weights are right and repeat, and measurements of their speed."""

    platform: Platform
    backend: str
    """A run on this machine would use this attention back end."""

    @property
    def dtype(self) -> str:
        return _dtype_to_check(self.platform)

    def check_update(self) -> Outcome:
        loss, gradients = _loss_and_gradients(*self._prepare(SMALL))
        exact = dataclasses.replace(self, backend="plain")
        true_loss, true_gradients = _loss_and_gradients(*exact._prepare(SMALL, dtype="float32"))
        errors = [
            np.linalg.norm(gradients[path] - true) / np.linalg.norm(true) for path, true in true_gradients.items()
        ]
        facts = {"loss_error": abs(loss / true_loss - 1), "gradient_error": float(np.max(errors))}
        summary = (
            f"the loss is off by {facts['loss_error']:.3%}, and the worst gradient by {facts['gradient_error']:.1%}"
        )
        if facts["loss_error"] <= _LOSS_TOLERANCE and facts["gradient_error"] <= _GRADIENT_TOLERANCE:
            return "passed", summary, facts
        return "failed", f"{summary}, which is more than rounding. Try another version of JAX or of the driver.", {}

    def check_repeats(self, deterministic: bool) -> Outcome:
        learner, batches = self._prepare(SMALL, deterministic=deterministic)
        first, *others = (jax.tree.leaves(_loss_and_gradients(learner, batches)) for _ in range(_REPEATS))
        if all(all(map(np.array_equal, first, other)) for other in others):
            return "passed", f"{_REPEATS} updates agree to the bit", {"repeats": True}
        if self.platform.deterministic_options and not deterministic:
            return "note", "updates differ by rounding. trainer.deterministic=true is to end that", {"repeats": False}
        return "failed", "updates differ, so a resumed run would not match to the bit", {"repeats": False}

    def measure_matrix_rate(self) -> Outcome:
        rate, kind = self._matrix_rate(), jax.local_devices()[0].device_kind
        share = f", {rate / peak:.0%} of the published peak" if (peak := published_flops(kind)) else ""
        return "measured", f"{rate / 1e12:.3g} TFLOP/s in {self.dtype} on one device{share}", {"flops": rate}

    def measure_step(self) -> Outcome:
        devices = jax.local_devices()
        if is_cpu := devices[0].platform == "cpu":
            architecture, episodes = SMALL, 8
        else:
            memory = len(devices) * device_memory(devices[0], len(devices))
            architecture = next(shape for least, shape in _MEASURED_SHAPES.items() if memory >= least)
            episodes = 256 if self.platform.multiplies_bfloat16 else 32  # Older cards would take minutes.
        learner, batches = self._prepare(architecture, episodes)
        seconds = []
        for _ in range(_REPEATS):  # The first is a warm-up.
            start = time.perf_counter()
            learner.update(batches, {"all": 0.0}, None)
            seconds.append(time.perf_counter() - start)
        work, plan, fastest = Work.of(batches), learner.programs.plan, min(seconds[1:])
        flops = necessary_flops(work, learner.programs.layout) / fastest
        share = flops / self._matrix_rate() / (1 if is_cpu else len(devices))  # CPU devices share the cores.
        facts = {"tokens_per_second": work.tokens / fastest, "utilisation": share, "plan": plan._asdict()}
        summary = (
            f"{work.tokens / fastest:,.0f} tokens/s of SFT on {architecture.parameter_count / 1e6:,.0f}M parameters, "
            f"{share:.0%} of the matrix rate ({plan.row_tokens:,} tokens at a time, recompute={plan.recompute})"
        )
        return "measured", summary, facts

    def _matrix_rate(self) -> float:
        return measured_matmul_flops(jnp.dtype(self.dtype), 1024 if jax.default_backend() == "cpu" else 8192)

    def _prepare(
        self, architecture: Architecture, episodes: int = 8, dtype: str | None = None, deterministic: bool = False
    ) -> tuple[Learner, list[MicroBatch]]:
        """Compile the SFT step, and pack `episodes` random examples for each device."""
        devices, rng = jax.local_devices(), np.random.default_rng(0)
        config = _config(dtype or self.dtype, deterministic, shards=math.gcd(len(devices), 64))
        layout = StateLayout.from_config(config, architecture, make_mesh(config.mesh, devices), platform=self.platform)
        drawn = random_episodes(episodes * len(devices), architecture.vocab_size, rng)
        examples = [as_example(episode, padded=False) for episode in drawn]
        lengths, rows = [len(example.tokens) for example in examples], count_rows(layout.mesh)
        row_sums, attention = SFTTrainer(config).row_sums, backend_for(self.backend, self.platform)
        programs = fit_into_memory(
            layout,
            candidate_plans(PlanRequest.of(config), self.platform, Demand(lengths, len(lengths)), rows),
            lambda plan: Programs(layout, row_sums, attention, plan),
            device_memory(devices[0], len(devices)),
        )
        batches = pack(examples, rows, programs.plan.row_tokens, programs.plan.lanes)
        return Learner(programs, layout.random_state(seed=0)), batches


def _config(dtype: str, deterministic: bool, shards: int) -> RunConfig:
    rules = [{"pattern": "_proj/kernel", "spec": [None, "fsdp"]}, {"pattern": "^embed", "spec": [None, "fsdp"]}]
    trainer = {"_target_": "trainers.sft_trainer.SFTTrainer", "run_dir": "unused", "global_batch_size": 1}
    return RunConfig.model_validate(
        {
            "name": "doctor",
            "initialization": "unused",
            "model": {"compute_dtype": dtype, "sharding": {"rules": rules}},
            "data": {"dataset": {"path": "unused"}, "collator": {"max_length": MAX_LENGTH}},
            "trainer": trainer | {"deterministic": deterministic, "groups": {"all": {"lr": 1e-5}}},
            "mesh": {"data_axis_size": -1, "fsdp_axis_size": shards},
        }
    )


def _loss_and_gradients(learner: Learner, batches: list[MicroBatch]) -> tuple[float, dict[str, Any]]:
    """Run one update at a learning rate of 0, so that the weights stay as they are."""
    sums = learner.update(batches, {"all": 0.0}, None).sums
    return float(sums["loss"]) / divisor_of(sums), jax.tree.map(lambda each: np.array(each)[0], learner.gradient_sums)
