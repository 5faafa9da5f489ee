"""Measuring an update: its line of metrics, statistics of the weights, and a profiler trace."""

import contextlib
import math
import re
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.numpy.linalg import norm

from horizonlm_base.errors import UserError, log
from horizonlm_base.location import Location, locate
from configs.schema.trainer import WeightStatsConfig
from models.decoder import Params
from trainers.objective import Objective
from trainers.step.learner import Learner, UpdateResult, divisor_of
from trainers.step.state import StateLayout
from trainers.step.utilization import necessary_flops, peak_flops, peak_memory_bytes
from trainers.tracking.progress import Progress
from trainers.updates import Update

_NOTABLE_WAIT_S, _NOTABLE_WAIT_SHARE, _WAIT_WINDOW_S = 2, 0.1, 300
_NOTABLE_PADDING_S, _NOTABLE_PADDING_SHARE = 20, 0.6


class DataWaitMonitor:
    """The monitor warns once if the devices wait for data. It ignores the first update, which starts the pipeline."""

    def __init__(self) -> None:
        self._updates, self._waited, self._seconds, self._has_warned = 0, 0.0, 0.0, False

    def note(self, waited: float, seconds: float) -> None:
        self._updates += 1
        if self._updates == 1 or self._has_warned:
            return
        self._waited, self._seconds = self._waited + waited, self._seconds + seconds
        if self._waited > max(_NOTABLE_WAIT_S, _NOTABLE_WAIT_SHARE * self._seconds):
            self._has_warned = True
            log.warning(
                f"The devices waited for data for {self._waited:.0f} of the last {self._seconds:.0f} seconds. "
                "Raise data.workers, or download a stream first with data.dataset.streaming=false."
            )
        elif self._seconds > _WAIT_WINDOW_S:
            self._waited = self._seconds = 0.0


class PaddingMonitor:
    """The monitor warns once if most of the time goes to padding. It ignores the first update, which may compile."""

    def __init__(self) -> None:
        self._updates, self._lost, self._seconds, self._has_warned = 0, 0.0, 0.0, False

    def note(self, fill: float, seconds: float) -> None:
        self._updates += 1
        if self._updates == 1 or self._has_warned or math.isnan(fill):
            return
        self._lost, self._seconds = self._lost + (1 - fill) * seconds, self._seconds + seconds
        if self._lost > max(_NOTABLE_PADDING_S, _NOTABLE_PADDING_SHARE * self._seconds):
            self._has_warned = True
            log.warning(
                f"{self._lost / self._seconds:.0%} of the computed tokens are padding, since an update does not fill "
                "the devices' rows. A new run is faster with a larger trainer.global_batch_size, or without a "
                "data.collator.max_length that is higher than the data needs."
            )


class Meter:
    """The meter times each update, advances `progress` past it, and puts together its line of metrics."""

    def __init__(self, objective: Objective, layout: StateLayout, progress: Progress) -> None:
        self._objective, self._layout, self._progress = objective, layout, progress
        self._peak_flops = peak_flops(list(layout.mesh.devices.flat), layout.compute_dtype)
        self._update_start = self._data_ready = time.monotonic()
        self._run_start = self._update_start - progress.seconds
        self._data_wait, self._padding = DataWaitMonitor(), PaddingMonitor()

    def start_update(self) -> None:
        self._update_start = time.monotonic()

    def note_data_ready(self) -> None:
        self._data_ready = time.monotonic()

    def finish_update(self, update: Update, result: UpdateResult, rates: Mapping[str, float]) -> dict[str, Any]:
        progress, batch, work, now = self._progress, update.batch, update.work, time.monotonic()
        seconds = now - self._update_start
        waited = self._data_ready - self._update_start - sum(update.seconds.values())
        times = {**update.seconds, "training": now - self._data_ready} if update.seconds else {}
        fill = work.tokens / work.slots if work.slots else math.nan
        has_rows = work.tokens or update.sums  # All of its rows may have been dropped.
        self._data_wait.note(waited, seconds)
        self._padding.note(fill, now - self._data_ready)
        progress.advance(update, result.applied, now - self._run_start)
        metrics = {
            "step": progress.step,
            "loss": float(result.sums["loss"]) / divisor_of(result.sums) if has_rows else math.nan,
            **self._objective.summary_metrics(result.sums),
            "grad_norm": result.grad_norm,
            **{"lr" if len(rates) == 1 else f"{name}_lr": rate for name, rate in rates.items()},
            "atom_count": work.tokens,
            "atoms_seen": progress.atoms_seen,
            "step_time_s": seconds,
            "steps_per_hour": 3600 / seconds,
            "hours_elapsed": progress.seconds / 3600,
            "tokens_per_second": work.tokens / seconds,
            "mfu": necessary_flops(work, self._layout) / seconds / self._peak_flops,
            "packing_fill": fill,
            "data_wait_s": waited,
            **{f"time/{activity}_s": spent for activity, spent in times.items()},
            "peak_memory_gb": peak_memory_bytes(self._layout.mesh.local_devices) / 1e9,
            **self._objective.detailed_metrics(result.sums),
            **result.routing,
        }
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}  # JSON has no NaN.
        return finite if result.applied else finite | {"skipped": True, "skipped_rows": batch.origins}


def watched_paths(config: WeightStatsConfig, paths: Iterable[str]) -> list[str]:
    """Return the parameters that `trainer.weight_stats` asks for statistics of."""
    if not (found := [path for path in paths if re.search(config.pattern, path)]):
        raise UserError(f"trainer.weight_stats.pattern={config.pattern!r} matches no parameter. Correct it.")
    return found


def weight_statistics(config: WeightStatsConfig, learner: Learner, divisor: float) -> dict[str, float]:
    """Describe the watched weights and their gradients, just after an update whose loss had this `divisor`."""
    params = learner.state.params
    watched = {path: params[path] for path in watched_paths(config, params)}
    values = jax.device_get(_statistics(watched, learner.gradient_sums, divisor))
    return {name: float(value) for name, value in values.items() if math.isfinite(value)}


@jax.jit
def _statistics(params: Params, gradient_sums: Params, divisor: float) -> dict[str, jax.Array]:
    """Each of `gradient_sums` is `[replicas, …]`, with equal replicas. Stacked layers count as one array."""
    metrics: dict[str, jax.Array] = {}
    for path, stored in params.items():
        array = stored.astype(jnp.float32)
        own = {"mean": array.mean(), "std": array.std(), "min": array.min(), "max": array.max(), "norm": norm(array)}
        metrics |= {f"weights/{path}/{name}": value for name, value in own.items()}
        if path in gradient_sums:
            metrics[f"grad_norm/{path}"] = norm(gradient_sums[path]) / len(gradient_sums[path]) ** 0.5 / divisor
    return metrics


@contextlib.contextmanager
def traced(folder: Location) -> Iterator[None]:
    """Write an XProf and a Perfetto trace of what runs inside to `folder`."""
    with tempfile.TemporaryDirectory(prefix="horizonlm-") as scratch:
        with jax.profiler.trace(scratch, create_perfetto_trace=True):
            yield
        for name in locate(scratch).files():
            (folder / name).upload(Path(scratch, name))
    log.info(f"Wrote a trace to {folder}.")
