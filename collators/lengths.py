"""Example lengths: fitting a sequence to `max_length`, or else sizing the compiled programs to fit the data."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from collators.sources.base import BadRow
from configs.schema import CollatorConfig
from configs.schema.data import Sizes

KEPT_START = "examples were cut to data.collator.max_length, keeping their start"
KEPT_END = "examples were cut to data.collator.max_length, keeping their end"
LOST_TARGETS = "target tokens were cut off"
DROPPED = "examples were dropped for being longer than data.collator.max_length"
CUT_IMAGE = "examples were dropped, since a limit on their length would cut an image"
SPLIT = "examples were split into sequences of data.collator.max_length"
NO_TARGET = "examples were left out because they have no target token"

_ROWS_MEASURED, _TOKENS_MEASURED = 5000, 4_000_000


def refuse_past_context(length: int, keys: CollatorConfig, what: str = "the example") -> None:
    """Refuse an example that passes the model's context, unless the user has set a limit that cuts or drops it."""
    if keys.is_length_open and length > keys.length_limit:
        raise BadRow(
            f"{what} has {length:,} tokens, and the model's context is {keys.length_limit:,}. Set "
            "data.collator.max_length to cut or drop what is longer, or leave such rows out with "
            "data.collator.skip_bad_rows=true."
        )


def fit(is_target: np.ndarray, keys: CollatorConfig, overlong: str, notices: Counter[str]) -> list[slice]:
    """Return the slices of a sequence to train on, as `overlong` asks. Each has a target after its first token."""
    length, targets, max_length = len(is_target), int(is_target[1:].sum()), keys.length_limit
    parts = [slice(0, length)]
    if length > max_length and targets:
        if overlong == "auto" and not is_target[1:].all():
            refuse_past_context(length, keys)
        if overlong == "auto":
            overlong = "split" if is_target[1:].all() else "keep_start" if is_target[1:max_length].any() else "keep_end"
        if overlong == "drop":
            notices[DROPPED] += 1
            return []
        if overlong == "split":
            notices[SPLIT] += 1
            # Each part starts with the last token of the one before, so every token is predicted exactly once.
            parts = [slice(start, start + max_length) for start in range(0, length - 1, max_length - 1)]
        else:
            notices[KEPT_START if overlong == "keep_start" else KEPT_END] += 1
            parts = [slice(0, max_length) if overlong == "keep_start" else slice(length - max_length, length)]
            if lost := targets - int(is_target[parts[0]][1:].sum()):
                notices[LOST_TARGETS] += lost
    if not (parts := [part for part in parts if is_target[part][1:].any()]):
        notices[NO_TARGET] += 1
    return parts


class LargerRow(Exception):
    """A row does not fit the compiled programs. The run saves, and goes on with larger ones."""

    @property
    def sizes(self) -> Sizes:
        return tuple(self.args[0])


def largest(every: Iterable[Sequence[int]]) -> Sizes:
    """Return the element-wise maximum of the sizes, ignoring empty ones."""
    return tuple(map(max, zip(*filter(None, every), strict=True)))


def refuse_larger(keys: CollatorConfig, examples: Sequence[Any]) -> None:
    """Raise `LargerRow` if an example exceeds the sizes that the programs were compiled for."""
    if (sizes := largest([keys.sizes, *map(keys.sizes_of, examples)])) != keys.sizes:
        raise LargerRow(sizes)


def measure(keys: CollatorConfig, rows: Iterable[Sequence[Any]], is_limited: bool = True) -> tuple[Sizes, bool]:
    """Return the largest sizes among the examples of the first rows, and whether all rows were measured."""
    sizes, tokens = Sizes(), 0
    for number, examples in enumerate(rows):
        if is_limited and (number == _ROWS_MEASURED or tokens > _TOKENS_MEASURED):
            return sizes, False
        sizes = largest([sizes, *map(keys.sizes_of, examples)])
        tokens += sum(len(example.tokens) for example in examples)
    return sizes, True
