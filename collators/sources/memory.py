"""Rows that a trainer is given from Python."""

import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from horizonlm_base.errors import UserError
from collators.sources.base import BadRow, IndexedSource, Record, Row, Source
from collators.sources.finding import MissingSplit
from collators.sources.hf_datasets import wrap_dataset
from configs.schema import DatasetConfig

_ONLY_FOR_FILES = ("data_files", "streaming", "text_rows", "quoted")


def open_rows(config: DatasetConfig, rows: Any) -> Source:
    """`rows` is a list of dicts, or a `datasets.Dataset`. The same rows have the same fingerprint in both."""
    if rows is None:
        raise UserError(
            f"{config.path} stands for rows that a trainer is given from Python, and there are none. "
            "Pass them as rows=… or eval_rows=…, or name files in data.dataset.path."
        )
    unused = [key for key in _ONLY_FOR_FILES if getattr(config, key) != DatasetConfig.model_fields[key].default]
    if unused or config.split.partition("[")[0] != "train":
        raise (UserError if unused else MissingSplit)(
            f"`{[*unused, 'split'][0]}` has no effect on rows in memory. Leave it out."
        )
    if isinstance(rows, Sequence) and not isinstance(rows, str):
        records = [Record(f"{config.path}, row {n}", functools.partial(_checked, row)) for n, row in enumerate(rows, 1)]
        source: Source = IndexedSource(range(len(records)), records.__getitem__, "")
    elif type(rows).__name__ == "Dataset" and hasattr(rows, "with_format"):
        source = wrap_dataset(rows := rows.with_format(None), config.path, "")
    else:
        raise UserError(f"Rows in memory must be a list of dicts or one datasets.Dataset, not a {type(rows).__name__}.")
    digest = hashlib.sha256()
    for row in rows:
        digest.update(json.dumps(_in_order(row), default=_plain).encode())
    source.fingerprint = f"sha256:{digest.hexdigest()[:32]}"
    return source


def _checked(row: Any) -> Row:
    if not isinstance(row, Mapping):
        raise BadRow(f'a row must be a dict, such as {{"messages": […]}}, not a {type(row).__name__}.')
    return {str(name): value.tolist() if hasattr(value, "tolist") else value for name, value in row.items()}


def _in_order(row: Any) -> Any:
    """Arrow orders the columns alike in all rows, and fills the missing ones."""
    if not isinstance(row, Mapping):
        return row
    return sorted(((str(name), value) for name, value in row.items() if value is not None), key=lambda item: item[0])


def _plain(value: Any) -> Any:
    """Of another object only its type counts, since its text may hold an address that differs in each process."""
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__
