"""Updates of a model with random weights on this host's devices: are they right, do they repeat, how fast are they?"""

import dataclasses
import math
import time
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from collators.examples import MicroBatch
from collators.packing import Demand, pack
from configs.schema import RunConfig
from models.architecture import Architecture
from models.attention.backends import backend_for
from sharding.chips import published_flops
from sharding.memory import device_memory
from sharding.mesh import count_rows, make_mesh
from sharding.platforms import Platform
from tools.benchmarks.accelerator import LLAMA_3_2_1B
from tools.benchmarks.contenders.ours import as_example
from tools.benchmarks.episodes import MAX_LENGTH, random_episodes
from tools.diagnosis.finding import Outcome
from trainers.sft_trainer import SFTTrainer
from trainers.step.candidates import candidate_plans
from trainers.step.learner import Learner, divisor_of
from trainers.step.planning import fit_into_memory
from trainers.step.programs import Programs
from trainers.step.state import StateLayout
from trainers.step.work import Work, measured_matmul_flops, necessary_flops

SMALL = Architecture(512, 256, 512, 2, 4, 2, 64, tie_word_embeddings=True)
_LOSS_TOLERANCE, _GRADIENT_TOLERANCE = 0.002, 0.05
_MEMORY_FOR_ALL_LAYERS = 32e9  # of all devices together
_REPEATS = 3


@dataclass(frozen=True)
class Updates:
    platform: Platform
    backend: str
    """The one that a run would take."""

    def check_bfloat16(self) -> Outcome:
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
        return "measured", f"{rate / 1e12:.3g} TFLOP/s in bfloat16 on one device{share}", {"flops": rate}

    def measure_step(self) -> Outcome:
        devices = jax.local_devices()
        if is_cpu := devices[0].platform == "cpu":
            architecture, episodes = SMALL, 8
        else:
            has_room = len(devices) * device_memory(devices[0], len(devices)) >= _MEMORY_FOR_ALL_LAYERS
            architecture, episodes = dataclasses.replace(LLAMA_3_2_1B, num_hidden_layers=16 if has_room else 4), 256
        learner, batches = self._prepare(architecture, episodes)
        seconds = []
        for _ in range(_REPEATS):  # the first is a warm-up
            start = time.perf_counter()
            learner.update(batches, {"all": 0.0}, None)
            seconds.append(time.perf_counter() - start)
        work, plan, fastest = Work.of(batches), learner.programs.plan, min(seconds[1:])
        flops = necessary_flops(work, learner.programs.layout) / fastest
        share = flops / self._matrix_rate() / (1 if is_cpu else len(devices))  # a CPU's devices share its cores
        facts = {"tokens_per_second": work.tokens / fastest, "utilisation": share, "plan": plan._asdict()}
        summary = (
            f"{work.tokens / fastest:,.0f} tokens/s of SFT on {architecture.parameter_count / 1e6:,.0f}M parameters, "
            f"{share:.0%} of the matrix rate ({plan.row_tokens:,} tokens at a time, recompute={plan.recompute})"
        )
        return "measured", summary, facts

    def _matrix_rate(self) -> float:
        return measured_matmul_flops(jnp.dtype(jnp.bfloat16), 1024 if jax.default_backend() == "cpu" else 8192)

    def _prepare(
        self, architecture: Architecture, episodes: int = 8, dtype: str = "bfloat16", deterministic: bool = False
    ) -> tuple[Learner, list[MicroBatch]]:
        """`episodes` is for each device."""
        devices, rng = jax.local_devices(), np.random.default_rng(0)
        config = _config(dtype, deterministic, shards=math.gcd(len(devices), 64))
        layout = StateLayout.from_config(config, architecture, make_mesh(config.mesh, devices), platform=self.platform)
        drawn = random_episodes(episodes * len(devices), architecture.vocab_size, rng)
        examples = [as_example(episode, padded=False) for episode in drawn]
        lengths, rows = [len(example.tokens) for example in examples], count_rows(layout.mesh)
        row_sums, attention = SFTTrainer(config).row_sums, backend_for(self.backend, self.platform)
        programs = fit_into_memory(
            layout,
            candidate_plans(config, self.platform, Demand(lengths, len(lengths)), rows),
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
    """At a learning rate of 0, so that the weights stay."""
    sums = learner.update(batches, {"all": 0.0}, None).sums
    return float(sums["loss"]) / divisor_of(sums), jax.tree.map(lambda each: np.array(each)[0], learner.gradient_sums)
