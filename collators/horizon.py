"""Rows for the horizon objective. Each episode becomes an example, whose tokens are weighted by their speaker."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from pydantic import PositiveInt

from horizonlm_base.errors import UserError
from collators.chat.encoder import ChatEncoder
from collators.chat.messages import Conversation, find_conversations, read_conversation
from collators.chat.template import template_of
from collators.chat.turns import shared_length
from collators.examples import Example
from collators.lengths import refuse_past_context
from collators.parsing import Fields, parse_row
from collators.rows import CONVERSATION_COLUMNS, RowGuard, lower_keys, missing_columns
from collators.sources.base import BadRow, Record, Row, Source
from collators.unused import UnusedInputs
from configs.schema import CollatorConfig
from configs.schema.data import Sizes

ASSISTANT, AUXILIARY = 0, 1
"""The targets of episode `e` are in the groups `2 * e + ASSISTANT` and `2 * e + AUXILIARY`."""

CUT = "episodes were cut to data.collator.max_length"
NO_ANSWER = "episodes have no assistant token"
UNUSED_EPISODES = "episodes beyond data.collator.cluster_length were left out"

_EPISODE_COLUMN = re.compile(r"episode_(\d+)")
_EPISODES_CHECKED, _TOKENS_CHECKED, _PLAIN_EPISODES = 10_000, 1_000_000, 8


class EpisodeKeys(CollatorConfig):
    cluster_length: PositiveInt | None = None
    """One row, called a horizon, has this many conversations, called episodes. By default it has all of the row's
    `episode_*` columns, or 8 plain conversations."""

    @property
    def follows_data(self) -> bool:
        return self.is_length_open or self.cluster_length is None

    def sizes_of(self, example: Example) -> Sizes:
        """The sizes are the length of an episode and the number of episodes."""
        length = len(example.tokens) if self.is_length_open else self.length_limit
        return length, self.cluster_length or int(example.targets.groups.max(initial=0)) // 2 + 1

    def with_margin(self, sizes: Sizes) -> Sizes:
        return super().with_margin(sizes[:1]) + sizes[1:]

    def tokens_for(self, sizes: Sizes) -> int:
        return sizes[0]

    @property
    def examples_in_a_row(self) -> int:
        return self.cluster_length or (self.sizes[1] if self.sizes else _PLAIN_EPISODES)

    def describe_rows(self, count: int) -> str:
        episodes = self.examples_in_a_row
        return f"{count:,} x {episodes} episodes" if episodes > 1 else super().describe_rows(count)


class HorizonCollator:
    Keys = EpisodeKeys

    def __init__(self, config: EpisodeKeys, tokenizer: Any, aux_loss_weight: float) -> None:
        self.config, self.aux_loss_weight = config, aux_loss_weight
        self.unused_inputs = UnusedInputs()
        self.template = template_of(tokenizer, config)
        self._encode = ChatEncoder(tokenizer)

    def __call__(self, records: Sequence[Record], notices: Counter[str]) -> list[Example]:
        """Make one horizon's examples from one row of episodes or up to `cluster_length` plain conversations."""
        examples: list[Example] = []
        episodes, most = 0, self.config.cluster_length or (_PLAIN_EPISODES if len(records) > 1 else math.inf)
        for record in records:
            with RowGuard(self.config).around(record, notices) as pending:
                conversations = self._read(record, pending)
                if episodes + len(conversations) > most:
                    raise BadRow("the data mixes horizons and plain conversations. Keep them in separate sources.")
                by_episode = [self._examples(each, n, pending) for n, each in enumerate(conversations, episodes)]
                examples += itertools.chain(*by_episode)
                episodes += len(conversations)
        return examples

    def inspect(self, source: Source, label: str) -> int:
        """Check the start of a source before anything is compiled, and return how many records make one horizon."""
        guard, notices = RowGuard(self.config), Counter[str]()
        seen, tokens, has_answer, has_episodes = 0, 0, False, False
        for record in itertools.islice(source, _EPISODES_CHECKED):
            with guard.around(record, notices) as pending:
                conversations = self._read(record, pending)
                self.unused_inputs.collect(pending, label)
                for conversation in conversations if tokens < _TOKENS_CHECKED or not has_answer else ():
                    for example in self._examples(conversation, 0, pending):
                        tokens += len(example.tokens)
                        has_answer = has_answer or ASSISTANT in example.targets.groups
                has_episodes = has_episodes if seen else bool(_episode_columns(lower_keys(record.load())))
                seen += len(conversations)
            if seen >= _EPISODES_CHECKED:
                break
        guard.report(label, any_is_good=seen > 0)
        if not has_answer:
            cause = "Each conversation needs a message with the role `assistant`."
            if notices[CUT]:
                cause = f"Raise data.collator.max_length: {notices[CUT]} were cut at {self.config.max_length} tokens."
            raise UserError(f"There is no assistant token in the first {seen} episodes of {label}. {cause}")
        return 1 if has_episodes else self.config.cluster_length or _PLAIN_EPISODES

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
            return list(map(self.template.applied_once, conversations))
        # Older data sets count from `episode_1`, without padding.
        first, spelling = (1, "episode_{}") if 0 not in columns and "episode_1" in row else (0, "episode_{:02d}")
        numbers = range(first, first + wanted) if wanted else sorted(columns)
        if missing := [number for number in numbers if number not in columns]:
            raise BadRow(
                f"the column {spelling.format(missing[0])} is missing or null. The row has {len(columns)} episodes, "
                f"and data.collator.cluster_length is {wanted}; lower that, or complete the row."
            )
        row.taken.update(columns.values())  # The episodes that are left out get a notice of their own.
        return [read_conversation(row[columns[number]], row, columns[number]) for number in numbers]

    def _examples(self, conversation: Conversation, episode: int, notices: Counter[str]) -> list[Example]:
        """Make one example, or one for each answer if the template needs that. A shared start carries loss once."""
        if any(message["role"] == "assistant" and message.get("weight") == 0 for message in conversation.messages):
            raise BadRow("a message has a `weight`, and this objective weighs all answers alike. Remove the field.")
        examples, limit, before = list[Example](), self.config.length_limit, np.zeros(0, np.int32)
        for tokens, is_assistant in map(self._encode, self.template.render_as_served(conversation, notices)):
            refuse_past_context(len(tokens), self.config, "an episode")
            if len(tokens) > limit:
                notices[CUT] += 1
                tokens, is_assistant = tokens[:limit], is_assistant[:limit]
            if not is_assistant[1:].any():
                notices[NO_ANSWER] += 1
            is_new = np.arange(len(tokens)) >= shared_length(before, tokens)
            weights = np.where(is_assistant, 1.0, self.aux_loss_weight * is_new)
            groups = 2 * episode + np.where(is_assistant, ASSISTANT, AUXILIARY)
            examples.append(Example.from_sequence(tokens, weights, groups))
            before = tokens
        return examples


def _episode_columns(row: Row) -> dict[int, str]:
    return {int(match[1]): name for name in row if (match := _EPISODE_COLUMN.fullmatch(name))}
