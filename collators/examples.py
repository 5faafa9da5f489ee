"""The containers that carry tokens to the device: an example, a packed micro-batch, and one update's batch."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from horizonlm_base.pictures import Picture
from collators.order import Position


class Targets(NamedTuple):
    """A list of predictions: the hidden state at index `sources` should predict the token `ids`.

    It is a list and not a shifted row, because one token may predict several: a prompt's last token starts each of its
    answers. Each target's loss is scaled by its weight, and is reported under its group.
    """

    sources: Any
    ids: Any
    weights: Any
    groups: Any
    extras: Any = None
    """Further numbers for each target by name, such as an advantage. They become float32."""


class Example(NamedTuple):
    """Tokens that attend only to each other. Its arrays are `[length]`, and it has at most `length` targets.

    A token attends causally to branch 0 and to its own branch, so that several answers can share one prompt.
    """

    tokens: np.ndarray
    positions: np.ndarray
    branches: np.ndarray
    targets: Targets
    pictures: tuple[Picture, ...] = ()
    """The images that its first image tokens stand for. They are all on branch 0."""

    @classmethod
    def from_sequence(cls, tokens: np.ndarray, weights: np.ndarray, groups: np.ndarray) -> "Example":
        """Make a next-token example, where `weights[i]` is the weight on predicting token `i` (from 1 on)."""
        predicted = np.flatnonzero(weights[1:]) + 1
        targets = Targets(predicted - 1, tokens[predicted], weights[predicted], groups[predicted])
        return cls(tokens, np.arange(len(tokens)), np.zeros_like(tokens), targets)


class MicroBatch(NamedTuple):
    """Examples packed into rows. Every array is `[rows, row_tokens]`.

    Each example of a row has its own segment number, and segment 0 is padding. A row's targets come first in its target
    arrays, and the remaining entries have weight 0.
    """

    tokens: Any
    positions: Any
    segments: Any
    branches: Any
    targets: Targets
    companions: Any = None
    """The outputs of each companion model for these rows, `[rows, …]`, by the companion's name."""
    dropout_keys: Any = None
    """A random key for each token, if the training pass uses dropout."""
    pictures: Any = None
    """On the host, an array `[rows]` of lists that give the span and the pictures of each example that has any."""
    images: Any = None
    """On the devices, these take the place of `pictures`: the `ImageInputs` of a model with a vision tower."""

    def examples_with_pictures(self) -> Iterator[tuple[int, slice, tuple[Picture, ...]]]:
        """Yield the row, the span and the pictures of each."""
        for row, examples in enumerate(() if self.pictures is None else self.pictures):
            yield from ((row, span, pictures) for span, pictures in examples)

    @classmethod
    def empty(cls, rows: int, row_tokens: int, extras: Iterable[str] = ()) -> "MicroBatch":
        def zeros(dtype: type = np.int32) -> np.ndarray:
            return np.zeros((rows, row_tokens), dtype)

        targets = Targets(zeros(), zeros(), zeros(np.float32), zeros(), {name: zeros(np.float32) for name in extras})
        return cls(zeros(), zeros(), zeros(), zeros(), targets)


def pictures_in(batches: Iterable[MicroBatch]) -> Iterator[Picture]:
    return (picture for batch in batches for *_, pictures in batch.examples_with_pictures() for picture in pictures)


@dataclass
class UpdateBatch:
    """The data of one update: this host's micro-batches and notices, and the origins of all hosts' rows."""

    micro_batches: list[MicroBatch]
    origins: list[str]
    notices: Counter[str]
    """Counts of what happened to the rows, such as being cut or skipped, by the message that reports it."""
    position: Position
    """The data position once this update is done."""
    is_last: bool
    ends_epoch: bool
    beside: Sequence[Any] = ()
    """What the pipeline prepared besides the micro-batches, such as prompts for the model to answer."""
