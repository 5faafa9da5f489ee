"""Suite `scaling`: the data pipeline's speed, and how memory and time grow with rows, steps and length."""

import argparse
import itertools
import json
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from horizonlm_base.errors import UserError, log
from collators.chat.tokenizer import load_tokenizer
from collators.horizon import HorizonCollator
from collators.order import DataOrder
from collators.packing import Demand
from collators.pipeline import Pipeline
from collators.sources.builtin import generate_orders
from collators.sources.opening import open_source
from configs.schema import DatasetConfig
from horizonlm_store.stored_model import open_model
from models.architecture import Architecture
from models.kernels.backends import BACKENDS
from tools.benchmarks.harness import run_child
from tools.benchmarks.synthetic import read_metrics, tiny_run_arguments, write_conversations
from tools.benchmarks.systems.ours import make_config
from trainers.horizon_lm_trainer import HorizonLMTrainer
from trainers.step.planning import PlanRequest, candidate_plans
from trainers.step.programs import Programs
from trainers.step.state import StateLayout
from trainers.step.utilization import Work

_MEMORY_GB = 14


def run(options: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    model = open_model(options.model)
    tokenizer = load_tokenizer(model.tokenizer_folder(), options.model)
    data = write_conversations(scratch / "conversations.jsonl", tokenizer, updates=32, episodes=16)
    cores = os.cpu_count() or 1
    parts = {
        "pipeline_tokens_per_second_by_workers": lambda: {
            workers: _pipeline_speed(data, tokenizer, workers) for workers in (0, 1, 2, 4, 8, 16) if workers <= cores
        },
        "activation_gb_by_max_length": lambda: {
            length: _activation_bytes(model.architecture, length) / 1e9 for length in (1024, 2048, 4096, 8192)
        },
        "growth": lambda: _growth(scratch),
        "large_sources": lambda: _large_sources(scratch),
        "data_wait_share": lambda: _data_wait_share(options.model, data, scratch),
    }
    results = {}
    for name, measure in parts.items():
        results[name] = measure()
        log.info(f"{name}: {json.dumps(results[name], indent=2)}")
    return results


def _pipeline_speed(data: Path, tokenizer: Any, workers: int) -> float:
    """Measure the tokens a second from the file to packed micro-batches, in updates of 512 episodes."""
    order = DataOrder(open_source(DatasetConfig(path=str(data))), 512, seed=0, epochs=None)
    pipeline = Pipeline(order, HorizonCollator(HorizonCollator.Keys(cluster_length=64), tokenizer, 0.1), 64, workers)
    with pipeline.updates(rows=8, row_tokens=8192) as updates:
        for _ in itertools.islice(updates, 8 * max(1, workers)):  # Warm up until all workers run and no buffer is full.
            pass
        start = time.perf_counter()
        tokens = sum(Work.of(update.micro_batches).tokens for update in itertools.islice(updates, 16 * max(1, workers)))
        return tokens / (time.perf_counter() - start)


def _activation_bytes(architecture: Architecture, length: int) -> int:
    """Return the compiler's figure for a micro-batch's activations, with nothing recomputed."""
    config = make_config("unused", length)
    layout = StateLayout.from_config(config, architecture)
    plan = candidate_plans(PlanRequest.of(config), layout.platform, Demand([length], 1))[0]
    programs = Programs(layout, HorizonLMTrainer(config).row_sums, BACKENDS["blockwise"], plan)
    return programs.accumulate.memory_analysis().temp_size_in_bytes


def _train(arguments: list[str], run_dir: Path) -> tuple[list[dict[str, Any]], int]:
    child = run_child([sys.executable, "-m", "trainers.run", *arguments, f"trainer.run_dir={run_dir}"], _MEMORY_GB)
    if child.problem:
        raise UserError(f"A run of the benchmark failed: {child.problem}")
    return read_metrics(run_dir), child.peak_bytes


def _growth(scratch: Path) -> dict[str, dict[str, float]]:
    arguments, results = tiny_run_arguments(scratch), {}
    lines = [json.dumps(record.load()) + "\n" for record in generate_orders("train")]
    for number, (rows, steps) in enumerate([(20_000, 100), (200_000, 100), (20_000, 1000)]):
        with (data := scratch / "horizons.jsonl").open("w") as file:
            file.writelines(itertools.islice(itertools.cycle(lines), rows))
        sizes = [f"data.dataset.path={data}", f"trainer.max_steps={steps}"]
        metrics, peak = _train(arguments + sizes, scratch / f"growth-{number}")
        step_time = statistics.median(line["step_time_s"] for line in metrics[-50:])
        results[f"{rows:,} rows, {steps:,} steps"] = {"peak_memory_gb": peak / 1e9, "last_step_ms": 1000 * step_time}
    return results


def _large_sources(scratch: Path) -> dict[str, dict[str, float]]:
    arguments, results = [*tiny_run_arguments(scratch), "trainer.max_steps=1"], {}
    block = "".join(json.dumps(record.load()) + "\n" for record in generate_orders("train")).encode()
    for size in (2e8, 2e9):
        with (data := scratch / "horizons.jsonl").open("wb") as file:
            file.writelines(itertools.repeat(block, round(size / len(block))))
        for mode in ("indexed", "streamed"):
            source, start = (
                [f"data.dataset.path={data}", f"data.dataset.streaming={mode == 'streamed'}"],
                time.monotonic(),
            )
            _, peak = _train(arguments + source, scratch / f"{mode}-{size}")
            results[f"{size / 1e9:g} GB, {mode}"] = {"peak_memory_gb": peak / 1e9, "seconds": time.monotonic() - start}
    return results


def _data_wait_share(model: str, data: Path, scratch: Path) -> float:
    """Measure the share of a real run's updates, the first included, that is spent waiting for data."""
    sizes = "trainer.global_batch_size=2", "trainer.max_steps=3"
    metrics, _ = _train(
        ["name=horizon", f"initialization={model}", f"data.dataset.path={data}", *sizes], scratch / "wait"
    )
    return sum(line["data_wait_s"] for line in metrics) / sum(line["step_time_s"] for line in metrics)
