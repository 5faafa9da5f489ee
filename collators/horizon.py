"""Horizons to examples: each episode is rendered, cut, and weighted by whose tokens they are."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from collators.chat.encoder import ChatEncoder
from collators.chat.messages import COLUMN_FORMS, Conversation, find_conversation, lower_keys, read_conversation
from collators.chat.template import ChatTemplate
from collators.examples import Example
from collators.sources.base import BadRow, Record, Row, Source, blamed
from configs.errors import UserError
from configs.schema import CollatorConfig

ASSISTANT, AUXILIARY = 0, 1
"""The targets of episode `e` are in the groups `2 * e + ASSISTANT` and `2 * e + AUXILIARY`."""

CUT = "episodes were cut to data.collator.max_length"
NO_ANSWER = "episodes have no assistant token"
UNUSED_EPISODES = "episodes beyond data.collator.cluster_length were left out"

_EPISODE_COLUMN = re.compile(r"episode_(\d+)")
_EPISODES_CHECKED = 10_000


class HorizonCollator:
    def __init__(self, config: CollatorConfig, tokenizer: Any, aux_loss_weight: float) -> None:
        self.config, self.aux_loss_weight = config, aux_loss_weight
        self.template = ChatTemplate(tokenizer, config.template_date, str(config.tokenizer_url))
        self._encode = ChatEncoder(tokenizer)

    def __call__(self, records: Sequence[Record], notices: Counter[str]) -> list[Example]:
        """One horizon's examples, from one row of episodes or up to `cluster_length` plain conversations."""
        examples: list[Example] = []
        for record in records:
            with blamed(record.origin):
                for conversation in self._conversations(record.load(), notices):
                    if len(examples) == self.config.cluster_length:
                        raise BadRow("the data mixes horizons and plain conversations. Keep them in separate sources.")
                    examples.append(self._example(conversation, len(examples), notices))
        return examples

    def inspect(self, source: Source, label: str) -> int:
        """Check the start of a source before anything is compiled, and give the records that make one horizon."""
        first = next(iter(source), None)
        if first is None:
            raise UserError(f"{label} has no rows. Check the data set's path and split.")
        with blamed(first.origin):
            episodes_in_a_record = self.config.cluster_length if _episode_columns(lower_keys(first.load())) else 1
        notices: Counter[str] = Counter()
        seen, has_answer = 0, False
        for record in itertools.islice(source, max(1, _EPISODES_CHECKED // episodes_in_a_record)):
            with blamed(record.origin):
                for conversation in self._conversations(record.load(), notices):
                    seen += 1
                    if not has_answer:
                        self._example(conversation, 0, notices)
                        has_answer = notices[NO_ANSWER] < seen
        if not has_answer:
            cause = "Each conversation needs a message with the role `assistant`."
            if notices[CUT]:
                cause = f"Raise data.collator.max_length: {notices[CUT]} were cut at {self.config.max_length} tokens."
            raise UserError(f"There is no assistant token in the first {seen} episodes of {label}. {cause}")
        return self.config.cluster_length // episodes_in_a_record

    def _conversations(self, raw: Row, notices: Counter[str]) -> list[Conversation]:
        row, wanted = lower_keys(raw), self.config.cluster_length
        if not (columns := _episode_columns(row)):
            if (conversation := find_conversation(row)) is None:
                raise BadRow(
                    f"a column is missing or null: found {', '.join(row) or 'none'}. "
                    f"A row needs `episode_00`, `episode_01`, …, or {COLUMN_FORMS}."
                )
            return [conversation]
        # Older data sets count from `episode_1`, without padding.
        first, spelling = (1, "episode_{}") if 0 not in columns and "episode_1" in row else (0, "episode_{:02d}")
        numbers = range(first, first + wanted)
        if missing := [number for number in numbers if number not in columns]:
            raise BadRow(
                f"the column {spelling.format(missing[0])} is missing or null. The row has {len(columns)} episodes, "
                f"and data.collator.cluster_length is {wanted}; lower that, or complete the row."
            )
        if len(columns) > wanted:
            notices[UNUSED_EPISODES] += len(columns) - wanted
        return [read_conversation(row[columns[number]], row, columns[number]) for number in numbers]

    def _example(self, conversation: Conversation, episode: int, notices: Counter[str]) -> Example:
        tokens, is_assistant = self._encode(self.template.render(conversation, notices))
        if len(tokens) > self.config.max_length:
            notices[CUT] += 1
            tokens, is_assistant = tokens[: self.config.max_length], is_assistant[: self.config.max_length]
        if not is_assistant[1:].any():
            notices[NO_ANSWER] += 1
        weights = np.where(is_assistant, 1.0, self.aux_loss_weight)
        return Example.from_sequence(tokens, weights, 2 * episode + np.where(is_assistant, ASSISTANT, AUXILIARY))


def _episode_columns(row: Row) -> dict[int, str]:
    return {int(match[1]): name for name in row if (match := _EPISODE_COLUMN.fullmatch(name))}
