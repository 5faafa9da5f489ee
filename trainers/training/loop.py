"""The training loop."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from horizonlm_base.errors import UserError, first_few, log, suggest
from horizonlm_base.watchdog import Watchdog
from collators.sizing import LargerRow
from configs.schema import RunConfig
from sharding import hosts
from trainers.inputs.held_out import Evaluator
from trainers.inspection.querying import QueriedModel
from trainers.step.learner import Learner, divisor_of
from trainers.step.schedule import Schedule, refuse_idle_updates
from trainers.storage.checkpoints.checkpoint import NUMBERED, RESUME, step_name
from trainers.storage.checkpoints.ranking import best_first
from trainers.tracking.console import ConsoleProgress
from trainers.tracking.metrics import Meter
from trainers.tracking.profiler import traced
from trainers.tracking.progress import Milestone, Progress
from trainers.tracking.weight_stats import weight_statistics
from trainers.training.callbacks import Callbacks, Running
from trainers.training.examiner import Examiner
from trainers.training.outputs import Outputs
from trainers.training.saver import Saver
from trainers.training.stopping import StopRequest
from trainers.updates import Update

_ON_DIVERGING = "Look at their rows, or start from an earlier checkpoint with a lower learning rate."


@dataclass
class Loop:
    config: RunConfig
    progress: Progress
    learner: Learner
    schedules: dict[str, Schedule]
    evaluator: Evaluator
    examiner: Examiner
    queried: QueriedModel
    """The learner's current weights."""
    meter: Meter
    console: ConsoleProgress
    outputs: Outputs
    saver: Saver
    watchdog: Watchdog
    stop: StopRequest
    callbacks: Callbacks
    stop_reason: str | None = None
    """The same on all hosts, whichever of them was asked to stop."""

    def run(self, updates: Iterator[Update], before: dict[str, float]) -> bool:
        """Train, and save the last step. False if it stopped early. `before` goes into the first line of metrics."""
        finished = self._has_ended()
        while not finished and not self._agree_on_stopping():  # asked again, as evaluating and saving take long
            self.meter.start_update()
            if (update := self._next(updates)) is None:
                finished = True
                break
            metrics = self._update(update) | before
            finished, before = update.batch.is_last or self._has_ended(), {}
            is_stopping = self._agree_on_stopping()
            milestone = Milestone(self.progress.step, update.batch.ends_epoch, finished or is_stopping)
            self.console.log(metrics, milestone)
            is_due = self.progress.owes_samples = finished or self._is_evaluation_due(milestone)
            is_evaluated = finished or (is_due and not is_stopping)
            with self._saving_on_failure():
                self._record(metrics, milestone, is_evaluated)
                self._stop_if_diverged()
                self._announce_saves()
            finished = finished or self._has_ended()
            if not (milestone.is_last or finished):
                self._save(milestone, [NUMBERED] * self._is_among_best())
        self.outputs.final_step = self.progress.step if finished else None
        self._save(Milestone(self.progress.step, is_last=True))
        self._announce_saves()
        if finished:
            self._check_ending()
        return finished

    def evaluate(self, when: str, before_batch: Callable[[], None] = lambda: None) -> dict[str, Any]:
        with self.watchdog.watching("evaluating"):
            metrics = self.evaluator.evaluate(when, before_batch, self.progress.step)
            metrics |= self.examiner.score_tasks(self._queried(before_batch), when)
        self.take_samples(before_batch)
        metrics |= self.callbacks.after_evaluation(self._running, metrics)
        if self.config.trainer.ranks_evaluations:
            self._rank(metrics)
        return metrics

    @property
    def is_out_of_patience(self) -> bool:
        steps, patience = self._best_first(), self.config.trainer.early_stopping_patience
        return patience is not None and sum(step > steps[0] for step in steps) >= patience

    def _rank(self, metrics: dict[str, Any]) -> None:
        keys, is_first = self.config.trainer.checkpoint, self.progress.step == self.saver.description["first_step"]
        score = hosts.from_leader("the score", lambda: metrics.get(keys.ranked_metric, metrics.get(keys.best_metric)))
        if score is None and not self._best_first():
            names = [name for name, value in metrics.items() if isinstance(value, int | float)]
            raise hosts.SharedError(
                f"trainer.checkpoint.best_metric is {keys.best_metric}, and an evaluation gives "
                f"{first_few(names, 20, ', ') or 'no metric'}.{suggest(keys.ranked_metric, names)}"
            )
        if score is not None and not is_first:  # the first weights are no checkpoint of this run
            self.progress.note_score(keys.ranked_metric, score)

    def _best_first(self) -> list[int]:
        keys = self.config.trainer.checkpoint
        return best_first(self.progress.ranked_scores(keys.ranked_metric), keys)

    def _is_among_best(self) -> bool:
        return self.progress.step in self._best_first()[: self.config.trainer.checkpoint.keep_best or 0]

    def take_samples(self, before_batch: Callable[[], None]) -> None:
        with self.watchdog.watching("answering the sample prompts"):
            if samples := self.examiner.answer_prompts(self._queried(before_batch), self.progress.step):
                self.outputs.log_samples(self.progress.step, samples)
        self.progress.owes_samples = False

    def _queried(self, before_batch: Callable[[], None]) -> QueriedModel:
        def on_progress() -> None:
            self.watchdog.note_progress()
            before_batch()

        return dataclasses.replace(self.queried, on_progress=on_progress)  # the copy shares the compiled programs

    @property
    def _running(self) -> Running:
        return Running(self.config, self.progress.step, functools.partial(self.stop.ask, "a callback"))

    def _is_evaluation_due(self, milestone: Milestone) -> bool:
        trainer = self.config.trainer
        ranks_a_checkpoint = trainer.ranks_evaluations and milestone.completes(trainer.checkpoint.interval)
        return ranks_a_checkpoint or milestone.completes(trainer.eval_interval)

    def _announce_saves(self) -> None:
        while self.saver.committed:
            self.callbacks.after_save(self._running, str(self.saver.committed.popleft().location))

    def _agree_on_stopping(self) -> bool:
        with self.watchdog.watching("waiting for the other hosts"):
            self.stop_reason = next(filter(None, hosts.exchange("stopping", self.stop.reason)), None)
        return self.stop_reason is not None

    def _next(self, updates: Iterator[Update]) -> Update | None:
        with self._saving_on_failure(), self.watchdog.watching("waiting for data"):
            update = next(updates, None)
            if update:  # a stream's length is not known at the start
                refuse_idle_updates(
                    self.config, self.schedules, self.progress.step, self.progress.step + 1, hosts.SharedError
                )
        self.meter.note_data_ready()
        return update

    def _update(self, update: Update) -> dict[str, Any]:
        batch, step, trainer = update.batch, self.progress.step + 1, self.config.trainer
        self.evaluator.name_unread(batch.notices, f"update {step}")
        for notice in sorted(batch.notices.keys() - self.progress.notices.keys()):
            log.warning(f"In update {step}, {batch.notices[notice]:,} {notice}.")
        rates = {name: schedule(self.progress.step) for name, schedule in self.schedules.items()}
        trace_folder = self.outputs.places.folder / "profile" / step_name(step)
        trace = traced(trace_folder) if step in trainer.profile and hosts.is_leader() else nullcontext()
        with self.watchdog.watching("computing an update"), trace:
            result = self.learner.update(
                batch.micro_batches, rates, trainer.max_grad_norm, update.sums, (self.config.seed, step)
            )
        self.learner.let_companions_follow(step)
        if not result.applied:
            rows = first_few(batch.origins)
            log.warning(f"Update {step} is skipped: its loss or gradient is not finite. Rows: {rows}")
        has_gradient = update.has_signal and result.applied and result.grad_norm > 0
        self.progress.has_learnt |= has_gradient and any(rates.values())
        if batch.position != self.progress.position:  # a source may give several updates for one batch
            self.progress.batches_skipped = self.config.data.skip_batches
        metrics = self.meter.finish_update(update, result, rates)
        self.outputs.record(step, update.records)
        if trainer.weight_stats and step % trainer.weight_stats.interval == 0:
            metrics |= weight_statistics(trainer.weight_stats, self.learner, divisor_of(result.sums))
        return metrics

    def _record(self, metrics: dict[str, Any], milestone: Milestone, is_evaluated: bool) -> None:
        try:
            metrics |= self.callbacks.after_update(self._running, metrics)
            if is_evaluated:
                metrics |= self.evaluate(f"after update {self.progress.step}")
        finally:
            headline = (name for name in metrics if "/" not in name and name != "skipped_rows")
            self.progress.metrics = {name: metrics[name] for name in headline}
            self.outputs.log(metrics, milestone)

    def _stop_if_diverged(self) -> None:
        if (count := self.progress.non_finite_in_a_row) >= self.config.trainer.max_skipped_updates:
            cause = f"{count} updates in a row were not finite (trainer.max_skipped_updates), and none was applied."
            raise hosts.SharedError(f"{cause} {_ON_DIVERGING}")

    def _check_ending(self) -> None:
        """One last update may have had a bad row. Two, or the only one, speak of broken weights."""
        updates = self.progress.step - self.saver.description["first_step"]
        if (count := self.progress.non_finite_in_a_row) and count >= min(2, updates):
            which = "All" if count == updates else "The last"
            raise hosts.SharedError(
                f"{which} {count} update(s) of the run were not finite, and none of them was applied. {_ON_DIVERGING} "
                f"The run is saved at step {self.progress.step}."
            )

        if not self.progress.has_learnt and any(group.lr for group in self.config.trainer.groups.values()):
            advice = (
                self.evaluator.objective.no_change_advice
                or "See tools.preview, and `lr` and `grad_norm` in metrics.jsonl."
            )
            raise hosts.SharedError(f"The run has learnt nothing: no update had both a signal and a rate. {advice}")

    def _save(self, milestone: Milestone, also: Collection[str] = ()) -> None:
        if self.progress.metrics:  # else no update has been done
            with self.watchdog.watching("saving"):
                self.saver.save_if_due(self.learner.state, self.progress, milestone, also)
                if milestone.is_last or RESUME in also:
                    self.saver.wait()

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """Around what may fail while the training state is sound."""
        try:
            yield
        except LargerRow:
            self._save(Milestone(self.progress.step), [RESUME])
            self._announce_saves()
            raise
        except Exception as error:
            if self.outputs.last_step != self.progress.step or not self.progress.metrics:
                raise  # no update is done, or a state saved now would lack its line of metrics
            if hosts.count() > 1 and not isinstance(error, hosts.SharedError):
                raise  # the other hosts are not saving
            self._save(Milestone(self.progress.step, is_last=True))
            if isinstance(error, UserError):
                raise hosts.SharedError(f"{error} The run is saved at step {self.progress.step}.") from error
            raise

    def _has_ended(self) -> bool:
        most = self.config.trainer.max_steps
        return (most is not None and self.progress.step >= most) or self.is_out_of_patience
