"""Making a sequence fit `max_length`."""

from collections import Counter

import numpy as np

from collators.sources.base import BadRow
from configs.schema import CollatorConfig

KEPT_START = "examples were cut to data.collator.max_length, keeping their start"
KEPT_END = "examples were cut to data.collator.max_length, keeping their end"
LOST_TARGETS = "target tokens were cut off"
DROPPED = "examples were dropped for being longer than data.collator.max_length"
SPLIT = "examples were split into sequences of data.collator.max_length"
NO_TARGET = "examples were left out because they have no target token"


def refuse_past_context(length: int, keys: CollatorConfig, what: str = "the example") -> None:
    """Only a limit that the user has set cuts or drops."""
    if keys.is_length_open and length > keys.length_limit:
        raise BadRow(
            f"{what} has {length:,} tokens, and the model's context is {keys.length_limit:,}. Set "
            "data.collator.max_length to cut or drop what is longer, or leave such rows out with "
            "data.collator.skip_bad_rows=true."
        )


def fit(is_target: np.ndarray, keys: CollatorConfig, overlong: str, notices: Counter[str]) -> list[slice]:
    """The stretches to train on. Each has a target after its first token, which nothing predicts."""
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
            # Each starts with the last token of the one before, so every token is still predicted, and only once.
            parts = [slice(start, start + max_length) for start in range(0, length - 1, max_length - 1)]
        else:
            notices[KEPT_START if overlong == "keep_start" else KEPT_END] += 1
            parts = [slice(0, max_length) if overlong == "keep_start" else slice(length - max_length, length)]
            if lost := targets - int(is_target[parts[0]][1:].sum()):
                notices[LOST_TARGETS] += lost
    if not (parts := [part for part in parts if is_target[part][1:].any()]):
        notices[NO_TARGET] += 1
    return parts
