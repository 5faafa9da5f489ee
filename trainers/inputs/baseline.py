"""Updates whose targets carry a baseline: a statistic of the current weights on the update's mismatched answers."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from collators.examples import MicroBatch
from collators.labelled import BASELINE
from collators.mismatching import MismatchingPipeline
from sharding import hosts
from trainers.step.predictions import Sums
from trainers.updates import Bookmark, OfflineUpdates, Update


class UpdatesWithBaseline(NamedTuple):
    """A baseline follows from the weights and the update's rows alone, so there is no state to save."""

    offline: OfflineUpdates
    max_length: int
    statistic: Callable[[Sums], float]
    """From the objective's totals over the mismatched answers of all hosts."""

    @contextlib.contextmanager
    def open(self, start: Bookmark) -> Iterator[Iterator[Update]]:
        pipeline = MismatchingPipeline(**vars(self.offline.pipeline), max_length=self.max_length)
        with self.offline._replace(pipeline=pipeline).open(start) as updates:
            yield map(self._with_baseline, updates)

    def _with_baseline(self, update: Update) -> Update:
        batch = update.batch
        rows, row_tokens = batch.micro_batches[0].tokens.shape
        most = max(hosts.exchange("the mismatched answers", len(batch.beside)))
        if not most:  # every row was skipped
            return update
        empty = MicroBatch.empty(rows, row_tokens, self.offline.learner.programs.target_extras)
        padding = [empty] * (most - len(batch.beside))
        started = time.monotonic()
        baseline = self.statistic(self.offline.learner.evaluate([*batch.beside, *padding]))
        extras = {BASELINE: np.full((rows, row_tokens), baseline, np.float32)}
        carrying = [
            each._replace(targets=each.targets._replace(extras=each.targets.extras | extras))
            for each in batch.micro_batches
        ]
        return update._replace(
            batch=dataclasses.replace(batch, micro_batches=carrying), seconds={"baseline": time.monotonic() - started}
        )
