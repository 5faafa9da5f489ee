"""The keys under `data`: the sources, their order, and how the collator turns rows into examples."""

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

from configs.schema.base import Harmless, NamesInput, PerObjective, Section

IN_MEMORY = "memory:"
"""A path with this prefix stands for rows that a trainer is given from Python."""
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
    "images",
]
Sizes = tuple[int, ...]
"""These are the dimensions of an example, such as its length, that the compiled programs must have room for."""
FALLBACK_LENGTH = 2048
"""This stands in for an unset `max_length` before the data is read: for a text file's passages, and for a plan."""
_CREDENTIALS = re.compile(r"://([^/]*@|[^/]*:.*@|.*\?.*=)")


class DatasetConfig(Section):
    path: Harmless[NamesInput[str]] = Field(min_length=1)
    """Read this Hub id, file, folder or glob (local, `gs://…` or `s3://…`). The quickstarts use `builtin:orders`,
    `builtin:sums` and `builtin:shapes`, environments may use `builtin:seeds`, and `memory:rows` stands for rows given
    from Python."""
    name: str | None = None
    """Read this configuration of a Hub data set."""
    data_files: str | list[str] | None = None
    """Read only these files of a Hub data set or a folder."""
    revision: Harmless[str | None] = None
    """Read this branch, tag or commit of a Hub data set."""
    split: str = "train"
    """Read this split. Unless it is streamed, it may be sliced, as in `train[:1000]`."""
    streaming: bool = False
    """Read rows as they are needed, without downloading or indexing the source first."""
    columns: dict[Column, str | Annotated[list[str], Field(min_length=1)]] = Field(default_factory=dict)
    """Map our column names to the source's, as in `{prompt: query, completion: reply}`. The texts of several columns
    are joined, as in `{context: [passage, choices]}`. A dotted path names a nested field."""
    ignore_columns: list[str] = Field(default_factory=list)
    """Ignore these columns, nested fields and fields of messages."""
    quoted: bool | None = None
    """Say whether quotes enclose cells in a `.csv` or `.tsv` file. By default they do, but between tabs a cell whose
    quotes do not close is plain text."""
    sheet: str | None = None
    """Read the workbook's sheet of this name. By default it is the one whose header names the columns to read."""
    header_row: PositiveInt | None = None
    """Take this line of a CSV file or row of a sheet as the header, and read on from the next. By default the header
    is found by its names, and a row of units under it is left out."""
    skip_totals: bool | None = None
    """Say whether a table's rows such as `Total, 38` are left out. By default one is if it holds the sums of its
    columns, and otherwise it stops the run."""
    text_rows: Literal["passage", "paragraph", "line", "file"] | None = None
    """Cut a `.txt` file into rows of this kind. By default they are about one sequence long, or lines on the Hub."""

    @property
    def column_paths(self) -> set[str]:
        """Return the source's columns and dotted paths that `columns` names, in lower case."""
        listed = ([names] if isinstance(names, str) else names for names in self.columns.values())
        return {name.strip().lower() for names in listed for name in names}

    @model_validator(mode="after")
    def _refuse_credentials(self) -> Self:
        # This checks the section and not the key, so that the message does not quote the value.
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
    """Rows are drawn from each source in proportion to its weight."""


class CollatorConfig(Section):
    target: str | None = Field(default=None, alias="_target_")
    """This class turns rows into tokens and loss weights. It follows from `trainer._target_`."""
    tokenizer_url: Harmless[NamesInput[str | None]] = None
    """Take the tokenizer and chat template from this Hub id or folder, by default `initialization`."""
    chat_template: Harmless[NamesInput[str | None]] = Field(default=None, min_length=1)
    """Take the chat template from this Hub id, folder or `.jinja` file instead. `none` uses no template."""
    end_of_turn: str | None = Field(default=None, min_length=1)
    """End each answer with this token, in place of the template's. It becomes the end-of-sequence token."""
    max_length: int | None = Field(default=None, ge=2)
    """Limit an example to this many tokens. By default none is cut, and one past the model's context stops the run."""
    skip_bad_rows: bool = False
    """Count a malformed row and go on, instead of stopping the run."""
    drop_text_beside_calls: Harmless[bool] = False
    """Train on a message's tool calls alone where the chat template has no place for its text."""
    template_date: date = date(2024, 7, 26)
    """A chat template prints this date in place of today's."""
    template_arguments: dict[str, JsonValue] = Field(default_factory=dict)
    """Pass these to the chat template, as in `{enable_thinking: false}`. They become its defaults in checkpoints and
    exports."""

    image_processor: dict[str, JsonValue] = Field(default_factory=dict)
    """Change these settings of the model's image processor, as in `{do_image_splitting: false}`. Checkpoints and
    exports keep them."""
    fetch_images: Harmless[bool] = False
    """Download the images that rows give as web addresses."""
    _is_context: bool = PrivateAttr(False)
    """This is true if the user left `max_length` unset, and `within` has put the model's context length there."""
    _sizes: Sizes = PrivateAttr(())
    """Where the sizes follow the data, these are the largest that the programs are compiled for."""
    _answer_tokens: int = PrivateAttr(0)

    @field_serializer("max_length")
    def _as_the_user_set_it(self, max_length: int | None) -> int | None:
        return None if self._is_context else max_length

    @property
    def is_length_open(self) -> bool:
        """Tell whether the user left `max_length` unset."""
        return self.max_length is None or self._is_context

    @property
    def follows_data(self) -> bool:
        """Tell whether the programs' sizes are measured on the data, and not set by keys."""
        return self.is_length_open

    @property
    def length_limit(self) -> int:
        return self.max_length or FALLBACK_LENGTH

    @property
    def sizes(self) -> Sizes:
        return self._sizes

    def within(self, context: int) -> Self:
        """Return these keys with an unset `max_length` replaced by the model's context length."""
        if not self.is_length_open:
            return self
        keys = self.model_copy(update={"max_length": context})
        keys._is_context = True
        return keys

    def sized(self, sizes: Sizes, answer_tokens: int = 0) -> Self:
        """Return these keys with the data's measured `sizes`, and with room for a sampled answer of `answer_tokens`."""
        keys = self.model_copy()
        keys._sizes, keys._answer_tokens = sizes, answer_tokens
        return keys

    def sizes_of(self, example: Any) -> Sizes:
        """Measure one example. A collator whose examples have more dimensions than a length overrides this."""
        return (len(example.tokens),)

    def with_margin(self, sizes: Sizes) -> Sizes:
        """Add room for unmeasured rows, but stop at the next power of two, where kernels have their limits."""
        return tuple(max(128, min(size * 3 // 2, 1 << (size - 1).bit_length())) for size in sizes)

    def tokens_for(self, sizes: Sizes) -> int:
        """Return the number of tokens in an example of these sizes."""
        return sum(sizes)

    @property
    def longest_allowed(self) -> int:
        """Return the length of the longest example that the keys allow, whatever the data."""
        return self.length_limit

    @property
    def longest_example(self) -> int:
        """Return the length of the longest example that a packed row must hold."""
        if not (self.is_length_open and self._sizes):
            return self.longest_allowed
        return min(self.longest_allowed, max(2, self.tokens_for(self._sizes) + self._answer_tokens))

    @property
    def examples_in_a_row(self) -> int:
        """Return the number of examples that one row of the data becomes."""
        return 1

    @property
    def parts_of_an_example(self) -> int:
        """Count an example's prompt and the stored answers that share it."""
        return 1

    def describe_rows(self, count: int) -> str:
        return f"{count:,} rows"

    def answers_only(self) -> Self:
        """Return these keys, changed so that no example is cut and only its answers are targets."""
        return self.model_copy(update={"max_length": 2**24}).sized(())


def _refuse_one_as_a_share(value: Any) -> Any:
    if isinstance(value, float) and value == 1:
        raise ValueError("write 1 for one row, or a share under 1, such as 0.01 for 1%")
    return value


class DataConfig(Section):
    dataset: DatasetConfig | None = None
    mixture: dict[str, WeightedDataset] = Field(default_factory=dict)
    """In place of `data.dataset`, train on several named sources, each with the same keys and a `weight`."""
    eval_dataset: Harmless[EvalDataset | None] = None
    """Evaluate on this source, which has the same keys as `data.dataset`."""
    held_out: (
        Annotated[NonNegativeInt | Annotated[float, Field(gt=0, lt=1)], BeforeValidator(_refuse_one_as_a_share)] | None
    ) = None
    """In place of `data.eval_dataset`, take this many rows, or this share, out of the training data. By default the
    rows that `initialization` held out stay out, and 0 trains on them too."""
    max_eval_rows: Harmless[PositiveInt | None] = None
    """Evaluate on at most this many held-out rows. `data.held_out` takes no more than that from training."""
    collator: PerObjective[CollatorConfig] = CollatorConfig()
    shuffle: bool = True
    """Shuffle anew in each epoch. `false` keeps the source's order."""
    shuffle_window: PositiveInt | None = None
    """Shuffle this many rows at a time. The default is all of them, or 1,000 of a stream."""
    last_batch: Literal["short", "drop", "wrap"] = "short"
    """The rows left at an epoch's end make a smaller update, are dropped, or are filled up from the next epoch."""
    num_rows: Harmless[PositiveInt | None] = None
    """Give the number of rows in an epoch of streamed data, where the schedule needs it."""
    skip_batches: NonNegativeInt = 0
    """Skip the rows of this many updates before training begins."""
    workers: Harmless[NonNegativeInt | Literal["auto"]] = "auto"
    """Tokenise and pack in this many processes, or with 0 in a thread. `auto` suits the machine, and is 0 in Python."""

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
        """Return the training sources, in an order that does not depend on how the mixture was written."""
        if self.dataset:
            return [WeightedDataset(**dict(self.dataset))]
        return [self.mixture[name] for name in sorted(self.mixture)]
