"""Where a config's data sets go in the recipe, and how many rows those on this machine have."""

import contextlib
import os
import re
from collections.abc import Collection, Sequence

from pydantic import ValidationError

from horizonlm_base.errors import UserError
from collators.sources.base import BadRow, Row, Source
from collators.sources.opening import open_source
from configs.schema import DatasetConfig
from tools.importing.ledger import SAME, Ledger

RECOGNISED = "a row's form is told by its columns"
_MOST_SOURCES = 256


def check_count(count: int) -> None:
    if count > _MOST_SOURCES:
        raise UserError(
            f"The file lists {count:,} data sets, and the limit is {_MOST_SOURCES}. Give several by one glob."
        )


def sections_for(names: Sequence[str]) -> list[str]:
    check_count(len(names))
    if len(names) == 1:
        return ["data.dataset"]
    plain = [re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_").lower() for name in names]
    is_usable = len(set(plain)) == len(plain) and all(name[:1].isalpha() for name in plain)
    return [f"data.mixture.{name if is_usable else f'source_{n}'}" for n, name in enumerate(plain, start=1)]


def set_path(ledger: Ledger, section: str, path: object, keys: str) -> None:
    ledger.set_place(f"{section}.path", path, keys, "the data")
    if str(path).endswith(".txt"):
        ledger.set(f"{section}.text_rows", "line")


def recognise(ledger: Ledger, keys: str, usual: Collection[object]) -> None:
    """Those of `keys` that have a `usual` value need not be carried over."""
    for key in keys.split():
        if ledger.get(key) in usual:
            ledger.mark(key, SAME, RECOGNISED)


def carry_held_out(ledger: Ledger, key: str) -> None:
    if ledger.number(key, 0) and "data.eval_dataset.path" not in ledger.recipe:
        ledger.set("data.held_out", ledger.number(key), key)


def join_end_to_end(ledger: Ledger, sections: Sequence[str]) -> None:
    """A mixture whose weights are its sources' lengths reads each row once an epoch."""
    counts = [_count_rows(ledger, section) for section in sections]
    for section, rows in zip(sections, counts, strict=True) if len(sections) > 1 else ():
        if rows:
            ledger.set(f"{section}.weight", rows, comment="its rows")
        else:
            ledger.leave_open(f"{section}.weight", "its number of rows, as the original joins its sources end to end")
    if not ledger.rows and all(counts):
        total, held_out = sum(counts), ledger.recipe.get("data.held_out", 0)
        ledger.rows = max(0, total - (max(1, round(held_out * total)) if 0 < held_out < 1 else int(held_out)))


def first_row(ledger: Ledger) -> Row | None:
    """Of the training data, where it is on this machine. TRL does different things with different kinds of rows."""
    with contextlib.suppress(UserError, BadRow):
        for record in _open(ledger, "data.dataset") or ():
            return record.load()
    return None


def _count_rows(ledger: Ledger, section: str) -> int:
    source = _open(ledger, section)
    return 0 if source is None else source.num_rows or 0


def _open(ledger: Ledger, section: str) -> Source | None:
    """`None` where that would take a download, or the run itself will say what is wrong."""
    keys = {
        name: ledger.recipe[key] for name in DatasetConfig.model_fields if (key := f"{section}.{name}") in ledger.recipe
    }
    if keys.get("streaming") or not os.path.exists(str(keys["path"])):
        return None
    try:
        return open_source(DatasetConfig(**keys))
    except (UserError, ValidationError):
        return None
