"""The Grain pipeline: ordered records -> examples -> packed micro-batches, prepared ahead of the device."""

import contextlib
import dataclasses
import functools
import itertools
import os
import pickle
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import grain
import numpy as np

from horizonlm_base.errors import UserError, first_line, log
from collators.examples import Example, MicroBatch, UpdateBatch
from collators.held_out import HELD_OUT_COPIES, example_key
from collators.images.decoding import PictureDecoder
from collators.lengths import LargerRow, refuse_larger
from collators.order import START, DataOrder, Position, RecordBatch
from collators.packing import pack
from collators.prompts import Prompt
from collators.sources.base import Record
from configs.schema import CollatorConfig

Collate = Callable[[Sequence[Record], Counter[str]], list[Example]]
"""Turns one row's records into examples, and counts what was cut, split or lost in its second argument."""

_Content = Callable[[Sequence[Record], Counter[str]], tuple[list[MicroBatch], Sequence[Any]]]
"""Turns an update's records into its micro-batches and its `UpdateBatch.beside`."""

_Prepared = UpdateBatch | UserError | LargerRow
_UPDATES_AHEAD = 2
_ALL = slice(None)


@dataclass(frozen=True)
class Pipeline:
    """Prepares each update's batch in a background thread, or in `workers` processes."""

    order: DataOrder
    collate: Collate
    records_per_row: int
    """The number of records that make one row. It is 1, except where conversations are grouped into horizons."""
    workers: int = 0
    excluded_keys: frozenset[str] = frozenset()
    """The `example_key`s of held-out rows, whose copies are skipped."""
    sized: CollatorConfig | None = None
    """The collator's config with the sizes that the programs were compiled for, if those follow the data."""
    side_examples: Callable[[Collate, Sequence[Record], slice], list[Example]] | None = None
    """Makes further examples from `examples_of`, an update's records and this host's share. They go into `beside`."""
    keys: CollatorConfig = CollatorConfig()  # noqa: RUF009 (it is frozen)
    """They say what becomes of a row whose image cannot be decoded."""

    def examples_of(self, records: Sequence[Record], notices: Counter[str]) -> list[Example]:
        """Collate the records of one row."""
        return self._read(self.collate, records, notices)

    def rows(self, notices: Counter[str]) -> Iterator[tuple[int, Sequence[Record], list[Example]]]:
        """Yield the batch number, records and examples of each row of the first epoch, in the order of training."""
        order = dataclasses.replace(self.order, epochs=1, last_batch="short")
        for number, batch in enumerate(order.batches()):
            for first in range(0, len(batch.records), self.records_per_row):
                records = batch.records[first : first + self.records_per_row]
                yield number, records, self.examples_of(records, notices)

    def updates(
        self, rows: int, row_tokens: int, start: Position = START, skip: int = 0, share: slice = _ALL, lanes: int = 1
    ) -> contextlib.AbstractContextManager[Iterator[UpdateBatch]]:
        """Iterate over the updates after `start`, less the first `skip`, as micro-batches of `[rows, row_tokens]`.

        Only this host's `share` of each update's rows is parsed and tokenised.
        """
        return self._prepared_ahead(functools.partial(self._packed, share, rows, row_tokens, lanes), start, skip)

    def prompts(
        self, read: Callable[[Sequence[Record], Counter[str]], Sequence[Prompt]], start: Position = START, skip: int = 0
    ) -> contextlib.AbstractContextManager[Iterator[UpdateBatch]]:
        """Iterate over the same updates without micro-batches. `beside` holds what `read` returns for all rows."""

        def content(records: Sequence[Record], notices: Counter[str]) -> tuple[list[MicroBatch], Sequence[Any]]:
            prompts, decode = self._read(read, records, notices), PictureDecoder(self.keys)
            return [], [own for each in prompts for own in decode([each], each.origin, notices)]

        return self._prepared_ahead(content, start, skip)

    def _read(self, read: Callable[..., Any], records: Sequence[Record], notices: Counter[str]) -> Any:
        if self.excluded_keys:
            cached = [record._replace(load=functools.cache(record.load)) for record in records]
            records = [record for record in cached if example_key(record) not in self.excluded_keys]
            notices.update([HELD_OUT_COPIES] * (len(cached) - len(records)))
        examples = read(records, notices)
        if self.sized:
            refuse_larger(self.sized, examples)
        return examples

    def _packed(
        self, share: slice, rows: int, row_tokens: int, lanes: int, records: Sequence[Record], notices: Counter[str]
    ) -> tuple[list[MicroBatch], Sequence[Any]]:
        firsts, decode = range(0, len(records), self.records_per_row)[share], PictureDecoder(self.keys)

        def examples_of(own: Sequence[Record], notices: Counter[str]) -> list[Example]:
            return decode(self.examples_of(own, notices), own[0].origin, notices)

        by_row = (examples_of(records[first : first + self.records_per_row], notices) for first in firsts)
        micro_batches = pack(list(itertools.chain(*by_row)), rows, row_tokens, lanes)
        if self.side_examples is None:
            return micro_batches, ()
        return micro_batches, pack(self.side_examples(examples_of, records, share), rows, row_tokens, lanes)

    @contextlib.contextmanager
    def _prepared_ahead(self, content: _Content, start: Position, skip: int) -> Iterator[Iterator[UpdateBatch]]:
        def prepared(start: Position, skip: int) -> grain.IterDataset:
            return _RecordBatches(self.order, start, skip).map(lambda batch: _prepare(batch, content))

        def in_order(iterator: Iterator[_Prepared]) -> Iterator[UpdateBatch]:
            place = start, skip
            try:
                for batch in map(_raise_if_error, iterator):
                    yield batch
                    place = batch.position, 0
            except (RuntimeError, OSError) as error:  # Grain raises these for a dead worker or lost shared memory
                if not self.workers:
                    raise
                log.warning(f"A data worker has ended, so this process prepares the data: {first_line(error)}")
                stack.close()
                yield from map(_raise_if_error, stack.enter_context(_prefetched(prepared(*place))))

        dataset = prepared(start, skip)
        if self.workers:
            options = grain.MultiprocessingOptions(num_workers=self.workers, per_worker_buffer_size=1)
            # Grain sends arrays through shared memory. In its pipe, a worker that died mid-message would block us.
            dataset = dataset.map(lambda batch: np.frombuffer(pickle.dumps(batch), np.uint8))
            dataset = dataset.mp_prefetch(options, worker_init_fn=_start_worker).map(pickle.loads)
        with contextlib.ExitStack() as stack:
            yield in_order(stack.enter_context(_prefetched(dataset)))


def _prepare(batch: RecordBatch | UserError, content: _Content) -> _Prepared:
    if isinstance(batch, UserError):
        return batch
    notices: Counter[str] = Counter()
    try:
        micro_batches, beside = content(batch.records, notices)
    except (UserError, LargerRow) as error:
        return error
    origins = [record.origin for record in batch.records]
    return UpdateBatch(micro_batches, origins, notices, batch.position, batch.is_last, batch.ends_epoch, beside)


def _prefetched(dataset: grain.IterDataset) -> contextlib.closing[grain.DatasetIterator]:
    iterator = iter(grain.experimental.ThreadPrefetchIterDataset(dataset, prefetch_buffer_size=_UPDATES_AHEAD))
    iterator.start_prefetch()
    return contextlib.closing(iterator)


def _raise_if_error(batch: _Prepared) -> UpdateBatch:
    # A user's error travels as an element, so that it arrives in its turn and with its message unchanged.
    if isinstance(batch, Exception):
        raise batch
    return batch


def _start_worker(*_: int) -> None:
    # Ctrl-C and a shutdown reach every process, and the trainer needs its workers until it has saved.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    parent = os.getppid()

    def exit_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


class _RecordBatches(grain.IterDataset):
    """The data order as a Grain data set."""

    def __init__(self, order: DataOrder, start: Position, skip: int) -> None:
        super().__init__()
        self._order, self._start, self._skip, self._stride = order, start, skip, 1

    def set_slice(self, own: slice, sequential_slice: bool = False) -> None:
        """Take a worker's share, as Grain asks. Each worker walks the whole order, which parses nothing."""
        self._skip, self._stride = self._skip + own.start, own.step

    def __iter__(self) -> grain.DatasetIterator:
        return _RecordBatchIterator(self._order, self._start, self._skip, self._stride)


class _RecordBatchIterator(grain.DatasetIterator):
    _batches: Iterator[RecordBatch]

    def __init__(self, order: DataOrder, start: Position, skip: int, stride: int) -> None:
        super().__init__()
        self._order, self._stride = order, stride
        self.set_state({"position": start, "skip": skip})

    def __next__(self) -> RecordBatch | UserError:
        try:
            batch = next(self._batches)
        except UserError as error:
            return error
        self._state = {"position": batch.position, "skip": self._stride - 1}
        return batch

    def get_state(self) -> dict[str, Any]:
        return self._state

    def set_state(self, state: dict[str, Any]) -> None:
        self._state = state
        self._batches = itertools.islice(self._order.batches(state["position"]), state["skip"], None, self._stride)
