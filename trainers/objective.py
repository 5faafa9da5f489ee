"""What sets one kind of training apart: which tokens carry what weight, and how they become a loss."""

import abc
from collections import Counter
from collections.abc import Sequence
from typing import Any, Protocol

from collators.chat.template import ChatTemplate
from collators.examples import Example
from collators.sources.base import Record, Source
from configs.schema import RunConfig
from trainers.step.cross_entropy import Predictions
from trainers.step.programs import Sums


class Collator(Protocol):
    @property
    def template(self) -> ChatTemplate | None:
        """`None` for a base model that has borrowed none."""

    def __call__(self, records: Sequence[Record], notices: Counter[str]) -> list[Example]:
        """One row's examples: none if it is dropped or skipped, and several if it is split."""

    def inspect(self, source: Source, label: str) -> int:
        """Check a source before anything is compiled, and give the number of its records that make one row."""


class Objective(abc.ABC):
    def __init__(self, config: RunConfig) -> None:
        self.config = config

    @abc.abstractmethod
    def make_collator(self, tokenizer: Any) -> Collator: ...

    @abc.abstractmethod
    def row_sums(self, predictions: Predictions) -> Sums:
        """One packed row's `loss`, its `divisor`, and whatever the metrics need. Traced, and summed over the update."""

    @abc.abstractmethod
    def summary_metrics(self, sums: Sums) -> dict[str, float]:
        """Reported beside `loss`, for training and for held-out rows."""

    def detailed_metrics(self, sums: Sums) -> dict[str, float]:
        """Reported for training only."""
        return {}
