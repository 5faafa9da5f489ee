"""A model that runs forward beside the trained one, such as a reference or a teacher."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax

from models.architecture import Architecture
from trainers.step.predictions import Predictions


class Following(NamedTuple):
    share: float
    """Of the trained model, in the companion's new weights."""
    interval: int
    """Updates between those mixes."""


class Precomputing(NamedTuple):
    values: int
    """How many each example has. The outputs must be `[examples * values]`, an example after another."""
    folder: str | None = None
    """Where they are kept; by default `<run_dir>/<the companion's name>_scores`."""


@dataclass(frozen=True)
class Companion:
    outputs: Callable[[Predictions], jax.Array] | None = None
    """What the objective gets of the companion's predictions for a row. By default it gets those themselves."""
    model: str | None = None
    """Anything that `initialization` takes. By default the weights that the run starts from, without new adapters."""
    key: str | None = None
    """The config key that gives `model`, for messages."""
    following: Following | None = None
    """Let its weights follow the trained ones."""
    precomputing: Precomputing | None = None
    """Compute its outputs for all rows before training, and hold no weights of it afterwards."""
    architecture: Architecture | None = None
    """That of `model`, once it is open."""
