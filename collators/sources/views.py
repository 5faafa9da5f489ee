"""Sources made of another's rows."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from collators.sources.base import Cursor, IndexedSource, Record, Row, Source, Window
from configs.errors import UserError


class MappedSource(Source):
    def __init__(self, source: Source, change: Callable[[Row], Row]) -> None:
        self._source, self._change = source, change
        self.fingerprint, self.num_rows = source.fingerprint, source.num_rows

    def window(self, cursor: Cursor, size: int) -> Window:
        window = self._source.window(cursor, size)

        def record(index: int) -> Record:
            origin, load = window.record(index)
            return Record(origin, lambda: self._change(load()))

        return window._replace(record=record)


@dataclasses.dataclass
class _RestOfStream(Source):
    stream: Source
    start: Cursor
    fingerprint: str

    def window(self, cursor: Cursor, size: int) -> Window:
        return self.stream.window(self.start if cursor is None else cursor, size)


def source_of(records: Sequence[Record], fingerprint: str) -> Source:
    return IndexedSource(range(len(records)), records.__getitem__, fingerprint)


def hold_out(source: Source, count: int, label: str) -> tuple[Source, list[Record]]:
    """The source less `count` rows, and those: a stream's first, or else one from each of `count` equal stretches."""
    fingerprint, total = f"{source.fingerprint} less {count} rows", source.num_rows
    window = source.window(None, count if total is None else total)
    if window.next_cursor is None and window.length <= count:
        raise UserError(
            f"{label} has {window.length:,} rows, so holding out {count:,} leaves none. Lower data.held_out."
        )
    if total is None:
        return _RestOfStream(source, window.next_cursor, fingerprint), list(map(window.record, range(count)))
    edges = np.arange(count + 1) * total // count
    held = np.random.RandomState(0).randint(edges[:-1], edges[1:])  # not by `seed`, so that runs can be compared
    kept_before = held - np.arange(count)

    def record(index: int) -> Record:
        return window.record(index + int(np.searchsorted(kept_before, index, side="right")))

    return IndexedSource(range(total - count), record, fingerprint), list(map(window.record, held.tolist()))
