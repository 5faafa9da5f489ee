"""Where a config's data sets go in the recipe, and how many rows those on this machine have."""

import os
import re
from collections.abc import Collection, Sequence

from pydantic import ValidationError

from horizonlm_base.errors import UserError
from collators.sources.opening import open_source
from configs.schema import DatasetConfig
from tools.importing.ledger import UNNEEDED, Ledger

RECOGNISED = "a row's form is told by its columns"


def sections_for(names: Sequence[str]) -> list[str]:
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
            ledger.mark(key, UNNEEDED, RECOGNISED)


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


def _count_rows(ledger: Ledger, section: str) -> int:
    """0 where that would take a download, or the run itself will say what is wrong."""
    keys = {
        name: ledger.recipe[key] for name in DatasetConfig.model_fields if (key := f"{section}.{name}") in ledger.recipe
    }
    if keys.get("streaming") or not os.path.exists(str(keys["path"])):
        return 0
    try:
        return open_source(DatasetConfig(**keys)).num_rows or 0
    except (UserError, ValidationError):
        return 0
