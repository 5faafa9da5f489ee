"""Rows as prompts for the model to answer, and a prompt with its answers as examples."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from pydantic import Field, PositiveInt, model_validator

from collators.chat.messages import (
    ARGUMENTS,
    Conversation,
    Message,
    find_conversations,
    instances_of,
    instruction_text,
    read_exchange,
    with_context,
)
from collators.chat.pairs import as_value
from collators.examples import Example
from collators.fields import Fields
from collators.lengths import refuse_past_context
from collators.packing import assign_rows
from collators.preference import pair_example
from collators.rows import HIDDEN, MESSAGE_LISTS, RowGuard, missing_columns, parsed
from collators.sft import NO_TEMPLATE, UNUSED_ARGUMENTS, SFTCollator
from collators.sources.base import BadRow, Record
from collators.unread import WORKINGS
from configs.schema import CollatorConfig

DROPPED = "prompts were dropped, since data.collator.max_length leaves them no room for max_completion_length"

_ALPACA = ("instruction", "input", "context", "history", "system", "tools", ARGUMENTS)
_REFERENCES = ("answer", "solution", "ground_truth", "completion", "output", "response")


class AnswerKeys(CollatorConfig):
    """For an objective in which the model answers prompts."""

    max_completion_length: PositiveInt = 512
    """The most tokens in a sampled answer. Under a `max_length`, a prompt that leaves it less room is dropped."""

    @property
    def length_limit(self) -> int:
        return self.max_length or max(super().length_limit, 2 * self.max_completion_length)


class PromptKeys(AnswerKeys):
    max_length: int | None = Field(default=None, ge=2)
    """The most tokens in a prompt with one answer. By default no prompt is dropped."""

    @model_validator(mode="after")
    def _check_a_prompt_fits(self) -> Self:
        if self.max_completion_length >= self.length_limit:
            raise ValueError(
                f"max_completion_length ({self.max_completion_length}) leaves a prompt no room in max_length "
                f"({self.max_length}). Lower the first, or raise the second"
            )
        return self


class Prompt(NamedTuple):
    tokens: list[int]
    content: str | list[Message]
    """Text or messages, as the row gives it."""
    columns: dict[str, Any]
    """The row's, under its own names."""
    references: dict[str | None, str]
    """The right answer, for each column that was asked for."""
    origin: str
    messages: list[Message] | None = None
    """What the chat template was given, if it was applied."""


class _Question(NamedTuple):
    conversation: Conversation
    """Without an answer."""
    content: str | list[Message]
    references: dict[str | None, str]


class PromptCollator(SFTCollator):
    """As an example, a prompt has no targets."""

    Keys = PromptKeys
    advice = "Raise data.collator.max_length."
    questions: tuple[str, ...] = ("prompt", "question", "problem", "instruction", *MESSAGE_LISTS, "input")
    """The first of these columns that a row has is its prompt."""

    def __init__(
        self, config: Any, tokenizer: Any, references: Sequence[str | None] = (), reads_all_columns: bool = False
    ) -> None:
        """`references` are the columns that hold a right answer, with `None` for the usual one."""
        super().__init__(config, tokenizer)
        self.tokenizer, self._references, self._reads_all_columns = tokenizer, references, reads_all_columns

    def prompts(self, records: Sequence[Record], notices: Counter[str]) -> list[Prompt]:
        guard, prompts = RowGuard(self.config), []
        for record in records:
            record = record._replace(load=functools.cache(record.load))  # it gives the prompt, and then the columns
            with guard.around(record, notices) as own:
                question: Any = self._read(record, own)[1]
                if tokens := self._tokens(question, own):
                    row = record.load()
                    # A column that another has displaced comes first, so that the other wins.
                    names = sorted(row, key=lambda name: not name.startswith(HIDDEN))
                    columns = {name.removeprefix(HIDDEN): row[name] for name in names}
                    conversation, content, references = question
                    messages = conversation.messages if self.template and not conversation.is_rendered else None
                    prompts.append(Prompt(tokens, content, columns, references, record.origin, messages))
        return prompts

    def _content(self, row: Fields) -> Any:
        if (column := next((name for name in self.questions if name in row), None)) is None:
            raise missing_columns(row, "`prompt`; `question`; `problem`; `instruction`; `messages`")
        if column == "instruction" and "instances" in row:
            row, *others = instances_of(row)
            if others:
                raise BadRow("a row is one prompt, and this has several `instances`. Give each its own row.")
        if column in MESSAGE_LISTS:
            given = parsed(row[column], column)
        else:
            given = instruction_text(row) if column == "instruction" else with_context(as_value(row[column]), row)
        if not (given.strip() if isinstance(given, str) else given != []):
            raise BadRow(f"`{column}` is empty, so there is nothing to answer. Give it text.")
        if column == "instruction" and parsed(row.get("history") or [], "`history`"):
            alpaca = Fields({name: row[name] for name in _ALPACA if name in row} | {"output": ""})
            conversation = find_conversations(alpaca)[0]
        else:
            conversation = read_exchange(given, "", row, column)
        if self.template:
            conversation = self.template.applied_once(conversation)
        messages, own_answer = conversation.messages[:-1], None
        if column in MESSAGE_LISTS and messages[-1]["role"] == "assistant":
            own_answer = messages.pop()["content"]
        if not messages or messages[-1]["role"] == "assistant":
            raise BadRow(f"`{column}` must end with a message for the assistant to answer. Correct the row.")
        row.spare.append(WORKINGS)
        row.taken |= set(row if self._reads_all_columns else () if self._references else _REFERENCES)
        references = {name: _reference(row, name, own_answer) for name in self._references}
        content = messages if isinstance(given, list) else str(given)
        return _Question(conversation._replace(messages=messages), content, references)

    def _examples(self, row: Fields, content: Any, notices: Counter[str]) -> list[Example]:
        tokens = np.array(self._tokens(content, notices), np.int32)
        return [Example.from_sequence(tokens, np.zeros(len(tokens)), np.zeros_like(tokens))] if len(tokens) else []

    def _tokens(self, question: _Question, notices: Counter[str]) -> list[int]:
        """None if the prompt is too long."""
        conversation = question.conversation
        if self.template:
            tokens = self._encode.ids(self.template.prompt(conversation))
        elif conversation.arguments:
            raise BadRow(UNUSED_ARGUMENTS)
        elif isinstance(question.content, str) and len(conversation.messages) == 1 and not conversation.tools:
            tokens = self._framed(self._encode.ids(question.content), ends=False)[0]
        else:
            raise BadRow(NO_TEMPLATE)
        if (length := len(tokens) + self.config.max_completion_length) > self.config.length_limit:
            refuse_past_context(
                length, self.config, "with data.collator.max_completion_length for its answer, the prompt"
            )
            notices[DROPPED] += 1
            return []
        return tokens.tolist()


def _reference(row: Fields, column: str | None, own_answer: str | None) -> str:
    names = [column.strip().lower()] if column else _REFERENCES
    # `columns` hides those of other forms of row, which here are just what is wanted.
    name = next((mark + name for mark in ("", HIDDEN) for name in names if mark + name in row), None)
    found = row[name] if name else None
    if isinstance(found, list) and found and isinstance(found[-1], dict):  # a completion as messages
        found = found[-1].get("content")
    if name is None and column is None:
        found = own_answer
    if not isinstance(found, str | int | float) or not str(found).strip():
        raise BadRow(
            f"the reward needs the right answer, as text or a number, in {' or '.join(f'`{n}`' for n in names[:2])}. "
            "The row has " + ", ".join(row)[:300] + ". Name the column as in {name: math, column: …}."
        )
    return str(found)


def group_examples(
    prompt: Sequence[int], answers: Sequence[Sequence[int]], extras: Sequence[Mapping[str, Any]], lane_tokens: int
) -> list[Example]:
    """The prompt once, with each answer on a branch. A group that does not fit a lane is cut into several such.

    `extras` has each answer's further numbers: one for all its tokens, or one for each.
    """
    examples = []
    for members in assign_rows(list(map(len, answers)), lane_tokens - len(prompt)):
        own = [(np.asarray(answers[member]), np.ones(len(answers[member]), bool)) for member in members]
        # An answer's last token predicts nothing. It stays only where there would be more targets than tokens.
        example = pair_example(np.asarray(prompt), own, keeps_last_tokens=len(members) > len(prompt))
        joined = {
            name: np.concatenate([np.broadcast_to(extras[member][name], len(answers[member])) for member in members])
            for name in extras[members[0]]
        }
        examples.append(example._replace(targets=example.targets._replace(extras=joined)))
    return examples
