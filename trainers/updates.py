"""Where updates come from. Each host prepares its share of one, and all take as many micro-batches."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import jax

from horizonlm_base.errors import UserError, first_few
from collators.examples import Example, MicroBatch
from collators.order import START, Position
from collators.packing import pack
from collators.sizing import LargerRow, largest
from collators.update_batch import UpdateBatch
from configs.schema.data import Sizes
from sharding import hosts
from sharding.mesh import count_rows
from trainers.step.forward import ForwardPrograms
from trainers.step.learner import Learner
from trainers.step.policy import Policy
from trainers.step.work import Work

if TYPE_CHECKING:  # an objective imports without Grain
    from collators.pipeline import Pipeline


class Update(NamedTuple):
    batch: UpdateBatch
    """With the notices of all hosts, and as many micro-batches on each."""
    work: Work
    """Of all hosts."""
    source_state: Any = None
    """What its source needs, beside the batch's position, to go on after it. It is saved as JSON."""
    sums: Mapping[str, Any] = {}
    """Added to the rows' sums. With no micro-batch, they must hold the `loss` and the `divisor`."""
    seconds: Mapping[str, float] = {}
    """What its source spent on making it, by activity."""
    records: Mapping[str, Sequence[dict[str, Any]]] = {}
    """Lines for the objective's `record_files`, by file."""
    has_signal: bool = True
    """False if any gradient that it gives is only that of a regulariser, such as a KL term."""


class Bookmark(NamedTuple):
    """Where a source goes on: `skip` batches after `position`, with the state that it gave for the last update done."""

    position: Position
    skip: int
    source_state: Any
    step: int = 0
    """The updates done."""


class UpdateSource(Protocol):
    def open(self, start: Bookmark) -> contextlib.AbstractContextManager[Iterator[Update]]:
        """The loop asks for an update only once the one before is applied, so it may depend on the weights."""


class OfflineUpdates(NamedTuple):
    """The data's own rows, prepared ahead. `learner` holds the current weights, for a source that builds on this."""

    pipeline: "Pipeline"
    learner: Learner
    policy: Policy | None = None
    """It samples from those weights, if the objective asks for that with `answering`."""
    total_steps: int | None = None
    """The updates of the whole run, if that is known."""

    def open(self, start: Bookmark) -> contextlib.AbstractContextManager[Iterator[Update]]:
        return feed(self.pipeline, self.learner.programs, start.position, start.skip)


@contextlib.contextmanager
def feed(
    pipeline: "Pipeline", programs: ForwardPrograms, start: Position = START, skip: int = 0
) -> Iterator[Iterator[Update]]:
    share, plan = hosts.RowShare.of(programs.rows, count_rows(programs.layout.mesh)), programs.plan
    own = slice(share.number, None, share.shares)
    with pipeline.updates(share.rows, plan.row_tokens, start, skip, own, plan.lanes) as batches:
        yield _agreed(batches, share, MicroBatch.empty(share.rows, plan.row_tokens, programs.target_extras), programs)


def update_of(examples: Sequence[Example], batch: UpdateBatch, programs: ForwardPrograms) -> Update:
    """From examples that every host has."""
    rows, plan = count_rows(programs.layout.mesh), programs.plan
    whole = pack(examples, rows, plan.row_tokens, plan.lanes)
    own = dataclasses.replace(batch, micro_batches=own_rows(whole, programs))
    return Update(own, Work.of(whole, programs.layout.architecture.windows))


def own_rows(whole: list[MicroBatch], programs: ForwardPrograms) -> list[MicroBatch]:
    """This host's share of micro-batches that every host has."""
    share = hosts.RowShare.of(programs.rows, count_rows(programs.layout.mesh))
    return jax.tree.map(lambda field: field[share.number :: share.shares], whole)


def _check_tokens(batch: UpdateBatch, vocab_size: int) -> None:
    if (highest := max((each.tokens.max() for each in batch.micro_batches), default=0)) >= vocab_size:
        raise UserError(
            f"The model has no embedding for token {highest}, which is in one of these rows: "
            f"{first_few(batch.origins)}. Take it out, or set model.extend_vocabulary=true."
        )


def _agreed(
    batches: Iterator[UpdateBatch], share: hosts.RowShare, empty: MicroBatch, programs: ForwardPrograms
) -> Iterator[Update]:
    while True:
        batch, larger = None, Sizes()
        with hosts.together("reading data"):
            try:
                batch = next(batches, None)
            except LargerRow as row:
                larger = row.sizes
            if batch:
                _check_tokens(batch, programs.layout.architecture.vocab_size)
        if larger := largest(hosts.exchange("the rows' sizes", larger)):
            raise LargerRow(larger)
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
