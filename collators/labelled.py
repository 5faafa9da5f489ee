"""An answer with a true or false label, as a pair that lacks its other answer. A whole pair is one of each."""

from collections import Counter
from typing import Any

import numpy as np

from collators.chat.messages import Conversation
from collators.chat.pairs import is_pair, read_label, read_labelled
from collators.examples import Example
from collators.fields import Fields
from collators.preference import PairKeys, PreferenceCollator, pair_example
from configs.schema.data import Sizes

BASELINE = "baseline"
"""The targets' extra that an answer's log-ratio is compared with. It is 0 until an update source sets it."""

_NO_ANSWER = np.zeros(0, np.int32), np.zeros(0, bool)


class LabelledKeys(PairKeys):
    def sizes_of(self, example: Example) -> Sizes:
        """The prompt and the answers apart, since the baseline puts any row's answers under any prompt."""
        prompt = int(np.count_nonzero(example.branches == 0))
        return prompt, len(example.tokens) - prompt


class LabelledCollator(PreferenceCollator):
    Keys = LabelledKeys
    branch_names = "desirable", "undesirable"

    def _content(self, row: Fields) -> list[Conversation]:
        return super()._content(row) if is_pair(row) else self._ended_once([read_labelled(row)], row)

    def _examples(self, row: Fields, content: Any, notices: Counter[str]) -> list[Example]:
        prompt, answers = self._prompt_and_answers(row, content, notices)
        if not is_pair(row):
            answers = [*answers, _NO_ANSWER] if read_label(row) else [_NO_ANSWER, *answers]
        example = pair_example(prompt, answers)
        extras = {BASELINE: np.zeros_like(example.targets.weights)}
        return [example._replace(targets=example.targets._replace(extras=extras))]
