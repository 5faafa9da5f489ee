"""Where updates come from. Each host prepares its share of one, and all take as many micro-batches."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from collators.examples import MicroBatch
from collators.order import START, Position
from collators.pipeline import Pipeline, UpdateBatch
from sharding import hosts
from sharding.mesh import count_rows
from trainers.step.forward import ForwardPrograms
from trainers.step.learner import Learner
from trainers.step.work import Work


class Update(NamedTuple):
    batch: UpdateBatch
    """With the notices of all hosts, and at least one micro-batch."""
    work: Work
    """Of all hosts."""
    source_state: Any = None
    """What its source needs, beside the batch's position, to go on after it. It is saved as JSON."""


class Bookmark(NamedTuple):
    """Where a source goes on: `skip` batches after `position`, with the state that it gave for the last update done."""

    position: Position
    skip: int
    source_state: Any


class UpdateSource(Protocol):
    def open(self, start: Bookmark) -> contextlib.AbstractContextManager[Iterator[Update]]:
        """The loop asks for an update only once the one before is applied, so it may depend on the weights."""


class OfflineUpdates(NamedTuple):
    """The data's own rows, prepared ahead. `learner` holds the current weights, for a source that builds on this."""

    pipeline: Pipeline
    learner: Learner

    def open(self, start: Bookmark) -> contextlib.AbstractContextManager[Iterator[Update]]:
        return feed(self.pipeline, self.learner.programs, start.position, start.skip)


@contextlib.contextmanager
def feed(
    pipeline: Pipeline, programs: ForwardPrograms, start: Position = START, skip: int = 0
) -> Iterator[Iterator[Update]]:
    share, plan = hosts.RowShare.of(programs.rows, count_rows(programs.layout.mesh)), programs.plan
    own = slice(share.number, None, share.shares)
    with pipeline.updates(share.rows, plan.row_tokens, start, skip, own, plan.lanes) as batches:
        yield _agreed(batches, share, MicroBatch.empty(share.rows, plan.row_tokens, programs.target_extras), programs)


def _agreed(
    batches: Iterator[UpdateBatch], share: hosts.RowShare, empty: MicroBatch, programs: ForwardPrograms
) -> Iterator[Update]:
    while True:
        with hosts.together("reading data"):
            batch = next(batches, None)
        if batch is None:
            hosts.exchange("the end of the data", None)
            return
        work = Work.of(batch.micro_batches, programs.layout.architecture.windows)
        own = share.number, (len(batch.micro_batches), work, batch.notices)
        reports = dict(hosts.exchange(f"the rows up to {batch.position.row} of epoch {batch.position.epoch}", own))
        lengths, works, notices = zip(*reports.values(), strict=True)
        padded = batch.micro_batches + [empty] * (max(1, *lengths) - len(batch.micro_batches))
        work = Work(*map(sum, zip(*works, strict=True)))._replace(slots=len(padded) * empty.tokens.size * share.shares)
        yield Update(
            dataclasses.replace(batch, micro_batches=padded, notices=sum(map(Counter, notices), Counter())), work
        )
