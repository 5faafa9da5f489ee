"""The interface of an objective: its config keys, how rows become targets, and how predictions become a loss."""

import abc
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Protocol

from jax.sharding import Mesh

from collators.chat.template import ChatTemplate
from collators.examples import Example
from collators.sources.base import Record, Source
from configs.schema import CollatorConfig, RunConfig, TrainerConfig
from trainers.step.policy import Answering
from trainers.step.predictions import Companion, Predictions, Sums
from trainers.updates import OfflineUpdates, UpdateSource


class RowCollator(Protocol):
    """A collator turns rows of data into examples: tokens with weighted targets. It runs on the host, without JAX."""

    @property
    def template(self) -> ChatTemplate | None:
        """This is the chat template in use, or `None` if there is none."""

    def __call__(self, records: Sequence[Record], notices: Counter[str]) -> list[Example]:
        """Return one row's examples, which may be none or several. Count in `notices` what was cut or dropped."""

    def inspect(self, source: Source, label: str) -> int:
        """Check a source before anything is compiled, and return how many of its records make one row."""


class Objective(abc.ABC):
    """A subclass needs only `row_sums` and `summary_metrics`, and a `Collator` unless it inherits one."""

    Keys: ClassVar[type[TrainerConfig]] = TrainerConfig
    """This pydantic class declares the config keys under `trainer`."""
    Collator: ClassVar[Any] = None
    """This class is the objective's `RowCollator`. Its own `Keys` declare the config keys under `data.collator`."""
    target_extras: ClassVar[tuple[str, ...]] = ()
    """These name the further numbers for each target that the examples carry in `Targets.extras`."""
    report_charts: ClassVar[Mapping[str, str]] = {}
    """This maps the title of each chart in the report to a regular expression for its metrics. If the expression has
    a named group of digits, that number is the chart's x-axis in place of the step."""
    headline: ClassVar[str] = "loss"
    """The terminal shows this metric."""
    no_change_advice: ClassVar[str] = ""
    """This text ends the error of a run in which no update had a gradient, and should name the likely cause."""

    takes_images: ClassVar[bool] = False
    """If true, its rows may have images. Its collator must then extend a shipped one."""

    def __init__(self, config: RunConfig) -> None:
        self.config = config

    @property
    def keys(self) -> TrainerConfig:
        """This is `config.trainer`. Declare `keys: MyKeys` in a subclass, and a type checker knows its keys."""
        return self.config.trainer

    @property
    def collator_keys(self) -> CollatorConfig:
        """This is `config.data.collator`. A subclass may declare its type in the same way."""
        return self.config.data.collator

    @abc.abstractmethod
    def row_sums(self, predictions: Predictions) -> Sums:
        """Return one packed row's summed `loss`, its `divisor`, and any other sums that the metrics need.

        JAX traces this. The sums of all rows are added up, and an update's loss is then `loss / divisor`.
        """

    @abc.abstractmethod
    def summary_metrics(self, sums: Sums) -> dict[str, float]:
        """Turn the totals of an update, or of the held-out rows, into the metrics to log beside `loss`."""

    def detailed_metrics(self, sums: Sums) -> dict[str, float]:
        """Return further metrics that are logged for updates, and not for the held-out rows."""
        return {}

    def make_collator(self, tokenizer: Any) -> RowCollator:
        """Build the collator. Override this if it takes more than its keys and the tokenizer."""
        if self.Collator is None:
            raise NotImplementedError(f"{type(self).__name__} needs a `Collator` or a `make_collator`.")
        return self.Collator(self.collator_keys, tokenizer)

    def refuse_images(self) -> str | None:
        """Say why this run cannot have images, if it cannot."""
        if self.takes_images:
            return None
        return f"{type(self).__name__} trains only on text; SFT, GRPO and the preference objectives take images."

    def companions(self) -> dict[str, Companion]:
        """Name the models, such as a reference or a teacher, whose outputs arrive in `predictions.companions`."""
        return {}

    def update_source(self, offline: OfflineUpdates) -> UpdateSource:
        """Return the source of the loop's updates. `offline` reads the data; another may use the current weights."""
        return offline

    def held_out_source(self, offline: OfflineUpdates) -> UpdateSource:
        """Return the source of the held-out batches, which are scored and never trained on."""
        return offline

    def answering(self) -> Answering | None:
        """Say how much the sources sample for one update. Memory is set aside for it, and `offline.policy` is set."""
        return None

    def reserved_bytes(self, mesh: Mesh) -> dict[str, int]:
        """Return the bytes that the objective itself keeps on each device, by name, for the memory plan."""
        return {}

    def fingerprints(self) -> dict[str, str]:
        """Return a hash of each further input that the objective reads. A resume is refused if one has changed."""
        return {}

    def record_files(self) -> Sequence[str]:
        """Name the JSON Lines files in the run's folder that `Update.records` are written to."""
        return ()
