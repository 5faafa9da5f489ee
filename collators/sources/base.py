"""What a source of rows offers."""

import abc
import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from horizonlm_base.errors import UserError

Row = dict[str, Any]
Cursor = Any
"""A place in a source, as JSON data. `None` is the start."""

MAX_ROW_BYTES = 16 * 2**20
MAX_DEPTH = 64
TOO_LARGE = f"the row is larger than the limit of {MAX_ROW_BYTES // 2**20} MiB. Split it into several."
TOO_DEEP = f"the JSON is nested too deeply; the limit is {MAX_DEPTH} levels. Flatten it."


class Cells(Row):
    """A row of a table, which cannot tell a list from text."""


class TypedNumber(float):
    """A number in JSON that Python would spell otherwise, such as `3.10`."""

    text: str


def _number(text: str) -> float:
    if repr(value := float(text)) == text:
        return value
    typed = TypedNumber(text)
    typed.text = text
    return typed


load_json = json.JSONDecoder(parse_float=_number, parse_constant=_number).decode


class BadRow(Exception):
    """What is wrong with a row. `blamed` adds where the row is."""


class RowError(UserError):
    """A `BadRow` with its place. The rows after it can still be read."""


class Record(NamedTuple):
    """A row that has not been parsed yet, so that skipping it, or leaving it to another worker, costs little."""

    origin: str
    load: Callable[[], Row]


@contextlib.contextmanager
def blamed(origin: str) -> Iterator[None]:
    """Name the place of what goes wrong inside."""
    try:
        yield
    except BadRow as error:
        raise RowError(f"{origin}: {error}") from error
    except OSError as error:
        raise UserError(f"Cannot read {origin}: {error.strerror}. Make the file readable again.") from error


class Window(NamedTuple):
    """Consecutive rows, and the cursor after them, which is `None` at the end of the source."""

    length: int
    record: Callable[[int], Record]
    next_cursor: Cursor

    @classmethod
    def of(cls, records: Sequence[Record], next_cursor: Cursor) -> "Window":
        return cls(len(records), records.__getitem__, next_cursor)


class Source(abc.ABC):
    fingerprint: str
    """Changes with the rows and not with where they are kept."""
    num_rows: int | None = None
    """`None` for a stream."""

    @abc.abstractmethod
    def window(self, cursor: Cursor, size: int) -> Window:
        """Up to `size` rows from `cursor` on."""

    def __iter__(self) -> Iterator[Record]:
        cursor = None
        while True:
            window = self.window(cursor, 100)
            yield from map(window.record, range(window.length))
            if (cursor := window.next_cursor) is None:
                return


@dataclass
class IndexedSource(Source):
    """Rows that can be fetched by number."""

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
