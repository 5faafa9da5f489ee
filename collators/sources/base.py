"""The interface of a data source, the errors for bad rows, and sources that wrap another."""

import abc
import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from horizonlm_base.errors import UserError

Row = dict[str, Any]
Cursor = Any
"""A position in a source, as JSON data that a checkpoint can store. `None` is the start."""

CONTINUES = "text_continues"
"""The column that marks a passage whose document goes on in the next row."""
MAX_ROW_BYTES = 16 * 2**20
MAX_DEPTH = 64
TOO_LARGE = f"the row is larger than the limit of {MAX_ROW_BYTES // 2**20} MiB. Split it into several."
TOO_DEEP = f"the JSON is nested too deeply; the limit is {MAX_DEPTH} levels. Flatten it."


class TableRow(Row):
    """A row of a CSV file or a workbook. Every cell is text, even one that spells out a list."""


class SemicolonRow(TableRow):
    """A row between semicolons, which a spreadsheet writes where the comma is the decimal mark."""


class VerbatimFloat(float):
    """A JSON number that remembers its spelling where Python's would differ, such as `3.10`."""

    text: str


def _number(text: str) -> float:
    if repr(value := float(text)) == text:
        return value
    typed = VerbatimFloat(text)
    typed.text = text
    return typed


load_json = json.JSONDecoder(parse_float=_number, parse_constant=_number).decode


class BadRow(Exception):
    """A row cannot be used. `errors_at` adds the file and line to the message."""


class RowError(UserError):
    """A `BadRow` with its file and line. The rows after it can still be read."""


class Record(NamedTuple):
    """A row that has not been parsed yet, so that skipping it, or leaving it to another worker, costs little."""

    origin: str
    """Where the row is, for messages, such as `chats.jsonl, line 7`."""
    load: Callable[[], Row]
    file: str | None = None
    """The file that the row is from, where that is known. Its images' paths start from there."""


@contextlib.contextmanager
def errors_at(origin: str) -> Iterator[None]:
    """Turn a `BadRow` or a read failure into a `UserError` that names the row's file and line."""
    try:
        yield
    except BadRow as error:
        raise RowError(f"{origin}: {error}") from error
    except OSError as error:
        raise UserError(f"Cannot read {origin}: {error.strerror}. Make the file readable again.") from error


class Window(NamedTuple):
    """A range of consecutive rows, with the cursor after them, which is `None` at the end of the source."""

    length: int
    record: Callable[[int], Record]
    next_cursor: Cursor

    @classmethod
    def of(cls, records: Sequence[Record], next_cursor: Cursor) -> "Window":
        return cls(len(records), records.__getitem__, next_cursor)


class Source(abc.ABC):
    """Rows that are read in windows, from a cursor on."""

    fingerprint: str
    """Identifies the content. It changes with the rows, and not with where they are kept."""
    num_rows: int | None = None
    """The number of rows, or `None` for a stream."""

    @abc.abstractmethod
    def window(self, cursor: Cursor, size: int) -> Window:
        """Return up to `size` rows from `cursor` on."""

    def __iter__(self) -> Iterator[Record]:
        cursor = None
        while True:
            window = self.window(cursor, 100)
            yield from map(window.record, range(window.length))
            if (cursor := window.next_cursor) is None:
                return


@dataclass
class IndexedSource(Source):
    """A source whose rows can be fetched by number. Its cursor is a row number."""

    rows: range
    record: Callable[[int], Record]
    fingerprint: str

    def __post_init__(self) -> None:
        self.num_rows = len(self.rows)

    def window(self, cursor: Cursor, size: int) -> Window:
        start = cursor or 0
        rows = self.rows[start : start + size]
        return Window(
            len(rows), lambda i: self.record(rows[i]), start + size if start + size < len(self.rows) else None
        )


class MappedSource(Source):
    """A source that applies a function to each row of another, when the row is loaded."""

    def __init__(self, source: Source, change: Callable[[Row], Row]) -> None:
        self._source, self._change = source, change
        self.fingerprint, self.num_rows = source.fingerprint, source.num_rows

    def window(self, cursor: Cursor, size: int) -> Window:
        window = self._source.window(cursor, size)

        def record(index: int) -> Record:
            plain = window.record(index)
            return plain._replace(load=lambda: self._change(plain.load()))

        return window._replace(record=record)


@dataclasses.dataclass
class RestOfStream(Source):
    """A stream without the rows before the cursor `start`."""

    stream: Source
    start: Cursor
    fingerprint: str

    def window(self, cursor: Cursor, size: int) -> Window:
        return self.stream.window(self.start if cursor is None else cursor, size)


def source_of(records: Sequence[Record], fingerprint: str) -> Source:
    return IndexedSource(range(len(records)), records.__getitem__, fingerprint)


def without_rows(whole: Window, numbers: Sequence[int], fingerprint: str) -> Source:
    """Make a source of a window's rows, except for those with the given numbers, which must be sorted."""
    kept_before = np.array(numbers) - np.arange(len(numbers))

    def record(index: int) -> Record:
        return whole.record(index + int(np.searchsorted(kept_before, index, side="right")))

    return IndexedSource(range(whole.length - len(numbers)), record, fingerprint)
