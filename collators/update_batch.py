"""What the data gives an update."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from collators.examples import MicroBatch
from collators.order import Position


@dataclass
class UpdateBatch:
    """What one update trains on: this host's micro-batches and notices, and the origins of all hosts' rows."""

    micro_batches: list[MicroBatch]
    origins: list[str]
    notices: Counter[str]
    position: Position
    """Where the data stands once this update is done."""
    is_last: bool
    ends_epoch: bool
    beside: Sequence[Any] = ()
    """What else its source has had prepared of the rows, such as prompts for the model to answer."""
