"""Horizons to examples: each episode is rendered, cut, and weighted by whose tokens they are."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from pydantic import PositiveInt

from horizonlm_base.errors import UserError
from collators.account import Account
from collators.chat.encoder import ChatEncoder
from collators.chat.messages import Conversation, find_conversations, read_conversation
from collators.chat.template import ChatTemplate
from collators.examples import Example
from collators.fields import Fields, parse_row
from collators.rows import CONVERSATION_COLUMNS, RowGuard, missing_columns
from collators.sources.base import BadRow, Record, Row, Source
from configs.schema import CollatorConfig

ASSISTANT, AUXILIARY = 0, 1
"""The targets of episode `e` are in the groups `2 * e + ASSISTANT` and `2 * e + AUXILIARY`."""

CUT = "episodes were cut to data.collator.max_length"
NO_ANSWER = "episodes have no assistant token"
UNUSED_EPISODES = "episodes beyond data.collator.cluster_length were left out"

_EPISODE_COLUMN = re.compile(r"episode_(\d+)")
_EPISODES_CHECKED = 10_000


class EpisodeKeys(CollatorConfig):
    cluster_length: PositiveInt = 1
    """The conversations, called episodes, in one row, which is called a horizon."""

    @property
    def examples_in_a_row(self) -> int:
        return self.cluster_length

    def describe_rows(self, count: int) -> str:
        return (
            f"{count:,} x {self.cluster_length} episodes" if self.cluster_length > 1 else super().describe_rows(count)
        )


class HorizonCollator:
    Keys = EpisodeKeys

    def __init__(self, config: EpisodeKeys, tokenizer: Any, aux_loss_weight: float) -> None:
        self.config, self.aux_loss_weight = config, aux_loss_weight
        self.account = Account()
        origin = str(config.chat_template or config.tokenizer_url)
        self.template = ChatTemplate(tokenizer, config.template_date, origin, config.template_arguments)
        self._encode = ChatEncoder(tokenizer)

    def __call__(self, records: Sequence[Record], notices: Counter[str]) -> list[Example]:
        """One horizon's examples, from one row of episodes or up to `cluster_length` plain conversations."""
        examples: list[Example] = []
        for record in records:
            with RowGuard(self.config).around(record, notices) as own:
                conversations = self._read(record, own)
                if len(examples) + len(conversations) > self.config.cluster_length:
                    raise BadRow("the data mixes horizons and plain conversations. Keep them in separate sources.")
                examples += [self._example(each, n, own) for n, each in enumerate(conversations, len(examples))]
        return examples

    def inspect(self, source: Source, label: str) -> int:
        """Check the start of a source before anything is compiled, and give the records that make one horizon."""
        guard, notices = RowGuard(self.config), Counter[str]()
        seen, has_answer, episodes_in_a_record = 0, False, 0
        for record in itertools.islice(source, _EPISODES_CHECKED):
            with guard.around(record, notices) as own:
                conversations = self._read(record, own)
                self.account.take(own, label, record.origin)
                has_answer = has_answer or any(self._has_answer(each, own) for each in conversations)
                seen, episodes_in_a_record = seen + len(conversations), episodes_in_a_record or len(conversations)
            if seen >= _EPISODES_CHECKED:
                break
        guard.report(label, any_is_good=seen > 0)
        if not has_answer:
            cause = "Each conversation needs a message with the role `assistant`."
            if notices[CUT]:
                cause = f"Raise data.collator.max_length: {notices[CUT]} were cut at {self.config.max_length} tokens."
            raise UserError(f"There is no assistant token in the first {seen} episodes of {label}. {cause}")
        return self.config.cluster_length // episodes_in_a_record

    def _has_answer(self, conversation: Conversation, notices: Counter[str]) -> bool:
        return ASSISTANT in self._example(conversation, 0, notices).targets.groups

    def _read(self, record: Record, notices: Counter[str]) -> list[Conversation]:
        row, conversations = parse_row(record, self._conversations, self.template.renders, notices)
        if (unused := len(_episode_columns(row)) - len(conversations)) > 0:
            notices[UNUSED_EPISODES] += unused
        return conversations

    def _conversations(self, row: Fields) -> list[Conversation]:
        wanted = self.config.cluster_length
        if not (columns := _episode_columns(row)):
            if not (conversations := find_conversations(row)):
                raise missing_columns(row, f"`episode_00`, `episode_01`, …; {CONVERSATION_COLUMNS}")
            if len(conversations) > 1:
                raise BadRow("a plain row makes one episode, and this has several `instances`. Give each its own row.")
            return list(map(self.template.applied_once, conversations)) if row.is_mended else conversations
        # Older data sets count from `episode_1`, without padding.
        first, spelling = (1, "episode_{}") if 0 not in columns and "episode_1" in row else (0, "episode_{:02d}")
        numbers = range(first, first + wanted)
        if missing := [number for number in numbers if number not in columns]:
            raise BadRow(
                f"the column {spelling.format(missing[0])} is missing or null. The row has {len(columns)} episodes, "
                f"and data.collator.cluster_length is {wanted}; lower that, or complete the row."
            )
        row.taken.update(columns.values())  # those left out are counted
        return [read_conversation(row[columns[number]], row, columns[number]) for number in numbers]

    def _example(self, conversation: Conversation, episode: int, notices: Counter[str]) -> Example:
        if any(message["role"] == "assistant" and message.get("weight") == 0 for message in conversation.messages):
            raise BadRow("a message has a `weight`, and this objective weighs all answers alike. Remove the field.")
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
