"""What sets one kind of training apart: its keys, which tokens carry what weight, and how they become a loss."""

import abc
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Protocol

from jax.sharding import Mesh

from collators.chat.template import ChatTemplate
from collators.examples import Example
from collators.sources.base import Record, Source
from configs.schema import RunConfig, TrainerConfig
from trainers.step.companion import Companion
from trainers.step.policy import Answering
from trainers.step.predictions import Predictions, Sums
from trainers.updates import OfflineUpdates, UpdateSource


class RowCollator(Protocol):
    @property
    def template(self) -> ChatTemplate | None:
        """`None` for a base model that has borrowed none."""

    def __call__(self, records: Sequence[Record], notices: Counter[str]) -> list[Example]:
        """One row's examples: none if it is dropped or skipped, and several if it is split."""

    def inspect(self, source: Source, label: str) -> int:
        """Check a source before anything is compiled, and give the number of its records that make one row."""


class Objective(abc.ABC):
    Keys: ClassVar[type[TrainerConfig]] = TrainerConfig
    """The section `trainer` of its config."""
    Collator: ClassVar[Any] = None
    """Its own `Keys` are the section `data.collator`."""
    target_extras: ClassVar[tuple[str, ...]] = ()
    """The names in its examples' `Targets.extras`."""
    report_charts: ClassVar[Mapping[str, str]] = {}
    """By title, a pattern of its metrics. With a named group of digits, the chart runs over those and not over time."""

    headline: ClassVar[str] = "loss"
    """The metric that the terminal shows."""
    no_change_advice: ClassVar[str] = ""
    """The likely cause, for a run in which no update has had a gradient."""

    def __init__(self, config: RunConfig) -> None:
        self.config = config

    def make_collator(self, tokenizer: Any) -> RowCollator:
        if self.Collator is None:
            raise NotImplementedError(f"{type(self).__name__} needs a `Collator` or a `make_collator`.")
        return self.Collator(self.config.data.collator, tokenizer)

    def companions(self) -> dict[str, Companion]:
        """The models that run beside the trained one, by name."""
        return {}

    def update_source(self, offline: OfflineUpdates) -> UpdateSource:
        """Where the loop gets its updates. Another source may make them from the current weights."""
        return offline

    def held_out_source(self, offline: OfflineUpdates) -> UpdateSource:
        """The same for the held-out rows. Its updates are only scored."""
        return offline

    def answering(self) -> Answering | None:
        """What its sources ask of the sampler, for the memory plan. They then get `offline.policy`."""
        return None

    def reserved_bytes(self, mesh: Mesh) -> dict[str, int]:
        """By name, what it keeps on each device by itself, for the memory plan."""
        return {}

    def fingerprints(self) -> dict[str, str]:
        """By name, of what else it reads. A run resumes only if they are the same."""
        return {}

    def record_files(self) -> Sequence[str]:
        """The JSON Lines files in the run's folder that its updates have `records` for."""
        return ()

    @abc.abstractmethod
    def row_sums(self, predictions: Predictions) -> Sums:
        """One packed row's `loss`, its `divisor`, and whatever the metrics need. Traced, and summed over the update."""

    @abc.abstractmethod
    def summary_metrics(self, sums: Sums) -> dict[str, float]:
        """Reported beside `loss`, for training and for held-out rows."""

    def detailed_metrics(self, sums: Sums) -> dict[str, float]:
        """Reported for training only."""
        return {}
