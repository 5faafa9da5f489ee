"""Keys under `data`."""

from datetime import date
from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from configs.schema.base import Section


class DatasetConfig(Section):
    path: str = Field(min_length=1)
    """A Hub id, a file, a folder, a glob, or `builtin:orders` for the quickstart's data."""
    name: str | None = None
    """The configuration of a Hub data set."""
    data_files: str | list[str] | None = None
    """The files to read, within a Hub data set or a folder."""
    revision: str | None = None
    """A branch, tag or commit of a Hub data set."""
    split: str = "train"
    """The split, which may be sliced (`train[:1000]`) unless it is streamed."""
    streaming: bool = False
    """Read rows as they are needed, without downloading or indexing the source first."""


class CollatorConfig(Section):
    target: Literal["collators.horizon.HorizonCollator"] = Field(
        default="collators.horizon.HorizonCollator", alias="_target_"
    )
    """Turns rows into tokens and loss weights."""
    tokenizer_url: str | None = None
    """A Hub id or folder with the tokenizer and chat template; by default `initialization`."""
    max_length: int = Field(default=1024, ge=2)
    """Episodes are cut on the right to this many tokens."""
    cluster_length: PositiveInt = 1
    """Episodes in a horizon."""
    template_date: date = date(2024, 7, 26)
    """The day that a chat template prints in place of today."""


class DataConfig(Section):
    dataset: DatasetConfig
    eval_dataset: DatasetConfig | None = None
    """Held-out rows, with the same keys as `data.dataset`."""
    max_eval_rows: PositiveInt | None = None
    """Evaluate on the first so many held-out rows."""
    collator: CollatorConfig = CollatorConfig()
    shuffle: bool = True
    """Shuffle anew in each epoch; `false` keeps the source's order."""
    shuffle_window: PositiveInt | None = None
    """Source rows shuffled together. By default all of them, or 1,000 of a stream."""
    last_batch: Literal["short", "drop", "wrap"] = "short"
    """An epoch's remainder is a smaller update, is left out, or is filled from the next epoch."""
    num_rows: PositiveInt | None = None
    """The length of a stream, where a schedule needs it."""
    skip_batches: NonNegativeInt = 0
    """Pass over this many updates' rows before the first update."""
    workers: NonNegativeInt = 0
    """Processes that tokenise and pack, each taking every n-th update. With 0 a thread does it."""
