"""Keys under `data`."""

import re
from datetime import date
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    field_serializer,
    model_validator,
)

from configs.schema.base import Harmless, NamesInput, OfObjective, Section

IN_MEMORY = "memory:"
"""Starts the path of rows that a trainer is given from Python."""
Column = Literal[
    "messages",
    "system",
    "tools",
    "prompt",
    "completion",
    "answer",
    "solution",
    "instruction",
    "input",
    "context",
    "reasoning_content",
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
Sizes = tuple[int, ...]
"""What examples ask of the compiled programs. `CollatorConfig.sizes_of` gives each place its meaning."""
USUAL_LENGTH = 2048
"""Where a length is needed before the data is read: for a text file's passages, and for a plan."""
_CREDENTIALS = re.compile(r"://([^/]*@|[^/]*:.*@|.*\?.*=)")


class DatasetConfig(Section):
    path: Harmless[NamesInput[str]] = Field(min_length=1)
    """A Hub id, a file, folder or glob (local, `gs://…` or `s3://…`), a quickstart's `builtin:orders` or
    `builtin:sums`, or
    `memory:rows` for those given from Python."""
    name: str | None = None
    """The configuration of a Hub data set."""
    data_files: str | list[str] | None = None
    """The files to read, within a Hub data set or a folder."""
    revision: Harmless[str | None] = None
    """A branch, tag or commit of a Hub data set."""
    split: str = "train"
    """The split, which may be sliced (`train[:1000]`) unless it is streamed."""
    streaming: bool = False
    """Read rows as they are needed, without downloading or indexing the source first."""
    columns: dict[Column, str | Annotated[list[str], Field(min_length=1)]] = Field(default_factory=dict)
    """The source's name for each column that it calls otherwise, such as `{prompt: query, completion: reply}`. The
    texts of several are joined, as in `{context: [passage, choices]}`."""
    ignore_columns: list[str] = Field(default_factory=list)
    """Columns, and fields of messages, that are to have no effect."""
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


class EvalDataset(DatasetConfig):
    split: str = "auto"
    """`auto` takes `test`, or else `validation`, or else `train`."""


class WeightedDataset(DatasetConfig):
    weight: PositiveFloat = 1.0
    """The source's share of the rows, relative to the other weights."""


class CollatorConfig(Section):
    target: str | None = Field(default=None, alias="_target_")
    """Turns rows into tokens and loss weights. It follows `trainer._target_`."""
    tokenizer_url: Harmless[NamesInput[str | None]] = None
    """A Hub id or folder with the tokenizer and chat template; by default `initialization`."""
    chat_template: Harmless[NamesInput[str | None]] = Field(default=None, min_length=1)
    """A Hub id, a folder or a `.jinja` file whose template replaces the tokenizer's own; `none` removes that."""
    end_of_turn: str | None = Field(default=None, min_length=1)
    """The token that ends an answer, in place of the template's. It becomes the end-of-sequence token."""
    max_length: int | None = Field(default=None, ge=2)
    """The most tokens in an example. By default none is cut, and one that passes the model's context stops the run."""
    skip_bad_rows: bool = False
    """Count a malformed row and go on, instead of stopping the run."""
    drop_text_beside_calls: Harmless[bool] = False
    """Train on a message's tool calls alone where the chat template has no place for its text."""
    template_date: date = date(2024, 7, 26)
    """The day that a chat template prints in place of today."""
    template_arguments: dict[str, JsonValue] = Field(default_factory=dict)
    """Given to the chat template, such as `{enable_thinking: false}`. They become its defaults in checkpoints and
    exports."""

    _is_context: bool = PrivateAttr(False)
    """`max_length` is unset, and holds the model's context for the collators."""
    _sizes: Sizes = PrivateAttr(())
    """The largest that the programs are made for, where they follow the data."""
    _answer_tokens: int = PrivateAttr(0)

    @field_serializer("max_length")
    def _as_the_user_set_it(self, max_length: int | None) -> int | None:
        return None if self._is_context else max_length

    @property
    def is_length_open(self) -> bool:
        return self.max_length is None or self._is_context

    @property
    def follows_data(self) -> bool:
        """Whether the programs' sizes are measured, and not set by keys."""
        return self.is_length_open

    @property
    def length_limit(self) -> int:
        return self.max_length or USUAL_LENGTH

    @property
    def sizes(self) -> Sizes:
        return self._sizes

    def within(self, context: int) -> Self:
        """For a model with so many positions."""
        if not self.is_length_open:
            return self
        keys = self.model_copy(update={"max_length": context})
        keys._is_context = True
        return keys

    def sized(self, sizes: Sizes, answer_tokens: int = 0) -> Self:
        """For data of these `sizes`, to which the model may add an answer of `answer_tokens`."""
        keys = self.model_copy()
        keys._sizes, keys._answer_tokens = sizes, answer_tokens
        return keys

    def sizes_of(self, example: Any) -> Sizes:
        return (len(example.tokens),)

    def with_margin(self, sizes: Sizes) -> Sizes:
        """For rows that have not been seen. It ends at a power of two, where kernels have their limits."""
        return tuple(max(128, min(size * 3 // 2, 1 << (size - 1).bit_length())) for size in sizes)

    def tokens_for(self, sizes: Sizes) -> int:
        return sum(sizes)

    @property
    def longest_allowed(self) -> int:
        """The longest example that the keys can give."""
        return self.length_limit

    @property
    def longest_example(self) -> int:
        """What a packed row must hold."""
        if not (self.is_length_open and self._sizes):
            return self.longest_allowed
        return min(self.longest_allowed, max(2, self.tokens_for(self._sizes) + self._answer_tokens))

    @property
    def examples_in_a_row(self) -> int:
        return 1

    def describe_rows(self, count: int) -> str:
        return f"{count:,} rows"

    def answers_only(self) -> Self:
        """These keys, changed so that no example is cut and only its answers are targets."""
        return self.model_copy(update={"max_length": 2**24}).sized(())


def _refuse_one_as_a_share(value: Any) -> Any:
    if isinstance(value, float) and value == 1:
        raise ValueError("write 1 for one row, or a share under 1, such as 0.01 for 1%")
    return value


class DataConfig(Section):
    dataset: DatasetConfig | None = None
    mixture: dict[str, WeightedDataset] = Field(default_factory=dict)
    """In place of `data.dataset`: several sources by name, each with those keys and a `weight`."""
    eval_dataset: Harmless[EvalDataset | None] = None
    """Held-out rows, with the same keys as `data.dataset`."""
    held_out: (
        Annotated[NonNegativeInt | Annotated[float, Field(gt=0, lt=1)], BeforeValidator(_refuse_one_as_a_share)] | None
    ) = None
    """In place of `data.eval_dataset`: this many rows, or this share of them, are taken out of the training data.
    By default those that `initialization` held out; 0 trains on them too."""
    max_eval_rows: Harmless[PositiveInt | None] = None
    """Evaluate on at most so many held-out rows. `data.held_out` takes no more than that from training."""
    collator: OfObjective[CollatorConfig] = CollatorConfig()
    shuffle: bool = True
    """Shuffle anew in each epoch; `false` keeps the source's order."""
    shuffle_window: PositiveInt | None = None
    """Source rows shuffled together. By default all of them, or 1,000 of a stream."""
    last_batch: Literal["short", "drop", "wrap"] = "short"
    """An epoch's remainder is a smaller update, is left out, or is filled from the next epoch."""
    num_rows: Harmless[PositiveInt | None] = None
    """The training rows in an epoch of streamed data, where a schedule needs them."""
    skip_batches: NonNegativeInt = 0
    """Pass over this many updates' rows before the first update."""
    workers: Harmless[NonNegativeInt | Literal["auto"]] = "auto"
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
