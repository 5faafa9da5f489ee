"""Progress on the terminal: a bar, or plain lines when the output goes to a file."""

import contextlib
import sys
import time
from collections import deque
from datetime import timedelta
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from horizonlm_base.errors import log
from configs.schema import TrainerConfig
from sharding import hosts
from trainers.tracking.progress import Milestone

_SECONDS_BETWEEN_LINES = 1.0


class ConsoleProgress:
    def __init__(self, steps_done: int, total_steps: int | None, config: TrainerConfig, headline: str = "loss") -> None:
        self._interval, self._headline = config.log_interval, headline
        self._rates = [f"{name}_lr" for name in config.groups] if len(config.groups) > 1 else ["lr"]
        self._total, self._last_line = total_steps, -_SECONDS_BETWEEN_LINES
        self._step_times: deque[float] = deque(maxlen=50)
        self._bar = Progress(BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}"))
        status = "" if steps_done == total_steps else f"computing update {steps_done + 1:,}"
        self._task = self._bar.add_task(status, total=total_steps, completed=steps_done)
        self._is_terminal = sys.stdout.isatty() and config.progress == "auto" and hosts.is_leader()

    def __enter__(self) -> "ConsoleProgress":
        if self._is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_terminal:
            with contextlib.suppress(OSError):  # the terminal has hung up
                self._bar.stop()

    def log(self, metrics: dict[str, Any], milestone: Milestone) -> None:
        step = metrics["step"]
        self._step_times.append(metrics["step_time_s"])
        value = "not finite" if metrics.get(self._headline) is None else f"{metrics[self._headline]:.4f}"
        value = value if metrics["atom_count"] or metrics.get(self._headline) is not None else "of no example"
        rates = "/".join(f"{metrics[name]:.3g}" for name in self._rates)
        status = f"{self._headline} {value}  lr {rates}  {metrics['tokens_per_second']:,.0f} tokens/s"
        if self._total is not None:
            seconds = max(0, self._total - step) * sum(self._step_times) / len(self._step_times)
            status += f"  {timedelta(seconds=round(seconds))} left"
        if self._is_terminal:
            self._bar.update(self._task, completed=step, description=status)
        elif milestone.is_last or (milestone.completes(self._interval) and not self._has_just_printed()):
            self._last_line = time.monotonic()
            log.info(f"step {step}{f'/{self._total}' if self._total else ''}  {status}")

    def _has_just_printed(self) -> bool:
        return self._interval == 1 and time.monotonic() - self._last_line < _SECONDS_BETWEEN_LINES
