"""Parsing rows as prompts for the model to answer, and turning a prompt with its completions into examples."""

import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self, cast

import numpy as np
from pydantic import Field, PositiveInt, model_validator

from horizonlm_base.pictures import Picture
from collators.chat.messages import (
    Conversation,
    Message,
    has_history,
    history_turns,
    instances_of,
    instruction_text,
    read_exchange,
    with_context,
)
from collators.chat.template import Rendering
from collators.examples import Example
from collators.lengths import refuse_past_context
from collators.packing import assign_rows
from collators.parsing import Fields
from collators.preference import branched_example, text_or_messages
from collators.rows import (
    HIDDEN,
    IMAGES,
    MESSAGE_LISTS,
    QUERIES,
    RowGuard,
    as_object,
    field_at,
    flattened,
    listed_columns,
    lower_keys,
    missing_columns,
    parsed,
)
from collators.sft import NO_TEMPLATE, UNUSED_ARGUMENTS, SFTCollator
from collators.sources.base import BadRow, Record, Row, VerbatimFloat
from collators.unused import REASONING_COLUMNS, texts_in
from configs.schema import CollatorConfig

DROPPED = "prompts were dropped, since data.collator.max_length leaves them no room for max_completion_length"

VERL_ANSWER = "reward_model.ground_truth"

_REFERENCE_COLUMNS = ("answer", "solution", "ground_truth", VERL_ANSWER, "completion", "output", "response")
_RL_COLUMNS = r"reward_model(\..*)?|extra_info\..*|source_prompt|generations?|verification_info"
"""verl's and open-r1's sets keep these beside a prompt: what a reward needs, and other models' answers."""
_WHOLE_NUMBER = re.compile(r"\A\s*(-?\d+)\.00?\s*\Z")
"""pandas and spreadsheets write 42 as `42.0` or `42.00`. `42.000` may be 42,000 with a decimal comma."""


class CompletionKeys(CollatorConfig):
    """The objectives that sample completions share this key."""

    max_completion_length: PositiveInt = 512
    """A sampled answer is cut at this many tokens. A prompt that leaves less room within `max_length` is dropped."""

    @property
    def length_limit(self) -> int:
        return self.max_length or max(super().length_limit, 2 * self.max_completion_length)


class PromptKeys(CompletionKeys):
    max_length: int | None = Field(default=None, ge=2)
    """A prompt with one answer may have this many tokens. By default no prompt is dropped."""

    @model_validator(mode="after")
    def _check_a_prompt_fits(self) -> Self:
        if self.max_completion_length >= self.length_limit:
            raise ValueError(
                f"max_completion_length ({self.max_completion_length}) leaves a prompt no room in max_length "
                f"({self.max_length}). Lower the first, or raise the second"
            )
        return self


class Prompt(NamedTuple):
    """A prompt is one row of the data, tokenized for the sampler, with what the rewards need of that row."""

    tokens: list[int]
    content: str | list[Message]
    """It is text or messages, whichever the row gives."""
    columns: dict[str, Any]
    """These are all of the row's columns, under their original names."""
    references: dict[str | None, str]
    """Each column that a reward asked for maps to its right answer. `None` stands for the default column."""
    origin: str
    messages: list[Message] | None = None
    """The chat template was given these, if it was applied. The prefill is not among them."""
    prefill: str = ""
    """If the prompt ends with the start of an answer, this is that text."""
    template_arguments: dict[str, Any] | None = None
    """The row has these of its own."""
    pictures: tuple[Picture, ...] = ()

    @property
    def as_messages(self) -> list[Message]:
        """A prompt that no template was applied to counts as one message of the user's."""
        return self.messages or [{"role": "user", "content": self.content}]


class ParsedPrompt(NamedTuple):
    """This is a prompt before it is tokenized. An assistant's message at its end is a prefill, to be continued."""

    conversation: Conversation
    content: str | list[Message]
    references: dict[str | None, str]


class PromptCollator(SFTCollator):
    """`prompts` serves the sampler. Calling the collator gives examples without targets, for sizing and previews."""

    Keys = PromptKeys
    config: CompletionKeys
    advice = "Raise data.collator.max_length."
    prompt_columns: tuple[str, ...] = (
        "prompt",
        "question",
        "problem",
        "instruction",
        *MESSAGE_LISTS,
        *QUERIES,
        "input",
    )
    """The first of these columns that a row has is its prompt."""

    def __init__(
        self, config: CompletionKeys, tokenizer: Any, references: Sequence[str | None] = (), all_columns: bool = False
    ) -> None:
        """`references` are the columns that hold a right answer, with `None` for the default one."""
        super().__init__(config, tokenizer)
        self.tokenizer, self._references, self._uses_all_columns = tokenizer, references, all_columns

    def prompts(self, records: Sequence[Record], notices: Counter[str]) -> list[Prompt]:
        guard, prompts = RowGuard(self.config), []
        for record in records:
            record = record._replace(load=functools.cache(record.load))  # The row is loaded twice below.
            with guard.around(record, notices) as pending:
                fields, question = cast(tuple[Fields, ParsedPrompt], self._read(record, pending))
                if tokens := self._tokens(question, fields, pending):
                    row = {name: value for name, value in record.load().items() if name != IMAGES}
                    # A column that a renamed one has hidden comes first, so that the renamed one wins.
                    names = sorted(row, key=lambda name: not name.startswith(HIDDEN))
                    columns = {name.removeprefix(HIDDEN): row[name] for name in names}
                    conversation, content, references = question
                    messages = conversation.messages if self.template and not conversation.is_rendered else None
                    prefill = messages.pop()["content"] if messages and messages[-1]["role"] == "assistant" else ""
                    prompts.append(
                        Prompt(
                            tokens,
                            content,
                            columns,
                            references,
                            record.origin,
                            messages,
                            prefill,
                            conversation.arguments,
                            fields.pictures,
                        )
                    )
        return prompts

    def _content(self, row: Fields) -> Any:
        if (column := next((name for name in self.prompt_columns if name in row), None)) is None:
            raise missing_columns(row, "`prompt`; `question`; `problem`; `instruction`; `messages`")
        if column == "instruction" and "instances" in row:
            row, *others = instances_of(row)
            if others:
                raise BadRow("a row is one prompt, and this has several `instances`. Give each its own row.")
        if column in MESSAGE_LISTS:
            given = parsed(row[column], column)
        else:
            given = (
                instruction_text(row) if column == "instruction" else with_context(text_or_messages(row[column]), row)
            )
        if not (given.strip() if isinstance(given, str) else given != []):
            raise BadRow(f"`{column}` is empty, so there is nothing to answer. Give it text.")
        has_rounds = isinstance(given, str) and (column == "instruction" or has_history(row))
        history = history_turns(row) if has_rounds else []
        conversation = read_exchange(
            [*history, {"role": "user", "content": given}] if history else given, "", row, column
        )
        if self.template:
            conversation = self.template.applied_once(conversation)
        messages, last_answer = conversation.messages[:-1], None
        asked = messages[:-1] if messages[-1]["role"] == "assistant" else messages
        if not asked or asked[-1]["role"] == "assistant":
            raise BadRow(f"`{column}` must end with a message for the assistant to answer. Correct the row.")
        if column in MESSAGE_LISTS and asked is not messages:  # A whole conversation ends with a finished answer.
            messages, last_answer = asked, messages[-1]["content"]
        if messages[-1].get("tool_calls"):
            raise BadRow(f"`{column}` ends with a tool call, which cannot be continued. Add its reply, or remove it.")
        row.spare += [REASONING_COLUMNS, _RL_COLUMNS]
        # open-r1's sets repeat the problem in a conversation, for SFT.
        row.spare += [name for name in MESSAGE_LISTS if any(str(given) in each for each in texts_in(row.peek(name)))]
        row.taken |= set(row if self._uses_all_columns else () if self._references else _REFERENCE_COLUMNS)
        references = {name: _reference(row, name, last_answer) for name in self._references}
        content = list(messages) if isinstance(given, list) else str(given)
        return ParsedPrompt(conversation._replace(messages=messages), content, references)

    def _examples(self, row: Fields, content: Any, notices: Counter[str]) -> list[Example]:
        tokens = np.array(self._tokens(content, row, notices), np.int32)
        example = Example.from_sequence(tokens, np.zeros(len(tokens)), np.zeros_like(tokens))
        return [example._replace(pictures=row.pictures)] if len(tokens) else []

    def _tokens(self, question: ParsedPrompt, row: Fields, notices: Counter[str]) -> list[int]:
        """Tokenize the prompt, or return no tokens if it is too long."""
        conversation = question.conversation
        if self.template and row.pictures:
            tokens = self._encode_with_images(Rendering(self.template.prompt_or_prefill(conversation), []), row)[0]
        elif self.template:
            tokens = self._encode.ids(self.template.prompt_or_prefill(conversation))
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


def find_reference(row: Row, names: Sequence[str] = _REFERENCE_COLUMNS) -> tuple[str, Any] | None:
    """Return the first of these columns or dotted paths that the row has, with its value."""
    # `data.dataset.columns` hides the columns of other row formats, and a right answer may be among them.
    paths = (mark + name for mark in ("", HIDDEN) for name in names)
    return next(((path, value) for path in paths if (value := field_at(row, path)) is not None), None)


def as_reference(value: Any) -> Any:
    """Spell a number as a table does, so that 42, 42.0 and "42" are the same right answer. Others stay as they are."""
    if isinstance(value, VerbatimFloat):
        value = value.text
    elif isinstance(value, float):
        value = "" if math.isnan(value) else np.format_float_positional(value, trim="-")
    elif isinstance(value, int):
        value = str(value)
    return _WHOLE_NUMBER.sub(r"\1", value) if isinstance(value, str) else value


def _reference(row: Fields, column: str | None, last_answer: str | None) -> str:
    names = [column.strip().lower()] if column else _REFERENCE_COLUMNS
    path, found = find_reference(row, names) or ("", None if column else last_answer)
    row.taken |= {name for name in row if f"{path}.".startswith(f"{name}.")}
    if isinstance(inner := as_object(found), dict):  # verl's column `reward_model` was named as a whole.
        found = lower_keys(inner).get("ground_truth", found)
    if isinstance(found, list) and found and isinstance(found[-1], dict):  # The completion is a list of messages.
        found = found[-1].get("content")
    elif isinstance(found, list) and len(found) == 1:
        (found,) = found
    if isinstance(found, dict | list):
        path = path.removeprefix(HIDDEN)
        part = next(iter(flattened({path: found}))) if isinstance(found, dict) else f"{path}.0"
        raise BadRow(
            f"the right answer in `{path}` is {found!r:.60}, and the reward needs one text or number. Name a part of "
            f"it, as in {{name: math, column: {part}}}, or judge it with a function of your own."
        )
    if found is None or not (text := str(as_reference(found))).strip():
        raise BadRow(
            f"the reward needs the right answer, as text or a number, in {' or '.join(f'`{n}`' for n in names[:2])}. "
            f"The row has {listed_columns({name.removeprefix(HIDDEN): value for name, value in row.items()})}. Name "
            "the column as in {name: math, column: …}."
        )
    return text


def group_examples(
    prompt: Sequence[int],
    answers: Sequence[Sequence[int]],
    extras: Sequence[Mapping[str, Any]],
    lane_tokens: int,
    masks: Sequence[Sequence[int] | None] = (),
    pictures: Sequence[Picture] = (),
) -> list[Example]:
    """Make an example with the prompt once and each answer on a branch, or several if one would not fit a lane.

    `extras` has each answer's `Targets.extras`. A value is one number for all its tokens, or one for each. An
    answer with an entry in `masks` has targets only where that is 1.
    """
    examples = []
    is_target = [np.array(mask or [1] * len(answer), bool) for answer, mask in itertools.zip_longest(answers, masks)]
    for members in assign_rows(list(map(len, answers)), lane_tokens - len(prompt)):
        masked = [(np.asarray(answers[member]), is_target[member]) for member in members]
        # An answer's last token predicts nothing. It stays only where there would be more targets than tokens.
        example = branched_example(np.asarray(prompt), masked, keeps_last_tokens=len(members) > len(prompt))
        joined = {
            name: np.concatenate(
                [np.broadcast_to(extras[member][name], len(answers[member]))[is_target[member]] for member in members]
            )
            for name in extras[members[0]]
        }
        examples.append(example._replace(targets=example.targets._replace(extras=joined), pictures=tuple(pictures)))
    return examples
