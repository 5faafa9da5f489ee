"""Keys under `data`."""

import re
from datetime import date
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from configs.schema.base import Section

CollatorClass = Literal[
    "collators.horizon.HorizonCollator",
    "collators.sft.SFTCollator",
    "collators.sft.PretrainCollator",
    "collators.preference.PreferenceCollator",
]
Column = Literal[
    "messages",
    "system",
    "tools",
    "prompt",
    "completion",
    "instruction",
    "input",
    "context",
    "output",
    "history",
    "text",
    "input_ids",
    "completion_mask",
    "labels",
    "chosen",
    "rejected",
    "output_1",
    "output_2",
    "label",
]
HORIZON_COLLATOR: CollatorClass = "collators.horizon.HorizonCollator"
SFT_COLLATOR: CollatorClass = "collators.sft.SFTCollator"
PRETRAIN_COLLATOR: CollatorClass = "collators.sft.PretrainCollator"
PREFERENCE_COLLATOR: CollatorClass = "collators.preference.PreferenceCollator"
_READ_ONLY_BY = {
    "max_prompt_length": [PREFERENCE_COLLATOR],
    "max_completion_length": [PREFERENCE_COLLATOR],
    "cluster_length": [HORIZON_COLLATOR],
    "loss_on": [SFT_COLLATOR],
    "overlong": [SFT_COLLATOR, PRETRAIN_COLLATOR],
}
_CREDENTIALS = re.compile(r"://([^/]*@|[^/]*:.*@|.*\?.*=)")


class DatasetConfig(Section):
    path: str = Field(min_length=1)
    """A Hub id, a file, folder or glob (local, `gs://…` or `s3://…`), or `builtin:orders` for the quickstart's data."""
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
    columns: dict[Column, str] = Field(default_factory=dict)
    """The source's name for each column that it calls otherwise, such as `{prompt: query, completion: reply}`."""
    ignore_columns: list[str] = Field(default_factory=list)
    """Columns that are to have no effect, and need no mention."""
    quoted: bool | None = None
    """Whether quotes enclose cells in a `.csv` or `.tsv` file. By default they do, and between tabs a cell whose
    quotes do not close is plain text."""
    text_rows: Literal["passage", "paragraph", "line", "file"] | None = None
    """What a row of a `.txt` file is; by default a passage of about one sequence, or a line on the Hub."""

    @model_validator(mode="after")
    def _refuse_credentials(self) -> Self:
        # A check of the section and not of the key, so that the message does not quote the value.
        if _CREDENTIALS.search(self.path):
            raise ValueError(
                "the URL in `path` holds credentials, which would be saved with the run. Take them out, and set "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or GOOGLE_APPLICATION_CREDENTIALS"
            )
        return self


class WeightedDataset(DatasetConfig):
    weight: PositiveFloat = 1.0
    """The source's share of the rows, relative to the other weights."""


class CollatorConfig(Section):
    target: CollatorClass = Field(default=HORIZON_COLLATOR, alias="_target_")
    """Turns rows into tokens and loss weights. It follows `trainer._target_`."""
    tokenizer_url: str | None = None
    """A Hub id or folder with the tokenizer and chat template; by default `initialization`."""
    chat_template: str | None = Field(default=None, min_length=1)
    """A Hub id, a folder or a `.jinja` file whose template replaces the tokenizer's own; `none` removes that."""
    end_of_turn: str | None = Field(default=None, min_length=1)
    """The token that ends an answer, in place of the template's. It becomes the end-of-sequence token."""
    max_length: int = Field(default=1024, ge=2)
    """The most tokens in an example; in DPO, in a prompt with one answer."""
    max_prompt_length: PositiveInt | None = None
    """DPO: a prompt keeps its last so many tokens."""
    max_completion_length: PositiveInt | None = None
    """DPO: an answer keeps its first so many tokens. By default what `max_prompt_length` leaves, and at least half."""
    overlong: Literal["auto", "keep_start", "keep_end", "drop", "split"] = "auto"
    """What becomes of a longer example in SFT and pre-training. `auto` splits one whose tokens all carry loss, and
    keeps the start of any other, or its end if the start has no target."""
    loss_on: Literal["auto", "assistant", "last_turn", "completion", "all"] = "auto"
    """The targets of SFT. `auto` takes the completion or mask if a row has one, else the assistant's turns, else all
    of a text."""
    cluster_length: PositiveInt = 1
    """Episodes in a horizon."""
    skip_bad_rows: bool = False
    """Count a malformed row and go on, instead of stopping the run."""
    template_date: date = date(2024, 7, 26)
    """The day that a chat template prints in place of today."""

    @model_validator(mode="after")
    def _check_keys_are_read(self) -> Self:
        for key, readers in _READ_ONLY_BY.items():
            if self.target not in readers and getattr(self, key) != (default := type(self).model_fields[key].default):
                name = self.target.rpartition(".")[2]
                raise ValueError(f"{key} has no effect in {name}; leave it out, or set it to {default}")
        return self

    @property
    def longest_answer(self) -> int:
        left_to_the_prompt = min(self.max_prompt_length or 1, self.max_length // 2)
        return min(self.max_completion_length or self.max_length - left_to_the_prompt, self.max_length - 1)

    @property
    def longest_example(self) -> int:
        """What a packed row must hold. A pair has a second answer beside its `max_length` tokens."""
        if self.target != PREFERENCE_COLLATOR:
            return self.max_length
        prompt = min(self.max_prompt_length or self.max_length, self.max_length - self.longest_answer)
        return prompt + 2 * self.longest_answer


class DataConfig(Section):
    dataset: DatasetConfig | None = None
    mixture: dict[str, WeightedDataset] = Field(default_factory=dict)
    """In place of `data.dataset`: several sources by name, each with those keys and a `weight`."""
    eval_dataset: DatasetConfig | None = None
    """Held-out rows, with the same keys as `data.dataset`."""
    held_out: PositiveInt | Annotated[float, Field(gt=0, lt=1)] | None = None
    """In place of `data.eval_dataset`: this many rows, or this share of them, are taken out of the training data."""
    max_eval_rows: PositiveInt | None = None
    """Evaluate on at most so many held-out rows. `data.held_out` takes no more than that from training."""
    collator: CollatorConfig = CollatorConfig()
    shuffle: bool = True
    """Shuffle anew in each epoch; `false` keeps the source's order."""
    shuffle_window: PositiveInt | None = None
    """Source rows shuffled together. By default all of them, or 1,000 of a stream."""
    last_batch: Literal["short", "drop", "wrap"] = "short"
    """An epoch's remainder is a smaller update, is left out, or is filled from the next epoch."""
    num_rows: PositiveInt | None = None
    """The training rows in an epoch of streamed data, where a schedule needs them."""
    skip_batches: NonNegativeInt = 0
    """Pass over this many updates' rows before the first update."""
    workers: NonNegativeInt | Literal["auto"] = "auto"
    """Processes that tokenise and pack; with 0 a thread does. `auto` follows the machine, and is 0 from Python."""

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        if self.dataset is None and not self.mixture:
            raise ValueError("there is nothing to train on: add data.dataset.path=…, or data.mixture")
        if self.dataset and self.mixture:
            raise ValueError("give data.dataset or data.mixture, not both; data.dataset=null removes the first")
        if self.held_out and self.eval_dataset:
            raise ValueError("give data.held_out or data.eval_dataset, not both")
        return self

    @property
    def sources(self) -> list[WeightedDataset]:
        """What is trained on, in an order that does not depend on how the mixture was written."""
        if self.dataset:
            return [WeightedDataset(**dict(self.dataset))]
        return [self.mixture[name] for name in sorted(self.mixture)]
