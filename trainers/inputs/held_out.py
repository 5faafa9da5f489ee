"""Held-out loss, before, during and after training."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import cast

from horizonlm_base.errors import log
from collators.examples import MicroBatch
from collators.order import START
from collators.pipeline import Pipeline
from sharding import hosts
from trainers.inputs.opening import Inputs
from trainers.objective import Objective
from trainers.step.learner import Learner, Scorer, added
from trainers.step.policy import Policy
from trainers.step.predictions import Sums
from trainers.updates import Bookmark, OfflineUpdates


@dataclass
class Evaluator:
    objective: Objective
    inputs: Inputs
    scorer: Scorer
    policy: Policy | None = None
    total_steps: int | None = None
    is_training_data: bool = False
    """The model has learnt these rows, so their metrics are not called held-out."""
    _has_reported_notices: bool = False

    def evaluate(self, when: str, before_batch: Callable[[], None] = lambda: None, step: int = 0) -> dict[str, float]:
        if self.inputs.held_out is None:
            return {}
        known: Sums = {}
        sums = added(self.scorer.evaluate(self._micro_batches(self.inputs.held_out, before_batch, step, known)), known)
        if not sums.get("divisor"):
            log.warning(f"There is no held-out loss {when}: the held-out rows have no target.")
            return {}
        metrics = {"loss": float(sums["loss"] / sums["divisor"])} | self.objective.summary_metrics(sums)
        kind, prefix = ("Training", "train") if self.is_training_data else ("Held-out", "eval")
        log.info(f"{kind} {self.objective.headline} {when}: {metrics[self.objective.headline]:.4f}")
        return {f"{prefix}_{name}": value for name, value in metrics.items() if math.isfinite(value)}

    def name_unread(self, notices: Counter[str], place: str) -> None:
        """Takes what the start-up's account lacks out of `notices`."""
        self.inputs.account.take(notices, place)
        if hosts.is_leader() and (quiet := self.inputs.account.report()):
            log.info(f"Not read in {place}: {quiet}.")

    def _micro_batches(
        self, pipeline: Pipeline, before_batch: Callable[[], None], step: int, known: Sums
    ) -> Iterator[MicroBatch]:
        """The sums that the source itself knows are added to `known`."""
        notices, offline = (
            Counter[str](),
            OfflineUpdates(pipeline, cast(Learner, self.scorer), self.policy, self.total_steps),
        )
        with self.objective.held_out_source(offline).open(Bookmark(START, 0, None, step)) as updates:
            for update in updates:
                before_batch()
                notices += update.batch.notices
                known |= added(known, update.sums)
                yield from update.batch.micro_batches
        self.name_unread(notices, "the held-out rows")
        if not self._has_reported_notices:
            for notice, count in notices.items():
                log.warning(f"In the held-out rows, {count:,} {notice}.")
        self._has_reported_notices = True
