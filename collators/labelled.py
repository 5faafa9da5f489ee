"""KTO's rows. An answer with a true or false label becomes a pair whose other answer is empty."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from collators.chat.flags import parse_bool, verdict_columns
from collators.chat.messages import Conversation, find_conversations
from collators.examples import Example
from collators.parsing import Fields
from collators.preference import PAIR_COLUMNS, PairKeys, PreferenceCollator, branched_example, is_pair
from collators.rows import HIDDEN, missing_columns
from collators.sources.base import BadRow, Record
from configs.schema.data import Sizes

BASELINE = "baseline"
"""This entry of `Targets.extras` holds the KL baseline. It is 0 until the trainer's update source sets it."""

_LABELLED_COLUMNS = f"`prompt`, `completion` and a true or false `label`; `messages` and such a `label`; {PAIR_COLUMNS}"
_LABELS = ("label", "kto_tag", f"{HIDDEN}label")
"""`kto_tag` is LLaMA-Factory's name. The last is `label` once `data.dataset.columns` has hidden it."""
_SHORT_LABELS = dict.fromkeys(("y", "t", "ja", "oui", "sí", "sim", "是", "👍", "✓", "✔", "✅"), True)
_SHORT_LABELS |= dict.fromkeys(("n", "f", "nein", "nee", "non", "não", "否", "👎", "✗", "✘", "❌"), False)
"""These are verdicts only where a label is expected. In other data, `F` or `ja` may name a class."""
_NO_ANSWER = np.zeros(0, np.int32), np.zeros(0, bool)


class LabelledKeys(PairKeys):
    def sizes_of(self, example: Example) -> Sizes:
        """Measure the prompt and the answers apart, since the baseline puts any row's answers under any prompt."""
        prompt = int(np.count_nonzero(example.branches == 0))
        return prompt, len(example.tokens) - prompt


class LabelledCollator(PreferenceCollator):
    Keys = LabelledKeys
    branch_names = "desirable", "undesirable"

    def _content(self, row: Fields) -> list[Conversation]:
        return super()._content(row) if is_pair(row) else self._ended_once([_read_conversation(row)], row)

    def _examples(self, row: Fields, content: Any, notices: Counter[str]) -> list[Example]:
        prompt, answers = self._prompt_and_answers(row, content, notices)
        if not answers:
            return []
        if not is_pair(row):
            answers = [*answers, _NO_ANSWER] if _read_label(row) else [_NO_ANSWER, *answers]
        example = branched_example(prompt, answers)
        extras = {BASELINE: np.zeros_like(example.targets.weights)}
        return [example._replace(targets=example.targets._replace(extras=extras), pictures=row.pictures)]


def _read_conversation(row: Fields) -> Conversation:
    """Parse a labelled row. If it marks no completion, the answer is what follows the user's last message."""
    _read_label(row)
    # The label is hidden from the parser, which would refuse an answer that is marked as bad.
    if not (conversations := find_conversations(row.overlaid(dict.fromkeys([*_LABELS, *verdict_columns(row)])))):
        raise missing_columns(row, _LABELLED_COLUMNS)
    if len(conversations) > 1:
        raise BadRow("the row has several `instances` and one label. Give each a row of its own.")
    (conversation,) = conversations
    roles, start = [message["role"] for message in conversation.messages], conversation.completion_start
    if start is None:
        start = max((number + 1 for number, role in enumerate(roles) if role == "user"), default=0)
    if start == len(roles):
        raise BadRow("the conversation ends with the user, so it has no answer to go with the label. Add one.")
    if conversation.completion_start is not None and roles[start] != "assistant":
        raise BadRow(
            f"the completion starts with a message of the {roles[start]}, and must start with the assistant's. If it "
            "is the whole conversation, set 'data.dataset.columns={messages:completion}'."
        )
    return conversation._replace(completion_start=start)


def _read_label(row: Fields) -> bool:
    """Tell whether the row's one answer is desirable."""
    if (column := next((name for name in _LABELS if name in row), None)) is None:
        raise missing_columns(row, _LABELLED_COLUMNS)
    word = str(row[column]).strip().lower().removesuffix("\N{VARIATION SELECTOR-16}")
    if (is_desirable := _SHORT_LABELS.get(word, parse_bool(row[column]))) is None:
        raise BadRow(
            f"`{column.removeprefix(HIDDEN)}` is {row[column]!r:.80}. It must be true or 1 or yes for a desirable "
            "answer, and false or 0 or no for an undesirable one."
        )
    return is_desirable


def mismatched_examples(
    examples_of: Callable[[Sequence[Record], Counter[str]], list[Example]],
    records: Sequence[Record],
    share: slice,
    max_length: int,
) -> list[Example]:
    """For the KL baseline, put the previous row's answers under each prompt of this host's `share` of an update.

    The previous row may be another host's. The last row comes before the first, and skipped rows are passed over.
    """
    count = len(records)

    @functools.cache
    def examples_at(row: int) -> list[Example]:
        return examples_of([records[row]], Counter())  # Its notices are counted where it is trained on.

    def previous(row: int) -> Example:
        return next(each for back in range(1, count + 1) for each in examples_at((row - back) % count))

    rows = range(count)[share]
    mismatched = (_with_answers_of(each, previous(row), max_length) for row in rows for each in examples_at(row))
    return list(filter(None, mismatched))


def _with_answers_of(example: Example, other: Example, max_length: int) -> Example | None:
    """Put the answers of `other` under the prompt of `example`, which loses its start if `max_length` requires it.

    A prompt with images cannot, so it then gives no example.
    """
    start = np.count_nonzero(other.branches == 0)
    answer_length = other.positions.max() + 1 - start
    prompt = example.tokens[example.branches == 0][answer_length - max_length :]
    if example.pictures and len(prompt) < np.count_nonzero(example.branches == 0):
        return None
    shift = len(prompt) - start
    return Example(
        np.concatenate([prompt, other.tokens[start:]]),
        np.concatenate([np.arange(len(prompt)), other.positions[start:] + shift]),
        np.concatenate([np.zeros_like(prompt), other.branches[start:]]),
        other.targets._replace(sources=other.targets.sources + shift),
        example.pictures,
    )
