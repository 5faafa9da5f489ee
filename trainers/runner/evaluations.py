"""The evaluations of a run: when they are due, and how they rank its steps for `keep_best` and early stopping."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from horizonlm_base.errors import first_few, log, suggest
from horizonlm_base.watchdog import Watchdog
from horizonlm_store.checkpoints.checkpoint import NUMBERED
from horizonlm_store.checkpoints.retention import best_first, scores_of
from sharding import hosts
from trainers.evaluation.held_out import Evaluator
from trainers.runner.callbacks import Callbacks
from trainers.runner.outputs import Outputs
from trainers.runner.starting_point import StartingPoint
from trainers.tracking.progress import Milestone

if TYPE_CHECKING:
    from trainers.evaluation.tasks_and_samples import TaskAndSampleEvaluator


@dataclass
class Evaluations:
    start: StartingPoint
    held_out: Evaluator
    extra: "TaskAndSampleEvaluator | None"
    outputs: Outputs
    watchdog: Watchdog
    callbacks: Callbacks

    def __post_init__(self) -> None:
        self._keys, self._progress = self.outputs.config.trainer, self.start.progress

    def before_first_update(self, on_progress: Callable[[], None]) -> dict[str, float]:
        """Return a new run's `initial_` metrics. A resumed run makes up for an evaluation that its stop put off."""
        progress = self._progress
        if not progress.metrics:
            metrics = self.evaluate("before training", on_progress)
            if self.extra:
                self.extra.show_samples("before training", progress.step)
            return {f"initial_{name}": value for name, value in metrics.items()}
        if progress.owes_samples and self._keys.ranks_evaluations:
            self.evaluate(f"after update {progress.step}", on_progress)
        elif progress.owes_samples:
            self._take_samples(on_progress)
        return {}

    def schedule(self, milestone: Milestone, finished: bool, is_stopping: bool) -> bool:
        """Return whether to evaluate after this update. A run that is stopping leaves that to its resume."""
        is_ranked_checkpoint = self._keys.ranks_evaluations and milestone.completes(self._keys.checkpoint.interval)
        is_due = finished or is_ranked_checkpoint or milestone.completes(self._keys.eval_interval)
        self._progress.owes_samples = is_due
        return finished or (is_due and not is_stopping)

    def evaluate(self, when: str, on_progress: Callable[[], None]) -> dict[str, Any]:
        """`when` names the moment in the log. `on_progress` feeds the watchdog, and may raise to stop the run."""
        with self.watchdog.watching("evaluating"):
            metrics = self.held_out.evaluate(when, on_progress, self._progress.step)
            if self.extra:
                metrics |= self.extra.score_tasks(when, on_progress)
        self._take_samples(on_progress)
        metrics |= self.callbacks.added_metrics("after_evaluation", metrics) if metrics else {}
        if self._keys.ranks_evaluations:
            self._rank(metrics)
        return metrics

    @property
    def is_out_of_patience(self) -> bool:
        steps, patience = self._best_first(), self._keys.early_stopping_patience
        return patience is not None and sum(step > steps[0] for step in steps) >= patience

    @property
    def is_among_best(self) -> bool:
        """Whether `keep_best` wants a checkpoint of the current step."""
        return self._progress.step in self._best_first()[: self._keys.checkpoint.keep_best or 0]

    def conclude(self, finished: bool) -> int | None:
        """Tell the user what the evaluations came to. Return the best step, if the run keeps it."""
        if finished and self.extra:
            self.extra.show_samples("after training", self._progress.step)
        if self.is_out_of_patience:
            log.info(f"Ended early: {self._keys.early_stopping_patience} evaluation(s) in a row were no better.")
        return hosts.from_leader("the best step", self._announce_best)

    def _take_samples(self, on_progress: Callable[[], None]) -> None:
        if self.extra and self.extra.prompts:
            with self.watchdog.watching("answering the sample prompts"):
                samples = self.extra.answer_prompts(self._progress.step, on_progress)
                self.outputs.log_samples(self._progress.step, samples)
        self._progress.owes_samples = False

    def _rank(self, metrics: dict[str, Any]) -> None:
        keys = self._keys.checkpoint
        score = hosts.from_leader("the score", lambda: metrics.get(keys.ranked_metric, metrics.get(keys.best_metric)))
        if score is None and not self._best_first():
            names = [name for name, value in metrics.items() if isinstance(value, int | float)]
            raise hosts.SharedError(
                f"trainer.checkpoint.best_metric is {keys.best_metric}, and an evaluation gives "
                f"{first_few(names, 20, ', ') or 'no metric'}.{suggest(keys.ranked_metric, names)}"
            )
        # The weights that the run started from are not one of its checkpoints, so they are not ranked.
        if score is not None and self._progress.step != self.start.first_step:
            self._progress.note_score(keys.ranked_metric, score)

    def _best_first(self) -> list[int]:
        keys = self._keys.checkpoint
        return best_first(self._progress.ranked_scores(keys.ranked_metric), keys)

    def _announce_best(self) -> int | None:
        if not (keys := self._keys.checkpoint).keep_best:
            return None
        saved = self.outputs.owner.own(self.outputs.places.folder / NUMBERED)
        if not (scores := scores_of([each for each in saved if each.step <= self._progress.step], keys)):
            return None
        best = best_first(scores, keys)[0]
        log.info(f"The best step is {best}, with {keys.ranked_metric} {scores[best]:.4f}. The run stands for that one.")
        return best
