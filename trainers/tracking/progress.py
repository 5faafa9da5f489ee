"""How far a run has come: the part of its state that is not an array, and the progress bar that shows it."""

import contextlib
import dataclasses
import sys
import time
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple

import rich.progress

from horizonlm_base.activity import ActivityBar
from horizonlm_base.errors import log
from collators.order import Position
from configs.schema import Interval
from sharding import hosts
from trainers.objective import Objective
from trainers.updates import Update

SKIPPED_UPDATES = "updates were skipped, since their loss or gradient was not finite"
_SECONDS_BETWEEN_LINES = 1.0


class Milestone(NamedTuple):
    """The end of an update, at which logging, evaluating or saving may be due."""

    step: int
    ends_epoch: bool = False
    is_last: bool = False
    """This process makes no further update, since the run has finished or is stopping."""

    def completes(self, interval: Interval | None) -> bool:
        return self.ends_epoch if interval == "epoch" else interval is not None and self.step % interval == 0


@dataclass
class Progress:
    """A run's progress is saved in each checkpoint's metadata, under the names of its fields."""

    step: int = 0
    """This many updates are done, including skipped ones."""
    position: Position = field(default_factory=Position)
    """This is the data position after the last update that was done, and not the last one that was prefetched."""
    source_state: Any = None
    batches_skipped: int = 0
    """The position already includes this many of `data.skip_batches`."""
    atoms_seen: int = 0
    """This counts the tokens that were trained on."""
    seconds: float = 0.0
    non_finite_in_a_row: int = 0
    notices: Counter[str] = field(default_factory=Counter)
    metrics: dict[str, Any] = field(default_factory=dict)
    """These are the main metrics of the last update, and are empty before the first."""
    owes_samples: bool = False
    """An evaluation was due after the last update, and the run stopped before it had the samples."""
    scores: dict[str, dict[str, float]] = field(default_factory=dict)
    """In a run that ranks its evaluations, this is `{best_metric: {step: value}}`."""
    has_learnt: bool = False
    """Some update has had both a gradient and a learning rate above 0."""

    def advance(self, update: Update, applied: bool, seconds: float) -> None:
        self.step += 1
        self.position, self.source_state, self.seconds = update.batch.position, update.source_state, seconds
        self.atoms_seen += update.work.tokens
        self.non_finite_in_a_row = 0 if applied else self.non_finite_in_a_row + 1
        self.notices += update.batch.notices + Counter({SKIPPED_UPDATES: not applied})

    def ranked_scores(self, metric: str) -> dict[int, float]:
        return {int(step): score for step, score in self.scores.get(metric, {}).items()}

    def note_score(self, metric: str, score: float) -> None:
        self.scores = {metric: self.scores.get(metric, {}) | {str(self.step): score}}

    def to_dict(self) -> dict[str, Any]:
        own = {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}
        return own | {"position": self.position._asdict(), "notices": dict(self.notices)}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Progress":
        typed: dict[str, Any] = {"position": Position(**stored["position"]), "notices": Counter(stored["notices"])}
        return cls(**stored | typed)


class _UpdateBar(rich.progress.Progress):
    def get_renderables(self) -> Iterable[Any]:
        return *super().get_renderables(), ActivityBar()


class ConsoleProgress:
    """Progress is shown as a bar on a terminal, and as plain lines when the output goes elsewhere."""

    def __init__(self, steps_done: int, total_steps: int | None, objective: Objective) -> None:
        config = objective.config.trainer
        self._interval, self._headline = config.log_interval, objective.headline
        self._rates = [f"{name}_lr" for name in config.groups] if len(config.groups) > 1 else ["lr"]
        self._total, self._last_line = total_steps, -_SECONDS_BETWEEN_LINES
        self._step_times: deque[float] = deque(maxlen=50)
        self._bar = _UpdateBar(
            rich.progress.BarColumn(20),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TextColumn("{task.description}"),
        )
        status = "" if steps_done == total_steps else f"computing update {steps_done + 1:,}"
        self._task = self._bar.add_task(status, total=total_steps, completed=steps_done)
        self._is_terminal = sys.stdout.isatty() and config.progress == "auto" and hosts.is_leader()

    def __enter__(self) -> "ConsoleProgress":
        ActivityBar.is_taken_over = True
        if self._is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        ActivityBar.is_taken_over = False
        if self._is_terminal:
            with contextlib.suppress(OSError):  # The terminal may have hung up.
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
