"""How far a run has come: all of its state that is not an array."""

import dataclasses
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from collators.order import Position
from configs.schema import Interval
from trainers.updates import Update

SKIPPED_UPDATES = "updates were skipped, since their loss or gradient was not finite"


class Milestone(NamedTuple):
    """The end of an update."""

    step: int
    ends_epoch: bool = False
    is_last: bool = False
    """Of this process: the run has finished or is stopping."""

    def completes(self, interval: Interval | None) -> bool:
        return self.ends_epoch if interval == "epoch" else interval is not None and self.step % interval == 0


@dataclass
class Progress:
    step: int = 0
    """Updates done, skipped ones included."""
    position: Position = field(default_factory=Position)
    """The data position after the last update done, not the last one prefetched."""
    source_state: Any = None
    batches_skipped: int = 0
    """How much of `data.skip_batches` the position already includes."""
    atoms_seen: int = 0
    seconds: float = 0.0
    non_finite_in_a_row: int = 0
    notices: Counter[str] = field(default_factory=Counter)
    metrics: dict[str, Any] = field(default_factory=dict)
    """Those of the last update."""
    owes_samples: bool = False
    """An evaluation was due after the last update, and the run stopped before it had the samples."""
    scores: dict[str, dict[str, float]] = field(default_factory=dict)
    """Under the name of `best_metric`, its value at each evaluation by step, in a run that ranks them."""
    has_learnt: bool = False
    """Some update has had both a gradient and a rate."""

    @property
    def awaits_samples(self) -> bool:
        """Whether a start from here begins by answering the sample prompts."""
        return self.owes_samples or not self.metrics

    def advance(self, update: Update, applied: bool, seconds: float) -> None:
        self.step += 1
        self.position, self.source_state, self.seconds = update.batch.position, update.source_state, seconds
        self.atoms_seen += update.work.tokens
        self.non_finite_in_a_row = 0 if applied else self.non_finite_in_a_row + 1
        self.notices += update.batch.notices + Counter({SKIPPED_UPDATES: not applied})

    def ranked_scores(self, metric: str) -> dict[int, float]:
        return {int(step): score for step, score in self.scores.get(metric, {}).items()}

    def note_score(self, metric: str, score: float) -> None:
        self.scores = {metric: self.scores.get(metric, {}) | {str(self.step): score}}

    def to_dict(self) -> dict[str, Any]:
        own = {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}
        return own | {"position": self.position._asdict(), "notices": dict(self.notices)}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Progress":
        typed: dict[str, Any] = {"position": Position(**stored["position"]), "notices": Counter(stored["notices"])}
        typed["has_learnt"] = stored.get("has_learnt", True)  # a run that did not record it is taken to have
        return cls(**stored | typed)
