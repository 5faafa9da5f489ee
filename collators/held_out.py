"""Which rows of a source are held out. Once they are, they stay so, also where the source changes around them."""

import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from horizonlm_base.errors import UserError, log
from collators.sources.base import BadRow, Record, Source, Window, blamed
from collators.sources.views import RestOfStream, without_rows


class Choice(NamedTuple):
    """As a checkpoint stores it."""

    source_rows: int | None
    asked: Any
    """The keys that gave the number of rows."""
    rows: str
    """`number:digest` of each, with spaces between."""


def hold_out(
    source: Source, count: int, asked: Any, earlier: Choice | None, label: str
) -> tuple[Source, list[Record], Choice]:
    """The source less `count` rows, and those: a stream's first, or else one from each of `count` equal stretches."""
    total = source.num_rows
    window = source.window(None, count if total is None else total)
    numbers = list(range(count))
    if total is not None and count < total:
        numbers = _again(window, count, asked, earlier, label) if earlier else _spread(total, count)
    if window.next_cursor is None and window.length <= len(numbers):
        raise UserError(
            f"{label} has {window.length:,} rows, so holding out {len(numbers):,} leaves none. Lower data.held_out."
        )
    records, fingerprint = list(map(window.record, numbers)), f"{source.fingerprint} less {len(numbers)} rows"
    rows = " ".join(f"{number}:{_digest(record)}" for number, record in zip(numbers, records, strict=True))
    choice = Choice(total, asked, rows)
    if total is not None:
        return without_rows(window, numbers, fingerprint), records, choice
    if earlier and not set(_digests(earlier).values()) <= set(_digests(choice).values()):
        log.warning(
            f"A stream holds out its first rows, and those of {label} have changed. Others were held out before."
        )
    return RestOfStream(source, window.next_cursor, fingerprint), records, choice


def _spread(total: int, count: int) -> list[int]:
    edges = np.arange(count + 1) * total // count
    return np.random.RandomState(0).randint(edges[:-1], edges[1:]).tolist()  # not by `seed`, so that runs compare


def _again(window: Window, count: int, asked: Any, earlier: Choice, label: str) -> list[int]:
    """The earlier rows wherever they now are. A row that was edited in its place counts as the same."""
    before, total = _digests(earlier), window.length
    kept = [number for number, digest in before.items() if number < total and _digest(window.record(number)) == digest]
    if lost := {number: before[number] for number in before.keys() - set(kept)}:
        moved = _search(window, lost.values(), set(kept))
        edited = [n for n, digest in lost.items() if digest not in moved.values() and total == earlier.source_rows]
        kept = list(dict.fromkeys([*kept, *moved, *edited]))
    if asked != earlier.asked:
        kept = kept[:count]
    elif len(kept) == len(before):
        return sorted(kept)
    if not kept:
        return _spread(total, count)
    others = dict.fromkeys(itertools.chain(kept, _spread(total, count)))
    if len(kept) < count:
        log.warning(f"{count - len(kept):,} more rows of {label} are held out, and may have been trained on so far.")
    return sorted(itertools.islice(others, max(count, len(kept))))


def _search(window: Window, digests: Iterable[str], taken: set[int]) -> dict[int, str]:
    wanted, found = Counter(digests), {}
    for number in range(window.length):
        if number not in taken and wanted[digest := _digest(window.record(number))] > 0:
            wanted[digest] -= 1
            found[number] = digest
    return found


def _digests(choice: Choice) -> dict[int, str]:
    return {int(number): digest for number, digest in (entry.split(":") for entry in choice.rows.split())}


def _digest(record: Record) -> str:
    with blamed(record.origin):
        try:
            text = json.dumps(record.load(), sort_keys=True, default=str)
        except (BadRow, RecursionError):  # the collator reports or counts it
            text = ""
    return hashlib.blake2b(text.encode(), digest_size=6).hexdigest()
