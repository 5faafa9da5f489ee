"""A pipeline's updates as the devices need them: each host prepares its share, and all take as many micro-batches."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from collators.examples import MicroBatch
from collators.order import START, Position
from collators.pipeline import Pipeline, UpdateBatch
from sharding import hosts
from sharding.mesh import count_rows
from trainers.step.programs import Programs
from trainers.tracking.speed import Work


class Update(NamedTuple):
    batch: UpdateBatch
    """With the notices of all hosts, and at least one micro-batch."""
    work: Work
    """Of all hosts."""


@contextlib.contextmanager
def feed(pipeline: Pipeline, programs: Programs, start: Position = START, skip: int = 0) -> Iterator[Iterator[Update]]:
    share, plan = hosts.RowShare.of(programs.rows, count_rows(programs.layout.mesh)), programs.plan
    own = slice(share.number, None, share.shares)
    with pipeline.updates(share.rows, plan.row_tokens, start, skip, own, plan.lanes) as batches:
        yield _agreed(batches, share, MicroBatch.empty(share.rows, plan.row_tokens), programs)


def _agreed(
    batches: Iterator[UpdateBatch], share: hosts.RowShare, empty: MicroBatch, programs: Programs
) -> Iterator[Update]:
    while True:
        with hosts.together("reading data"):
            batch = next(batches, None)
        if batch is None:
            hosts.exchange("the end of the data", None)
            return
        work = Work.of(batch.micro_batches, programs.layout.architecture.sliding_window)
        own = share.number, (len(batch.micro_batches), work, batch.notices)
        reports = dict(hosts.exchange(f"the rows up to {batch.position.row} of epoch {batch.position.epoch}", own))
        lengths, works, notices = zip(*reports.values(), strict=True)
        padded = batch.micro_batches + [empty] * (max(1, *lengths) - len(batch.micro_batches))
        work = Work(*map(sum, zip(*works, strict=True)))._replace(slots=len(padded) * empty.tokens.size * share.shares)
        yield Update(
            dataclasses.replace(batch, micro_batches=padded, notices=sum(map(Counter, notices), Counter())), work
        )
