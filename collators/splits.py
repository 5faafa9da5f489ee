"""From the keys under `data` to the rows that are trained on and the rows that are held out."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from collators.rows import with_columns
from collators.sources.base import Record, Source
from collators.sources.mixture import Mixture
from collators.sources.opening import open_source
from collators.sources.views import hold_out, source_of
from configs.errors import UserError, log
from configs.schema import DataConfig, DatasetConfig

Inspect = Callable[[Source, str], int]
"""Checks a source, and gives the number of its records that make one row."""


@dataclass(frozen=True)
class Split:
    source: Source | Mixture
    records_per_row: int


def open_splits(data: DataConfig, inspect: Inspect) -> tuple[Split, Split | None]:
    """The training rows, and the held-out ones if there are any."""
    configs = data.sources
    sources = [_open(config, data) for config in configs]
    per_row, *others = {inspect(source, config.path) for source, config in zip(sources, configs, strict=True)}
    if others:
        raise UserError("data.mixture has both horizons and plain conversations. Mix sources of one kind.")
    held_out = None
    if data.eval_dataset:
        source = _open(data.eval_dataset, data)
        held_out = Split(source, inspect(source, data.eval_dataset.path))
        if _identity(data.eval_dataset, source) in map(_identity, configs, sources):
            log.warning(
                "data.eval_dataset is the training data, so its loss is not held out. Set its split, or its path."
            )
    if data.held_out:
        records: list[Record] = []
        for number, config in enumerate(configs):
            share = config.weight / sum(each.weight for each in configs)
            count = _rows_to_hold_out(data, sources[number], share, per_row, config.path)
            sources[number], own = hold_out(sources[number], count, config.path)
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


def _open(config: DatasetConfig, data: DataConfig) -> Source:
    source = open_source(config, data.collator.max_length)
    return with_columns(source, config.columns, config.path) if config.columns else source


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
