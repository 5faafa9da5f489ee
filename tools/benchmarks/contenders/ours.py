"""HorizonLM's update. With the setting `padded`, the same model on episodes padded to 1,024 tokens."""

import dataclasses
from pathlib import Path

import numpy as np

from collators.examples import Example
from collators.packing import pack
from configs.schema import RunConfig
from models.attention.backends import BACKENDS, choose_backend
from models.hf.config import architecture_from_hf
from models.hf.reader import SafetensorsWeights
from models.weights import load_arrays
from sharding.mesh import count_rows
from tools.benchmarks.contenders import job as common
from tools.benchmarks.episodes import MAX_LENGTH
from trainers.horizon_lm_trainer import HorizonLMTrainer
from trainers.step.compilation import compile_update
from trainers.step.learner import Learner, divisor_of
from trainers.step.state import StateLayout, TrainState
from trainers.tracking.speed import Work, measured_matmul_flops, necessary_flops, peak_memory_bytes

_ALMOST_NOTHING = 1e-20  # has the logits computed, and leaves the loss as it is


def make_config(model: str, max_length: int = MAX_LENGTH) -> RunConfig:
    group = {"lr": common.LR, "b1": common.B1, "b2": common.B2, "eps": common.EPS, "weight_decay": 0.0}
    trainer = {"run_dir": "unused", "global_batch_size": 1, "aux_loss_weight": 0, "groups": {"slow": group}}
    data = {"dataset": {"path": "unused"}, "collator": {"max_length": max_length}}
    return RunConfig.model_validate({"name": "benchmark", "initialization": model, "data": data, "trainer": trainer})


def as_example(episode: common.Episode, padded: bool) -> Example:
    tokens, weights = np.array(episode.tokens), np.array(episode.is_target, float)
    if padded:
        tokens, weights = (np.pad(array, (0, MAX_LENGTH - len(array))) for array in (tokens, weights))
        weights = np.maximum(weights, _ALMOST_NOTHING)
    return Example.from_sequence(tokens, weights, np.zeros_like(tokens))


def train(job: common.Job) -> None:
    config, architecture = make_config(job.model), architecture_from_hf(job.model_config(), job.model)
    weights = SafetensorsWeights(Path(job.model), architecture)
    dtypes = {path: array.dtype for path, array in weights.types.items()}
    layout = dataclasses.replace(StateLayout.from_config(config, architecture), stored_dtypes=dtypes)
    updates = [[as_example(episode, job.setting.get("padded", False)) for episode in update] for update in job.updates]
    backend = choose_backend("auto", layout.platform, architecture, layout.compute_dtype, MAX_LENGTH)
    programs = compile_update(
        HorizonLMTrainer(config), layout, BACKENDS[backend], sum(len(e.tokens) for e in updates[0])
    )
    params = load_arrays(weights, layout.params)
    learner, devices = (
        Learner(programs, TrainState(params, layout.initial_optimizer_state(params), {})),
        list(layout.mesh.devices.flat),
    )
    del params
    for examples in updates:
        batches = pack(examples, count_rows(layout.mesh), programs.plan.row_tokens)
        sums = learner.update(batches, {"slow": common.LR}, common.MAX_GRAD_NORM).sums
        facts = {
            "flops": necessary_flops(Work.of(batches), layout),
            "plan": {"precision": layout.compute_dtype.name, "attention": backend, **programs.plan._asdict()},
        }
        memory = {} if layout.platform == "cpu" else {"device_bytes": peak_memory_bytes(devices)}
        common.report_update(float(sums["loss"]) / divisor_of(sums), device=devices[0].device_kind, **facts, **memory)
    size = 2048 if layout.platform == "cpu" else 8192
    common.report_facts(matmul_flops=measured_matmul_flops(layout.compute_dtype, size) * layout.mesh.size)


if __name__ == "__main__":
    train(common.Job.from_command_line())
