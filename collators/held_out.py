"""Choosing held-out rows, and the record in a checkpoint that keeps them held out after edits and in later stages.

A *stage* is one run in a chain of runs, each of which starts from the one before. A row's *digest* hashes its exact
content, and its *key* only its texts, so that the key also finds a copy in another form.
"""

import hashlib
import itertools
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from horizonlm_base.errors import UserError
from collators.images.files import ImageFile
from collators.parsing import in_common_form
from collators.rows import HIDDEN, IMAGES, MESSAGE_LISTS, QUERIES, READ_COLUMNS, lower_keys
from collators.sources.base import BadRow, Record, RestOfStream, Source, TableRow, Window, errors_at, without_rows
from collators.unused import METADATA_COLUMNS
from configs.schema import DatasetConfig

HELD_OUT_COPIES = "rows were left out of training, since they repeat a held-out row"
_ROWS_SEARCHED, _ROWS_STREAMED = 100_000, 1000
_PROMPT_COLUMNS = {"prompt", "question", "problem", "instruction", "input", "system", *QUERIES}
_NON_TEXT_FIELDS = {"role", "from", "type", "id", "tool_call_id", "weight"}

PARSING_VERSION = 5
"""Raise this whenever the same rows may give other tokens, and say how in CHANGELOG.md."""
_ANY_LENGTH = 10**12
_SOURCE_KEYS = ("name", "data_files", "split")


class HeldOutRows(NamedTuple):
    """The rows that are held out of one source, as a checkpoint stores them."""

    source_rows: int | None
    asked: Any
    """The values of `data.held_out` and `data.max_eval_rows` that gave the number of rows."""
    rows: str
    """Each row as `number:digest`, separated by spaces."""

    @property
    def digests(self) -> dict[int, str]:
        return {int(number): digest for number, digest in (entry.split(":") for entry in self.rows.split())}


def choose_rows(source: Source, count: int) -> list[int]:
    """Choose rows to hold out: a stream's first, or else one from each of `count` equal ranges."""
    if source.num_rows is None or count >= source.num_rows:
        return list(range(count))
    edges = np.arange(count + 1) * source.num_rows // count
    return np.random.RandomState(0).randint(edges[:-1], edges[1:]).tolist()  # fixed, so that runs can be compared


def relocate_rows(source: Source, earlier: HeldOutRows, label: str) -> list[int]:
    """Find the current numbers of the rows that were held out. A row that was edited in place counts as the same."""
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


def find_keys(source: Source, keys: Collection[str]) -> dict[str, int]:
    """Search the source's first rows for these `example_key`s, and return the first row number of each."""
    found: dict[str, int] = {}
    searched = itertools.islice(source, _ROWS_SEARCHED if source.num_rows else max(len(keys), _ROWS_STREAMED))
    for number, record in enumerate(searched if keys else ()):
        if (key := example_key(record)) and key in keys:
            found.setdefault(key, number)
    return found


def hold_out(source: Source, numbers: list[int], asked: Any, label: str) -> tuple[Source, list[Record], HeldOutRows]:
    """Return the source without the numbered rows, those rows, and the record of them for a checkpoint."""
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
    return rest, records, HeldOutRows(total, asked, rows)


def example_key(record: Record) -> str | None:
    """Hash a row's texts, ignoring its form, spacing, ids and tags. Return `None` for a bad row."""
    with errors_at(record.origin):
        try:
            row = in_common_form(lower_keys(raw := record.load()), isinstance(raw, TableRow))
            names = {name for name in row if name in READ_COLUMNS or re.match(r"episode_\d", name)}
            if not names & {"prompt", "question", "problem", "instruction", "text", *MESSAGE_LISTS}:
                names |= row.keys() & set(QUERIES)
            if names <= _PROMPT_COLUMNS:  # bare prompts may differ only in the columns for their reward
                names = {name for name in row if not METADATA_COLUMNS.fullmatch(name)}
            read = [row[name] for name in names - {"text"} or names]  # beside an exchange, `text` only repeats it
            read += row.get(IMAGES, [])  # Many rows may ask the same of different images.
            return _hash(json.dumps(sorted(_texts(read))), 8)
        except (BadRow, RecursionError):  # the collator reports or counts it
            return None


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [item for name, item in value.items() if str(name).lower() not in _NON_TEXT_FIELDS]
    if isinstance(value, list) and not (len(value) > 1 and all(isinstance(item, int | float) for item in value)):
        for item in value:
            yield from _texts(item)
    elif value is not None and (text := " ".join(_as_text(value).split())):  # a list of token ids stays one text
        yield text


def _as_text(value: Any) -> str:
    """A Pillow image's own text is its address in memory, which differs from run to run."""
    return str(ImageFile(value) if isinstance(value, Image.Image) else value)


def _search(window: Window, digests: Iterable[str], taken: set[int]) -> dict[int, str]:
    wanted, found = Counter(digests), {}
    for number in range(window.length):
        if number not in taken and wanted[digest := _digest(window.record(number))] > 0:
            wanted[digest] -= 1
            found[number] = digest
    return found


def _digest(record: Record) -> str:
    with errors_at(record.origin):
        try:
            # Checkpoints store these digests, which have never had the blank columns that a mapping hides.
            row = {name: value for name, value in record.load().items() if value is not None or name[:1] != HIDDEN}
            row.pop(IMAGES, None)
            return _hash(json.dumps(row, sort_keys=True, default=_as_text), 6)
        except (BadRow, RecursionError):
            return _hash("", 6)


def _hash(text: str, size: int) -> str:
    return hashlib.blake2b(text.encode(), digest_size=size).hexdigest()


@dataclass
class DataRecord:
    """What a checkpoint's metadata keeps of its run's data and of earlier stages. The field names are stored."""

    reading: int = PARSING_VERSION
    """The `PARSING_VERSION` that the run began with. Rows are always parsed by the current one."""
    held_out: dict[str, Any] = field(default_factory=dict)
    """The `HeldOutRows` of each source, by its name in the mixture."""
    held_out_keys: str = ""
    """The `example_key` of each held-out row, separated by spaces."""
    evaluated: str | None = None
    """A hash of the keys of the rows that are evaluated."""
    training_keys: str = ""
    """The keys of each source's first rows, by which a later stage recognises the data after an edit."""
    earlier_stages: list[dict[str, Any]] = field(default_factory=list)
    """What the runs that led to `initialization` trained on and held out, the oldest first."""
    sizes: tuple[int, ...] = ()
    """The sizes that the programs are compiled for, if they follow the data."""
    current_stage: dict[str, Any] | None = None
    """The run itself as a stage, if it is being resumed. This field is not stored."""

    @classmethod
    def for_resumed_run(cls, metadata: Mapping[str, Any]) -> "DataRecord":
        own = {key: metadata[key] for key in ("reading", "held_out", "held_out_keys", "earlier_stages")}
        return cls(**own, sizes=tuple(metadata["sizes"]), current_stage=_stage_of(metadata))

    @classmethod
    def for_new_run(cls, metadata: Mapping[str, Any] | None) -> "DataRecord":
        """Begin the record of a new run, which starts from the checkpoint with this `metadata`, if any."""
        return cls(earlier_stages=[*metadata["earlier_stages"], _stage_of(metadata)] if metadata else [])

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "current_stage"}

    @property
    def earlier_keys(self) -> frozenset[str]:
        return frozenset(key for stage in self.earlier_stages for key in stage["held_out_keys"].split())


def _stage_of(metadata: Mapping[str, Any]) -> dict[str, Any]:
    data, choices = metadata["config"].get("data", {}), metadata["held_out"]
    sources = data.get("mixture") or {"dataset": data.get("dataset") or {}}
    return {
        "name": metadata["config"].get("name"),
        "fingerprint": metadata["fingerprints"].get("data", ""),
        "sources": [
            {key: source.get(key) for key in _SOURCE_KEYS} | {"held_out": choices.get(name)}
            for name, source in sources.items()
        ],
        "held_out_keys": metadata["held_out_keys"],
        "training_keys": metadata["training_keys"],
        "asked": data.get("held_out"),
    }


def find_in_stage(stage: Mapping[str, Any], config: DatasetConfig, source: Source) -> tuple[bool, HeldOutRows | None]:
    """Return whether the stage trained on this very source, and which rows it held out of it."""
    for each in stage["sources"] if source.fingerprint in stage["fingerprint"] else ():
        if (each["name"], each["data_files"]) == (config.name, config.data_files) and _overlap(
            each["split"], config.split
        ):
            return True, HeldOutRows(**each["held_out"]) if each["held_out"] else None
    return False, None


def _overlap(first: str, second: str) -> bool:
    """Tell whether two splits, which may be sliced, share rows."""
    from datasets import ReadInstruction

    if first == second or (name := first.partition("[")[0]) != second.partition("[")[0]:
        return first == second
    parts = [ReadInstruction.from_spec(each).to_absolute({name: _ANY_LENGTH})[0] for each in (first, second)]
    return max(part.from_ for part in parts) < min(part.to for part in parts)
