"""An example, and the micro-batch that examples are packed into."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np


class Targets(NamedTuple):
    """A list of predictions: the hidden state at `sources` should give `ids`.

    A list and not a shifted row, because one token may predict several: a prompt's last starts each answer.
    Each target's loss counts by its weight, and is reported under its group.
    """

    sources: Any
    ids: Any
    weights: Any
    groups: Any
    extras: Any = None
    """Further numbers for each target by name, such as an advantage. They become float32."""


class Example(NamedTuple):
    """Tokens that attend only to each other, `[length]` each, and at most `length` targets among them."""

    tokens: np.ndarray
    positions: np.ndarray
    branches: np.ndarray
    targets: Targets

    @classmethod
    def from_sequence(cls, tokens: np.ndarray, weights: np.ndarray, groups: np.ndarray) -> "Example":
        """`weights[i]` is the weight on predicting token `i`. Nothing predicts the first token."""
        predicted = np.flatnonzero(weights[1:]) + 1
        targets = Targets(predicted - 1, tokens[predicted], weights[predicted], groups[predicted])
        return cls(tokens, np.arange(len(tokens)), np.zeros_like(tokens), targets)


class MicroBatch(NamedTuple):
    """Packed rows, `[rows, row_tokens]` in every field.

    Segment 0 is padding. A row's targets come first in its target arrays, and the rest have weight 0.
    """

    tokens: Any
    positions: Any
    segments: Any
    branches: Any
    targets: Targets
    companions: Any = None
    """What each companion model gives for these rows, `[rows, …]`, by its name."""
    dropout_keys: Any = None
    """Each token's randomness, where a training pass drops anything."""

    @classmethod
    def empty(cls, rows: int, row_tokens: int, extras: Iterable[str] = ()) -> "MicroBatch":
        def zeros(dtype: type = np.int32) -> np.ndarray:
            return np.zeros((rows, row_tokens), dtype)

        targets = Targets(zeros(), zeros(), zeros(np.float32), zeros(), {name: zeros(np.float32) for name in extras})
        return cls(zeros(), zeros(), zeros(), zeros(), targets)
