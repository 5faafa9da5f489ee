"""Pairs for a reward model. The texts' common start is computed once, and each text has one target, at its end."""

import math
from collections import Counter
from typing import Any

import numpy as np
from pydantic import Field

from collators.chat.messages import Conversation
from collators.chat.template import NOT_AS_SERVED, Rendering
from collators.examples import Example, Targets
from collators.lengths import refuse_past_context
from collators.parsing import Fields
from collators.preference import IDENTICAL, PairCollator, branched_example
from collators.sources.base import BadRow
from configs.schema import CollatorConfig

NO_TOKEN = -1
"""A target with this id predicts no token. The reward is read at its source position."""
MARGIN = "margin"
TOO_LONG = "pairs were dropped, since a text is over data.collator.max_length"


class RewardPairKeys(CollatorConfig):
    max_length: int | None = Field(default=None, ge=2)
    """A pair is dropped if its prompt with one answer has more tokens than this. It cannot be cut, since a reward is
    read at a text's end."""

    @property
    def longest_allowed(self) -> int:
        """A pair's two texts may share nothing."""
        return 2 * self.length_limit


class RewardCollator(PairCollator):
    Keys = RewardPairKeys
    config: RewardPairKeys

    def __init__(self, config: RewardPairKeys, tokenizer: Any) -> None:
        super().__init__(config, tokenizer)
        self._pad: int | None = tokenizer.pad_token_id

    def _content(self, row: Fields) -> list[Conversation]:
        _read_margin(row)  # A column counts as used only if it is looked up here.
        return super()._content(row)

    def _render_pair(self, pair: list[Conversation], notices: Counter[str]) -> list[Rendering]:
        """A reward model scores whole conversations, so it does not matter how a server would prompt for an answer."""
        assert self.template is not None
        pending = Counter[str]()
        renderings = [self.template.render(conversation, pending) for conversation in pair]
        notices.update({notice: count for notice, count in pending.items() if notice not in NOT_AS_SERVED})
        return renderings

    def _examples(self, row: Fields, content: Any, notices: Counter[str]) -> list[Example]:
        texts = [tokens for tokens, _ in self._tokenize(content, row, notices)]
        refuse_past_context(longest := max(map(len, texts)), self.config, "the prompt with its answer")
        if longest > self.config.length_limit:
            notices[TOO_LONG] += 1
            return []
        chosen, rejected = (strip_padding(tokens, self._pad) for tokens in texts)
        if np.array_equal(chosen, rejected):
            notices[IDENTICAL] += 1
        most = min(len(chosen), len(rejected)) - 1  # Each text keeps its last token on its own branch.
        shared = int(np.append(chosen[:most] != rejected[:most], True).argmax())
        rests = [(tokens[shared:], np.zeros(len(tokens) - shared, bool)) for tokens in (chosen, rejected)]
        example = branched_example(chosen[:shared], rests)
        ends, margins = np.array([len(chosen), len(example.tokens)]) - 1, np.full(2, _read_margin(row))
        targets = Targets(ends, np.full(2, NO_TOKEN), np.ones(2, np.float32), np.arange(2), {MARGIN: margins})
        return [example._replace(targets=targets)]


def strip_padding(tokens: np.ndarray, pad: int | None) -> np.ndarray:
    """transformers reads a reward at the last token that is not the pad token, which may also be the end token."""
    return tokens[: np.flatnonzero(tokens != pad).max(initial=0) + 1]


def _read_margin(row: Fields) -> float:
    given = row.get(MARGIN, "")
    try:
        margin = float(str(given).strip() or 0)  # In a CSV file it is text, and an empty cell means 0.
    except ValueError:
        margin = math.nan
    if not abs(margin) <= float(np.finfo(np.float32).max):
        raise BadRow(f"`{MARGIN}` is {given!r:.80}. It must be a finite number, or be left out.")
    return margin
