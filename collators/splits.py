"""From the keys under `data` to the rows that are trained on and the rows that are held out."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from horizonlm_base.errors import UserError, log
from collators.account import Account
from collators.chat.messages import ARGUMENTS
from collators.held_out import Choice, hold_out
from collators.rows import with_column_hidden, with_columns, without_columns
from collators.sources.base import FirstReading, Record, Source
from collators.sources.mixture import Mixture
from collators.sources.opening import open_source
from collators.sources.views import MappedSource, source_of
from configs.schema import DataConfig, DatasetConfig

READING = 3
"""Raised whenever the same rows would give other tokens. docs/data.md says what earlier readings took otherwise."""
Inspect = Callable[[Source, str], int]
"""Checks a source, and gives the number of its records that make one row."""


@dataclass(frozen=True)
class Split:
    source: Source | Mixture
    records_per_row: int


@dataclass
class DataRecord:
    """What a run keeps of how it took its data, so that it takes them in the same way whenever it goes on."""

    reading: int = READING
    held_out: dict[str, Any] = field(default_factory=dict)
    """A `Choice` for each source, by its name in the mixture."""

    @classmethod
    def of(cls, metadata: dict[str, Any] | None, takes_mended: bool = False) -> "DataRecord":
        if metadata is None:
            return cls()
        return cls(READING if takes_mended else metadata.get("reading", 1), dict(metadata.get("held_out", {})))


def open_splits(
    data: DataConfig,
    inspect: Inspect,
    account: Account | None = None,
    record: DataRecord | None = None,
    in_memory: Mapping[str, Any] | None = None,
) -> tuple[Split, Split | None]:
    """The training rows, and the held-out ones if there are any. `record` is brought up to date."""
    configs, record = data.sources, record or DataRecord()

    def open_rows(config: DatasetConfig) -> Source:
        source = open_source(config, data.collator.max_length, account, record.reading > 1, in_memory)
        source = without_columns(source, config.ignore_columns) if config.ignore_columns else source
        source = with_columns(source, config.columns, config.path) if config.columns else source
        source = with_column_hidden(source, ARGUMENTS) if record.reading == 2 else source
        return source if record.reading > 1 else MappedSource(source, FirstReading)

    sources = list(map(open_rows, configs))
    per_row, *others = {inspect(source, config.path) for source, config in zip(sources, configs, strict=True)}
    if others:
        raise UserError("data.mixture has rows of several conversations and rows of one. Mix sources of one kind.")
    held_out = None
    if data.eval_dataset:
        source = open_rows(data.eval_dataset)
        held_out = Split(source, inspect(source, data.eval_dataset.path))
        if _identity(data.eval_dataset, source) in map(_identity, configs, sources):
            log.warning(
                "data.eval_dataset is the training data, so its loss is not held out. Set its split, or its path."
            )
    earlier, record.held_out = record.held_out, {}
    if data.held_out:
        records: list[Record] = []
        for number, (name, config) in enumerate(zip(sorted(data.mixture) or ["dataset"], configs, strict=True)):
            share = config.weight / sum(each.weight for each in configs)
            count = _rows_to_hold_out(data, sources[number], share, per_row, config.path)
            asked, before = [data.held_out, data.max_eval_rows], Choice(**earlier[name]) if name in earlier else None
            sources[number], own, choice = hold_out(sources[number], count, asked, before, config.path)
            record.held_out[name] = choice._asdict()
            records += own
        held_out = Split(source_of(records, "held out"), per_row)
    training = Mixture(sources, [config.weight for config in configs]) if len(sources) > 1 else sources[0]
    return Split(training, per_row), held_out


def describe_sources(data: DataConfig, source: Source | Mixture) -> str:
    def size(rows: int | None) -> str:
        return f"{rows:,} rows" if rows else "streamed"

    if not isinstance(source, Mixture):
        return f"{data.sources[0].path} ({size(source.num_rows)})"
    parts = []
    for number, (config, own) in enumerate(zip(data.sources, source.sources, strict=True)):
        passes = source.rows_taken[number] / own.num_rows if source.rows_taken and own.num_rows else 1
        repeats = f", read {passes:,.2f} times an epoch" if passes > 1 else ""
        parts.append(f"{float(source.shares[number]):.1%} {config.path} ({size(own.num_rows)}{repeats})")
    return " + ".join(parts)


def _identity(config: DatasetConfig, source: Source) -> tuple:
    return config.name, config.data_files, config.split, source.fingerprint


def _rows_to_hold_out(data: DataConfig, source: Source, share: float, per_row: int, label: str) -> int:
    """A number of rows, and the cap, are divided among a mixture's sources by their weights."""
    if isinstance(data.held_out, int):
        wanted = data.held_out * share
    elif data.held_out and source.num_rows:
        wanted = data.held_out * source.num_rows
    else:
        raise UserError(f"{label} is streamed, so a share of it is not known. Give data.held_out as a number of rows.")
    cap = data.max_eval_rows * per_row * share if data.max_eval_rows else math.inf
    return max(1, round(min(wanted, cap)))
