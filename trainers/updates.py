"""The sources of updates. Each host prepares its own rows, and all hosts run the same number of micro-batches."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import jax

from horizonlm_base.errors import UserError, first_few
from collators.examples import Example, MicroBatch, UpdateBatch
from collators.lengths import LargerRow, largest
from collators.order import START, Position
from collators.packing import pack
from configs.schema.data import Sizes
from sharding import hosts
from sharding.mesh import count_rows
from trainers.step.learner import Learner
from trainers.step.policy import Policy
from trainers.step.programs import ForwardPrograms
from trainers.step.utilization import Work

if TYPE_CHECKING:  # an objective imports without Grain
    from collators.pipeline import Pipeline


class Update(NamedTuple):
    """This is the input of one optimizer step."""

    batch: UpdateBatch
    """It has this host's micro-batches, and the notices of all hosts."""
    work: Work
    """It counts the tokens and targets of all hosts."""
    source_state: Any = None
    """The source needs this, beside the batch's position, to resume after the update. It is saved as JSON."""
    sums: Mapping[str, Any] = {}
    """These are added to the rows' sums. If there is no micro-batch, they must include `loss` and `divisor`."""
    seconds: Mapping[str, float] = {}
    """The source spent this long on each activity, such as sampling."""
    records: Mapping[str, Sequence[dict[str, Any]]] = {}
    """These lines are appended to the objective's `record_files`, by file name."""
    has_signal: bool = True
    """This is false if only a regulariser, such as a KL term, can give a gradient."""


class ResumePoint(NamedTuple):
    """A source starts `skip` batches after `position`, with the `source_state` of the last of `step` updates done."""

    position: Position
    skip: int
    source_state: Any
    step: int = 0


class UpdateSource(Protocol):
    def open(self, start: ResumePoint) -> contextlib.AbstractContextManager[Iterator[Update]]:
        """Yield the updates. The loop asks for each only after applying the last, so it may depend on the weights."""


class OfflineUpdates(NamedTuple):
    """The default source reads the data ahead of the loop. Other sources build on it, and on `learner`'s weights."""

    pipeline: "Pipeline"
    learner: Learner
    policy: Policy | None = None
    """It samples from the current weights. It is set only if the objective's `answering` asks for it."""
    total_steps: int | None = None
    """The whole run has this many updates, if that is known."""

    def open(self, start: ResumePoint) -> contextlib.AbstractContextManager[Iterator[Update]]:
        return read_updates(self.pipeline, self.learner.programs, start.position, start.skip)


@contextlib.contextmanager
def read_updates(
    pipeline: "Pipeline", programs: ForwardPrograms, start: Position = START, skip: int = 0
) -> Iterator[Iterator[Update]]:
    """Yield the pipeline's updates, packed for `programs`. Each host tokenizes only its own rows."""
    share, plan = hosts.RowShare.of(programs.rows, count_rows(programs.layout.mesh)), programs.plan
    own = slice(share.number, None, share.shares)
    with pipeline.updates(share.rows, plan.row_tokens, start, skip, own, plan.lanes) as batches:
        yield _synchronized(batches, share, programs)


def pack_update(examples: Sequence[Example], batch: UpdateBatch, programs: ForwardPrograms) -> Update:
    """Pack examples that every host has into an update, and keep this host's rows."""
    rows, plan = count_rows(programs.layout.mesh), programs.plan
    whole = pack(examples, rows, plan.row_tokens, plan.lanes)
    own = dataclasses.replace(batch, micro_batches=host_rows(whole, programs))
    return Update(own, Work.of(whole, programs.layout.architecture.windows))


def host_rows(whole: list[MicroBatch], programs: ForwardPrograms) -> list[MicroBatch]:
    """Select this host's rows from micro-batches that every host has whole."""
    share = hosts.RowShare.of(programs.rows, count_rows(programs.layout.mesh))
    return jax.tree.map(lambda field: field[share.number :: share.shares], whole)


def _check_tokens(batch: UpdateBatch, vocab_size: int) -> None:
    if (highest := max((each.tokens.max() for each in batch.micro_batches), default=0)) >= vocab_size:
        raise UserError(
            f"The model has no embedding for token {highest}, which is in one of these rows: "
            f"{first_few(batch.origins)}. Take it out, or set model.extend_vocabulary=true."
        )


def _synchronized(batches: Iterator[UpdateBatch], share: hosts.RowShare, programs: ForwardPrograms) -> Iterator[Update]:
    """Pad each update to the most micro-batches that any host has, and raise any host's error on all of them."""
    empty = MicroBatch.empty(share.rows, programs.plan.row_tokens, programs.target_extras)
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
        all_notices = sum(map(Counter, notices), Counter[str]())
        yield Update(dataclasses.replace(batch, micro_batches=padded, notices=all_notices), work)
