"""Which rows are held out. Once they are, they stay so: where the source changes around them, and in later stages."""

import hashlib
import itertools
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from horizonlm_base.errors import UserError
from collators.dialects import in_common_form
from collators.rows import READ_COLUMNS, lower_keys
from collators.sources.base import BadRow, Cells, Record, Source, Window, blamed
from collators.sources.views import RestOfStream, without_rows
from collators.unread import BOOKKEEPING

COPIES = "rows were left out of training, since they repeat a held-out row"
_ROWS_SEARCHED, _ROWS_STREAMED = 100_000, 1000
_OF_A_PROMPT = {"prompt", "question", "problem", "instruction", "input", "system"}
_NO_PART_OF_THE_TEXT = {"role", "from", "type", "id", "tool_call_id", "weight"}


class Choice(NamedTuple):
    """As a checkpoint stores it."""

    source_rows: int | None
    asked: Any
    """The keys that gave the number of rows."""
    rows: str
    """`number:digest` of each, with spaces between."""

    @property
    def digests(self) -> dict[int, str]:
        return {int(number): digest for number, digest in (entry.split(":") for entry in self.rows.split())}


def fresh_rows(source: Source, count: int) -> list[int]:
    """A stream's first, or else one from each of `count` equal stretches."""
    if source.num_rows is None or count >= source.num_rows:
        return list(range(count))
    edges = np.arange(count + 1) * source.num_rows // count
    return np.random.RandomState(0).randint(edges[:-1], edges[1:]).tolist()  # not by `seed`, so that runs compare


def rows_again(source: Source, earlier: Choice, label: str) -> list[int]:
    """The earlier rows wherever they now are. A row that was edited in its place counts as the same."""
    before = earlier.digests
    if source.num_rows is None:
        if Counter(map(_digest, itertools.islice(source, len(before)))) != Counter(before.values()):
            raise UserError(
                f"A stream holds out its first rows, and those of {label} are not the ones that were held out so "
                "far, so they may have been trained on. With streaming=false the same rows are found again."
            )
        return list(range(len(before)))
    window = source.window(None, source.num_rows)
    kept = [n for n, digest in before.items() if n < window.length and _digest(window.record(n)) == digest]
    lost = {number: before[number] for number in before.keys() - set(kept)}
    moved = _search(window, lost.values(), set(kept)) if lost else {}
    is_as_long = window.length == earlier.source_rows
    return sorted({*kept, *moved, *(n for n, digest in lost.items() if digest not in moved.values() and is_as_long)})


def rows_among(source: Source, keys: Collection[str]) -> dict[str, int]:
    """For each of these `example_key`s that the source's first rows have, the number of the first."""
    found: dict[str, int] = {}
    searched = itertools.islice(source, _ROWS_SEARCHED if source.num_rows else max(len(keys), _ROWS_STREAMED))
    for number, record in enumerate(searched if keys else ()):
        if (key := example_key(record)) and key in keys:
            found.setdefault(key, number)
    return found


def hold_out(source: Source, numbers: list[int], asked: Any, label: str) -> tuple[Source, list[Record], Choice]:
    """The source less those rows, and the rows."""
    total = source.num_rows
    window = source.window(None, len(numbers) if total is None else total)
    if window.next_cursor is None and window.length <= len(numbers):
        raise UserError(
            f"{label} has {window.length:,} rows, so holding out {len(numbers):,} leaves none. Lower data.held_out; "
            "0 also trains on those that `initialization` held out."
        )
    records, fingerprint = list(map(window.record, numbers)), f"{source.fingerprint} less {len(numbers)} rows"
    rows = " ".join(f"{number}:{_digest(record)}" for number, record in zip(numbers, records, strict=True))
    rest = (
        without_rows(window, numbers, fingerprint) if total else RestOfStream(source, window.next_cursor, fingerprint)
    )
    return rest, records, Choice(total, asked, rows)


def example_key(record: Record) -> str | None:
    """The same for rows with the same texts, whatever their form, spacing, ids and tags. `None` for a bad row."""
    with blamed(record.origin):
        try:
            row = in_common_form(lower_keys(raw := record.load()), isinstance(raw, Cells))
            names = {name for name in row if name in READ_COLUMNS or re.match(r"episode_\d", name)}
            if names <= _OF_A_PROMPT:  # what sets a bare prompt apart is in the columns for its reward
                names = {name for name in row if not BOOKKEEPING.fullmatch(name)}
            read = [row[name] for name in names - {"text"} or names]  # beside an exchange, `text` only repeats it
            return _hash(json.dumps(sorted(_texts(read))), 8)
        except (BadRow, RecursionError):  # the collator reports or counts it
            return None


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [item for name, item in value.items() if str(name).lower() not in _NO_PART_OF_THE_TEXT]
    if isinstance(value, list) and not (len(value) > 1 and all(isinstance(item, int | float) for item in value)):
        for item in value:
            yield from _texts(item)
    elif value is not None and (text := " ".join(str(value).split())):  # token ids count in their order
        yield text


def _search(window: Window, digests: Iterable[str], taken: set[int]) -> dict[int, str]:
    wanted, found = Counter(digests), {}
    for number in range(window.length):
        if number not in taken and wanted[digest := _digest(window.record(number))] > 0:
            wanted[digest] -= 1
            found[number] = digest
    return found


def _digest(record: Record) -> str:
    with blamed(record.origin):
        try:
            return _hash(json.dumps(record.load(), sort_keys=True, default=str), 6)
        except (BadRow, RecursionError):
            return _hash("", 6)


def _hash(text: str, size: int) -> str:
    return hashlib.blake2b(text.encode(), digest_size=size).hexdigest()
