"""Opening a run's data, and dividing it into training rows and held-out rows."""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from horizonlm_base.errors import UserError, log
from collators.held_out import (
    DataRecord,
    HeldOutRows,
    choose_rows,
    example_key,
    find_in_stage,
    find_keys,
    hold_out,
    relocate_rows,
)
from collators.images.rows import ImageRows
from collators.order import Mixture
from collators.rows import as_configured
from collators.sources.base import Record, Source, source_of
from collators.sources.files import MissingSplit
from collators.sources.opening import open_source
from collators.unused import UnusedInputs
from configs.schema import DataConfig, DatasetConfig
from configs.schema.data import FALLBACK_LENGTH

_MOST_HELD_OUT, _ROWS_RECORDED = 500_000, 32
_FIRST_READING_WITHOUT_TOTALS = 5

Inspect = Callable[[Source, str], int]
"""Checks a source's first rows, and returns the number of its records that make one row."""


@dataclass(frozen=True)
class Split:
    source: Source | Mixture
    records_per_row: int
    excluded_keys: frozenset[str] = frozenset()
    """The `example_key`s of the rows to skip."""


def open_splits(
    data: DataConfig,
    inspect: Inspect,
    unused_inputs: UnusedInputs | None = None,
    record: DataRecord | None = None,
    in_memory: Mapping[str, Any] | None = None,
    images: ImageRows | None = None,
) -> tuple[Split, Split | None]:
    """Open the training rows, and the held-out ones if there are any. `record` is updated in place."""
    configs, record, keys = data.sources, record or DataRecord(), data.collator
    passage_tokens = min(FALLBACK_LENGTH, keys.length_limit) if keys.is_length_open else keys.length_limit

    def open_rows(config: DatasetConfig, keeps_all_rows: bool = False) -> Source:
        source = as_configured(open_source(config, passage_tokens, unused_inputs, in_memory, keeps_all_rows), config)
        return images.wrap(source, config.path) if images else source

    # One row fewer would shuffle all the others anew, so a run that began with a table's totals keeps them.
    sources = [open_rows(config, record.reading < _FIRST_READING_WITHOUT_TOTALS) for config in configs]
    per_row, *others = {inspect(source, config.path) for source, config in zip(sources, configs, strict=True)}
    if others:
        raise UserError("data.mixture has rows of several conversations and rows of one. Mix sources of one kind.")
    sources, records = _take_held_out_rows(data, sources, per_row, record)
    held_out = Split(source_of(records, "held out"), per_row) if records else None
    keys_before = frozenset(() if data.held_out == 0 else record.held_out_keys.split())
    evaluated = _keys_of(records)
    if data.eval_dataset:
        config, source = _open_eval_split(data.eval_dataset, open_rows)
        if stage := next((each for each in record.earlier_stages if find_in_stage(each, config, source)[0]), None):
            raise UserError(f"The run {stage['name']} has trained on data.eval_dataset. Name rows that it has not.")
        rows = inspect(source, config.path)
        evaluated = _keys_of(itertools.islice(source, data.max_eval_rows and data.max_eval_rows * rows))
        learnt = _keys_among(sources, evaluated - keys_before) if record.current_stage else frozenset()
        if learnt:
            log.warning(f"{len(learnt):,} rows of {config.path} are not evaluated, as the run may have learnt them.")
        evaluated -= learnt
        held_out = Split(source, rows, learnt) if evaluated or not learnt else None
    record.evaluated = hashlib.sha256(" ".join(sorted(evaluated)).encode()).hexdigest()[:16]
    record.held_out_keys = " ".join(sorted(keys_before | evaluated))
    excluded_keys = keys_before | evaluated | (frozenset() if data.held_out == 0 else record.earlier_keys)
    first_rows = (each for source in sources for each in itertools.islice(source, _ROWS_RECORDED))
    record.training_keys = " ".join(sorted(_keys_of(first_rows) - excluded_keys))
    for config, source in zip(configs, sources, strict=True):
        if excluded_keys and all(example_key(each) in excluded_keys for each in source):
            raise UserError(
                f"Every row of {config.path} repeats a held-out one, so none is left to train on. Set "
                "data.eval_dataset to other rows, or use data.held_out; 0 frees those that `initialization` held out."
            )
    training = Mixture(sources, [config.weight for config in configs]) if len(sources) > 1 else sources[0]
    return Split(training, per_row, excluded_keys), held_out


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


def _keys_of(records: Iterable[Record]) -> frozenset[str]:
    if len(keys := list(map(example_key, itertools.islice(records, _MOST_HELD_OUT + 1)))) > _MOST_HELD_OUT:
        raise UserError(f"A checkpoint records up to {_MOST_HELD_OUT:,} held-out rows. Set data.max_eval_rows.")
    return frozenset(filter(None, keys))


def _keys_among(sources: Sequence[Source], keys: frozenset[str]) -> frozenset[str]:
    return frozenset(key for source in sources for key in find_keys(source, keys))


def _open_eval_split(
    config: DatasetConfig, open_rows: Callable[[DatasetConfig], Source]
) -> tuple[DatasetConfig, Source]:
    """Open `data.eval_dataset`. The split `auto` is the first of `test`, `validation` and `train` that exists."""
    *preferred, last = ("test", "validation", "train") if config.split == "auto" else (config.split,)
    for split in preferred:
        try:
            return (own := config.model_copy(update={"split": split})), open_rows(own)
        except MissingSplit:
            continue
    return (own := config.model_copy(update={"split": last})), open_rows(own)


def _take_held_out_rows(
    data: DataConfig, sources: Sequence[Source], per_row: int, record: DataRecord
) -> tuple[list[Source], list[Record]]:
    """Return each source without its held-out rows, and the rows to evaluate on."""
    choices, record.held_out = record.held_out, {}
    rests, records, asked = list(sources), list[Record](), [data.held_out, data.max_eval_rows]
    for number, (name, config) in enumerate(zip(sorted(data.mixture) or ["dataset"], data.sources, strict=True)):
        if data.held_out == 0:
            break
        source, share = sources[number], config.weight / sum(each.weight for each in data.sources)
        count = _rows_to_hold_out(data, source, share, per_row, config.path) if data.held_out else None
        own = HeldOutRows(**choices[name]) if name in choices else None
        numbers = relocate_rows(source, own, config.path) if own else _inherited_rows(source, config, count, record)
        is_as_before = own and own.asked == asked and len(numbers) == len(own.digests)
        if 0 < len(numbers) < (count or 0) and not is_as_before:
            log.warning(
                f"Only {len(numbers):,} rows of {config.path} are held out, as the others may have been trained on."
            )
        if numbers := numbers or (choose_rows(source, count) if count else []):
            rests[number], rows, choice = hold_out(source, numbers, asked, config.path)
            record.held_out[name] = choice._asdict()
            shown = min(count or len(rows), len(rows)) if isinstance(data.held_out, int) else len(rows)
            records += [rows[index] for index in np.arange(shown) * len(rows) // shown]
    return rests, records


def _inherited_rows(source: Source, config: DatasetConfig, count: int | None, record: DataRecord) -> list[int]:
    """Return the rows of a source that earlier stages held out, or an empty list if the source is new to the model."""

    def refuse(stage: Mapping[str, Any]) -> NoReturn:
        raise UserError(
            f"The run {stage['name']} has trained on {config.path} and held none of it out, so data.held_out would "
            "measure rows that the model has learnt. Name new rows in data.eval_dataset in its place."
        )

    # A run of the first release that holds rows out has not recorded them, and chooses the same ones again.
    stages = [record.current_stage] if record.current_stage and not record.current_stage["asked"] else []
    stages += reversed(record.earlier_stages)
    for stage in stages:
        is_trained_on, choice = find_in_stage(stage, config, source)
        if choice and (numbers := relocate_rows(source, choice, config.path)):
            return numbers
        if is_trained_on and (asked := stage["asked"]) and not choice:
            return choose_rows(source, asked if asked >= 1 else max(1, round(asked * (source.num_rows or 0))))
        if is_trained_on:
            return refuse(stage) if count else []
    # The same rows may have been sorted, added to or saved in another form. A few matches may be coincidence.
    for stage in stages:
        held, learnt = (frozenset(stage[kind].split()) for kind in ("held_out_keys", "training_keys"))
        found = find_keys(source, held | learnt if count else held)
        numbers = [number for key, number in found.items() if key in held]
        if numbers and 2 * len(numbers) >= len(held) and (source.num_rows or numbers == list(range(len(numbers)))):
            return numbers
        if count and 2 * len(learnt & found.keys()) > len(learnt):
            refuse(stage)
    return []


def _rows_to_hold_out(data: DataConfig, source: Source, share: float, per_row: int, label: str) -> int:
    """Count the rows to hold out. A mixture's sources divide a number, and the cap, by their weights."""
    if isinstance(data.held_out, int):
        wanted = data.held_out * share
    elif data.held_out and source.num_rows:
        wanted = data.held_out * source.num_rows
    else:
        raise UserError(f"{label} is streamed, so a share of it is not known. Give data.held_out as a number of rows.")
    cap = data.max_eval_rows * per_row * share if data.max_eval_rows else math.inf
    return max(1, round(min(wanted, cap)))
