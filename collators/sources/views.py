"""Sources made of another's rows."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from collators.sources.base import Cursor, IndexedSource, Record, Row, Source, Window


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
class RestOfStream(Source):
    stream: Source
    start: Cursor
    fingerprint: str

    def window(self, cursor: Cursor, size: int) -> Window:
        return self.stream.window(self.start if cursor is None else cursor, size)


def source_of(records: Sequence[Record], fingerprint: str) -> Source:
    return IndexedSource(range(len(records)), records.__getitem__, fingerprint)


def without_rows(whole: Window, numbers: Sequence[int], fingerprint: str) -> Source:
    """`numbers` are in order."""
    kept_before = np.array(numbers) - np.arange(len(numbers))

    def record(index: int) -> Record:
        return whole.record(index + int(np.searchsorted(kept_before, index, side="right")))

    return IndexedSource(range(whole.length - len(numbers)), record, fingerprint)
