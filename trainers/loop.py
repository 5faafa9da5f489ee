"""The training loop."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from collators.pipeline import UpdateBatch
from configs.errors import UserError, log
from configs.schema import RunConfig
from trainers.checkpoints.checkpoint import step_name
from trainers.checkpoints.saver import Saver
from trainers.evaluation import Evaluator
from trainers.guards import StopRequest, Watchdog
from trainers.outputs import Outputs
from trainers.progress import Progress
from trainers.step.learner import Learner
from trainers.step.schedule import Schedule
from trainers.tracking.console import ConsoleProgress
from trainers.tracking.metrics import Meter
from trainers.tracking.profiler import traced

_ROWS_NAMED = 8


@dataclass
class Loop:
    config: RunConfig
    progress: Progress
    learner: Learner
    schedules: dict[str, Schedule]
    evaluator: Evaluator
    meter: Meter
    console: ConsoleProgress
    outputs: Outputs
    saver: Saver
    watchdog: Watchdog
    stop: StopRequest

    def run(self, batches: Iterator[UpdateBatch], before: dict[str, float]) -> bool:
        """Train, and save the last step. False if it stopped early. `before` goes into the first line of metrics."""
        finished = self._has_reached_max_steps()
        while not finished and not self.stop.reason:
            self.meter.start_update()
            if (batch := self._next(batches)) is None:
                finished = True
                break
            metrics = self._update(batch) | before
            finished, before = batch.is_last or self._has_reached_max_steps(), {}
            self.console.log(metrics, finished)
            is_evaluated = finished or (self.evaluator.is_due(self.progress.step) and not self.stop.reason)
            with self._saving_on_failure():
                self._record(metrics, is_evaluated)
                self._stop_if_diverged()
            if not finished and not self.stop.reason:
                self._save(is_last=False)
        self._save(is_last=True)
        return finished

    def _next(self, batches: Iterator[UpdateBatch]) -> UpdateBatch | None:
        with self._saving_on_failure(), self.watchdog.watching("waiting for data"):
            batch = next(batches, None)
        self.meter.note_data_ready()
        return batch

    def _update(self, batch: UpdateBatch) -> dict[str, Any]:
        step, trainer = self.progress.step + 1, self.config.trainer
        for notice in sorted(batch.notices.keys() - self.progress.notices.keys()):
            log.warning(f"In update {step}, {batch.notices[notice]:,} {notice}.")
        rates = {name: schedule(self.progress.step) for name, schedule in self.schedules.items()}
        trace_folder = self.outputs.places.folder / "profile" / step_name(step)
        trace = traced(trace_folder) if step in trainer.profile else nullcontext()
        with self.watchdog.watching("computing an update"), trace:
            result = self.learner.update(batch.micro_batches, rates, trainer.max_grad_norm)
        if not result.applied:
            rows = "; ".join(batch.origins[:_ROWS_NAMED]) + ("; …" if len(batch.origins) > _ROWS_NAMED else "")
            log.warning(f"Update {step} is skipped: its loss or gradient is not finite. Rows: {rows}")
        self.progress.batches_skipped = self.config.data.skip_batches
        return self.meter.finish_update(batch, result, rates)

    def _record(self, metrics: dict[str, Any], is_evaluated: bool) -> None:
        try:
            if is_evaluated:
                with self.watchdog.watching("evaluating"):
                    metrics |= self.evaluator.evaluate(f"after update {self.progress.step}")
        finally:
            headline = (name for name in metrics if "/" not in name and name != "skipped_rows")
            self.progress.metrics = {name: metrics[name] for name in headline}
            self.outputs.log(metrics)

    def _stop_if_diverged(self) -> None:
        if (count := self.progress.non_finite_in_a_row) >= self.config.trainer.max_skipped_updates:
            cause = f"{count} updates in a row were not finite (trainer.max_skipped_updates), and none was applied."
            advice = "Look at their rows, or start from an earlier checkpoint with a lower learning rate."
            raise UserError(f"{cause} {advice}")

    def _save(self, is_last: bool) -> None:
        if self.progress.metrics:  # else no update has been done
            with self.watchdog.watching("saving"):
                self.saver.save_if_due(self.learner.state, self.progress, is_last)
                if is_last:
                    self.saver.wait()

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """Around what may fail while the training state is sound."""
        try:
            yield
        except Exception as error:
            if self.outputs.metrics.last_step != self.progress.step or not self.progress.metrics:
                raise  # no update is done, or a state saved now would lack its line of metrics
            self._save(is_last=True)
            if isinstance(error, UserError):
                raise UserError(f"{error} The run is saved at step {self.progress.step}.") from error
            raise

    def _has_reached_max_steps(self) -> bool:
        return self.config.trainer.max_steps is not None and self.progress.step >= self.config.trainer.max_steps
