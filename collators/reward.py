"""A preference pair for a reward model: what both texts start with, then the rest of each, with a target at its end."""

import math
from collections import Counter
from typing import Any

import numpy as np
from pydantic import Field

from collators.chat.messages import Conversation
from collators.chat.template import NOT_AS_SERVED, Rendering
from collators.examples import Example, Targets
from collators.fields import Fields
from collators.lengths import refuse_past_context
from collators.preference import IDENTICAL, PreferenceCollator, pair_example
from collators.sources.base import BadRow
from configs.schema import CollatorConfig

NO_TOKEN = -1
"""The id of a target that predicts no token: a reward is read at its source."""
MARGIN = "margin"
TOO_LONG = "pairs were dropped, since a text is over data.collator.max_length"


class RewardPairKeys(CollatorConfig):
    max_length: int | None = Field(default=None, ge=2)
    """The most tokens in a prompt with one answer. A pair over a limit that you set is dropped, since a reward is read
    at a text's end."""

    @property
    def longest_allowed(self) -> int:
        """A pair's two texts may share nothing."""
        return 2 * self.length_limit


class RewardCollator(PreferenceCollator):
    Keys: Any = RewardPairKeys

    def __init__(self, config: RewardPairKeys, tokenizer: Any) -> None:
        super().__init__(config, tokenizer)
        self._pad: int | None = tokenizer.pad_token_id

    def _content(self, row: Fields) -> list[Conversation]:
        _read_margin(row)  # a column counts as read only if it is looked up here
        return super()._content(row)

    def _render_pair(self, pair: list[Conversation], notices: Counter[str]) -> list[Rendering]:
        """A reward model is served whole conversations."""
        assert self.template is not None
        own = Counter[str]()
        renderings = [self.template.render(conversation, own) for conversation in pair]
        notices.update({notice: count for notice, count in own.items() if notice not in NOT_AS_SERVED})
        return renderings

    def _examples(self, row: Fields, content: Any, notices: Counter[str]) -> list[Example]:
        texts = [tokens for tokens, _ in self._tokenise(content, row, notices)]
        refuse_past_context(longest := max(map(len, texts)), self.config, "the prompt with its answer")
        if longest > self.config.length_limit:
            notices[TOO_LONG] += 1
            return []
        chosen, rejected = (up_to_reward(tokens, self._pad) for tokens in texts)
        if np.array_equal(chosen, rejected):
            notices[IDENTICAL] += 1
        most = min(len(chosen), len(rejected)) - 1  # each text keeps a last token of its own
        shared = int(np.append(chosen[:most] != rejected[:most], True).argmax())
        rests = [(tokens[shared:], np.zeros(len(tokens) - shared, bool)) for tokens in (chosen, rejected)]
        example = pair_example(chosen[:shared], rests)
        ends, margins = np.array([len(chosen), len(example.tokens)]) - 1, np.full(2, _read_margin(row))
        targets = Targets(ends, np.full(2, NO_TOKEN), np.ones(2, np.float32), np.arange(2), {MARGIN: margins})
        return [example._replace(targets=targets)]


def up_to_reward(tokens: np.ndarray, pad: int | None) -> np.ndarray:
    """transformers reads a reward at the last token that is not the pad token, which may also be the end token."""
    return tokens[: np.flatnonzero(tokens != pad).max(initial=0) + 1]


def _read_margin(row: Fields) -> float:
    given = row.get(MARGIN, "")
    try:
        margin = float(str(given).strip() or 0)  # in a CSV file it is text, and an empty cell is no margin
    except ValueError:
        margin = math.nan
    if not abs(margin) <= float(np.finfo(np.float32).max):
        raise BadRow(f"`{MARGIN}` is {given!r:.80}. It must be a finite number, or be left out.")
    return margin
