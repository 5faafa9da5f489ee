"""Rows of preference pairs. A pair becomes one example: the prompt once, and each answer on a branch of its own."""

import contextlib
import os
from collections import Counter
from typing import Any, Self

import numpy as np
from pydantic import Field, PositiveInt

from horizonlm_base.pictures import pictures_within
from collators.chat.messages import (
    Conversation,
    find_conversations,
    has_history,
    history_turns,
    instruction_text,
    read_conversation,
    read_exchange,
    with_context,
)
from collators.chat.template import Rendering
from collators.examples import Example, Targets
from collators.lengths import CUT_IMAGE, refuse_past_context
from collators.parsing import Fields
from collators.rows import MESSAGE_LISTS, PAIR_PROMPTS, QUERIES, missing_columns, parsed
from collators.sft import SFTCollator
from collators.sources.base import BadRow
from collators.unused import REASONING_COLUMNS
from configs.schema import CollatorConfig

PAIR_COLUMNS = "`chosen` and `rejected`; `messages` and `rejected_response`; `output_1`, `output_2` and `label`"
CUT_PROMPT = "prompts were cut, keeping their end"
CUT_ANSWER = "answers were cut, keeping their start"
NO_ROOM = "rows were dropped, as their prompt leaves no room within max_length"
IDENTICAL = "pairs have identical answers, so they teach no preference"
EMPTY = "answers are empty, so only their end-of-turn token is scored"
_ANSWERS = (("chosen", "rejected"), ("chosen_response", "rejected_response"))
_REJECTED = ("rejected_messages", "rejected_response")
"""In ms-swift's rows, one of these stands beside a conversation that ends with the chosen answer."""

MaskedTokens = tuple[np.ndarray, np.ndarray]
"""These are token ids, with a mask of those that are targets."""


class PairKeys(CollatorConfig):
    max_length: int | None = Field(default=None, ge=2)
    """A prompt with one answer is cut to this many tokens. By default nothing is cut."""
    max_prompt_length: PositiveInt | None = None
    """A longer prompt keeps only this many tokens from its end."""
    max_completion_length: PositiveInt | None = None
    """A longer answer keeps only this many tokens from its start. By default it may take what `max_prompt_length`
    leaves of `max_length`, and at least half."""
    keep_prompt: bool = False
    """Cut only the answers to fit `max_length`, as TRL does, and drop a row whose prompt leaves them no room."""

    @property
    def answer_limit(self) -> int:
        limit = self.length_limit
        is_free = self.is_length_open or self.keep_prompt
        left_to_the_prompt = 1 if is_free else min(self.max_prompt_length or 1, limit // 2)
        return min(self.max_completion_length or limit - left_to_the_prompt, limit - 1)

    @property
    def longest_allowed(self) -> int:
        """A pair has a second answer beside its `max_length` tokens."""
        prompt = min(self.max_prompt_length or self.length_limit, self.length_limit - self.answer_limit)
        return prompt + 2 * self.answer_limit

    @property
    def parts_of_an_example(self) -> int:
        return 3

    def answers_only(self) -> Self:
        return super().answers_only().model_copy(update={"max_completion_length": None})


class PairCollator(SFTCollator):
    """This base class parses and tokenizes pairs. A subclass makes the examples."""

    branch_names = "chosen", "rejected"
    advice = "A pair needs two answers that differ within data.collator.max_length."

    def _content(self, row: Fields) -> list[Conversation]:
        is_bare = is_bare_text(row)
        return self._ended_once(read_pair(row), row, is_bare)

    def _teaches(self, notices: Counter[str]) -> bool:
        return not notices[IDENTICAL]

    def _tokenize(self, pair: list[Conversation], row: Fields, notices: Counter[str]) -> list[MaskedTokens]:
        if self.template is None or is_bare_text(row):
            return [self._joined(conversation) for conversation in pair]
        renderings = self._render_pair(list(map(self._with_weights, pair)), notices)
        if not all(each.assistant_spans for each in renderings):
            raise BadRow("an answer has no message of the assistant to score. Correct its role or its `weight`.")
        if len({each.text[: each.assistant_spans[0][0]] for each in renderings}) > 1:
            raise BadRow(
                "the chat template gives the two answers different prompts. If only one has reasoning, switch thinking "
                "on in data.collator.template_arguments; else set data.collator.chat_template."
            )
        return [self._encode_with_images(each, row) for each in renderings]

    def _render_pair(self, pair: list[Conversation], notices: Counter[str]) -> list[Rendering]:
        """Render each answer as the model would write it after the shared prompt."""
        assert self.template is not None
        pending = Counter[str]()
        renderings = [self.template.render_as_served(conversation, pending) for conversation in pair]
        if any(each[0].is_served for each in renderings):
            pending.clear()
            renderings = [self.template.render_turns(conversation, pending) for conversation in pair]
        if any(len(each) > 1 for each in renderings):
            raise BadRow(
                "an answer has several messages of the assistant, and the chat template rewrites the earlier ones or "
                "drops their reasoning. Put all but the last into the prompt, or set data.collator.chat_template."
            )
        notices.update(pending)
        return [rendering for (rendering,) in renderings]


class PreferenceCollator(PairCollator):
    """This collator cuts a pair to the limits of its keys, and makes a target of every token of both answers."""

    Keys = PairKeys
    config: PairKeys

    def _examples(self, row: Fields, content: Any, notices: Counter[str]) -> list[Example]:
        prompt, answers = self._prompt_and_answers(row, content, notices)
        return [branched_example(prompt, answers)._replace(pictures=row.pictures)] if answers else []

    def _prompt_and_answers(
        self, row: Fields, pair: list[Conversation], notices: Counter[str]
    ) -> tuple[np.ndarray, list[MaskedTokens]]:
        """Tokenize one or two conversations, and return their shared prompt and their answers, cut to the limits."""
        config = self.config
        for conversation in pair:
            answer = conversation.messages[conversation.completion_start :]
            if not any(message["content"].strip() or message.get("tool_calls") for message in answer):
                notices[EMPTY] += 1
        prompt, answers = _split_off_prompt(*self._tokenize(pair, row, notices))

        limit, length = config.answer_limit, max(len(tokens) for tokens, _ in answers)
        kept = len(prompt[-(config.max_prompt_length or 0) :]) + min(length, config.max_completion_length or length)
        refuse_past_context(kept, config, "the prompt with its answer")
        if pictures_within(prompt, row.pictures, slice(None)) != row.pictures:
            raise BadRow("an image comes after the start of an answer. All must be in the prompt.")
        if row.pictures and len(prompt) > min(config.max_prompt_length or len(prompt), config.length_limit - 1):
            notices[CUT_IMAGE] += 1
            return prompt, []
        if config.keep_prompt or row.pictures:
            limit = min(limit, config.length_limit - len(prompt[-(config.max_prompt_length or 0) :]))
        if limit < 1:
            notices[NO_ROOM] += 1
            return prompt, []
        notices.update(CUT_ANSWER for tokens, _ in answers if len(tokens) > limit)
        answers = [(tokens[:limit], is_scored[:limit]) for tokens, is_scored in answers]
        room = min(config.max_prompt_length or len(prompt), config.length_limit - max(len(a) for a, _ in answers))
        if len(prompt) > room:
            notices[CUT_PROMPT] += 1
        if len(answers) == 2 and np.array_equal(answers[0][0], answers[1][0]):
            notices[IDENTICAL] += 1
        return prompt[-room:], answers


def branched_example(prompt: np.ndarray, answers: list[MaskedTokens], keeps_last_tokens: bool = True) -> Example:
    """Put the prompt on branch 0 and answer `n` on branch `n + 1`, with its targets in group `n`.

    Every answer's positions continue the prompt's, so each is computed as if it alone followed the prompt.
    """
    parts, targets, start = [(prompt, np.arange(len(prompt)), np.zeros_like(prompt))], [], len(prompt)
    for number, (tokens, is_scored) in enumerate(answers):
        offsets = np.arange(len(tokens))
        sources = np.where(offsets == 0, len(prompt), start + offsets) - 1
        fields = sources, tokens, np.ones(len(tokens), np.float32), np.full(len(tokens), number)
        targets.append([field[is_scored] for field in fields])
        kept = offsets if keeps_last_tokens else offsets[:-1]
        parts.append((tokens[kept], len(prompt) + kept, np.full(len(kept), number + 1)))
        start += len(kept)
    tokens, positions, branches = map(np.concatenate, zip(*parts, strict=True))
    return Example(tokens, positions, branches, Targets(*map(np.concatenate, zip(*targets, strict=True))))


def _split_off_prompt(*sequences: MaskedTokens) -> tuple[np.ndarray, list[MaskedTokens]]:
    """If one answer's first token includes the prompt's last characters, those become targets in both answers."""
    starts = [int(is_scored.argmax()) for _, is_scored in sequences]
    first, last = (tokens[: min(starts)] for tokens, _ in (sequences[0], sequences[-1]))
    if (shared := int(np.append(first != last, True).argmax())) == 0:
        raise BadRow("the prompt is empty, so nothing predicts an answer's first token. Give it text.")
    answers = []
    for (tokens, is_scored), start in zip(sequences, starts, strict=True):
        span = slice(shared, np.flatnonzero(is_scored)[-1] + 1)  # This drops the separator after the end of the turn.
        answers.append((tokens[span], (is_scored | (np.arange(len(tokens)) < start))[span]))
    return first[:shared], answers


def read_pair(row: Fields) -> list[Conversation]:
    """Parse a row into two conversations, the chosen one first, that are the same up to their answers."""
    row.spare.append(REASONING_COLUMNS)  # Reasoning beside a pair is a judge's, and is not meant to be learnt.
    if not _has_two_answers(row) and row.keys() & set(_REJECTED):
        return _read_beside_chosen(row)
    answers, prompt = _answers(row), _prompt(row)
    if is_bare_text(row):
        return _split_texts(answers[0], answers[1], row)
    if isinstance(prompt, str) and has_history(row):
        prompt = [*history_turns(row), {"role": "user", "content": prompt}]
    if prompt is not None:
        pair = [read_exchange(prompt, answer, row, "prompt/answer") for answer in answers]
        # Some sets give the prompt, and then give it again at the start of each answer.
        if all(each.messages[each.completion_start or 0]["role"] == "assistant" for each in pair):
            return pair
    pair = _split_conversations(*(read_conversation(answer, row, "chosen/rejected") for answer in answers))
    if isinstance(prompt, str) and not any(prompt.strip() in message["content"] for message in pair[0].messages):
        row.taken -= {"context", *QUERIES, *(column for columns in PAIR_PROMPTS for column in columns)}
    return pair


def _read_beside_chosen(row: Fields) -> list[Conversation]:
    """Parse ms-swift's pair. A rejected text replaces the last answer, and a list all after the last question."""
    if len(conversations := find_conversations(row)) != 1:
        raise missing_columns(row, PAIR_COLUMNS)
    (chosen,) = conversations
    if (tools := parsed(row.get("rejected_tools") or [], "`rejected_tools`")) and tools != row.peek("tools"):
        raise BadRow("`rejected_tools` and `tools` differ, and both answers must follow one prompt. Correct the row.")
    if "rejected_messages" in row:
        return _split_conversations(chosen, read_conversation(row["rejected_messages"], row, "rejected_messages"))
    rejected = text_or_messages(row["rejected_response"])
    if isinstance(rejected, list) and all(isinstance(each, str) for each in rejected):
        if len(rejected) != 1:
            raise BadRow(f"`rejected_response` has {len(rejected)} texts, and a pair has one. Give each its own row.")
        (rejected,) = rejected
    roles = [message["role"] for message in chosen.messages]
    asking = ("user",) if isinstance(rejected, list) else ("user", "tool", "ipython")
    start = max((number for number, role in enumerate(roles, 1) if role in asking), default=0)
    if not start or roles[start : start + 1] != ["assistant"]:
        raise BadRow("beside `rejected_response`, the conversation must end with a question and the chosen answer.")
    answer = read_exchange([], rejected, row.overlaid({"system": ""}), "messages/rejected_response").messages
    if answer[0]["role"] != "assistant":
        raise BadRow(
            "`rejected_response` must start with the assistant. Call a whole conversation `rejected_messages`."
        )
    chosen = chosen._replace(completion_start=start)
    return [chosen, chosen._replace(messages=chosen.messages[:start] + answer)]


def is_pair(row: Fields) -> bool:
    """A label makes a row of ms-swift's one answer for KTO, whatever else it has."""
    return _has_two_answers(row) or bool(row.keys() & set(_REJECTED) and not row.keys() & {"label", "kto_tag"})


def _has_two_answers(row: Fields) -> bool:
    return "output_1" in row or any(chosen in row and rejected in row for chosen, rejected in _ANSWERS)


def is_bare_text(row: Fields) -> bool:
    """Tell whether the pair is two whole texts with no prompt. They are formatted already, so no template applies."""
    return _has_two_answers(row) and _prompt(row) is None and all(isinstance(each, str) for each in _answers(row))


def _answers(row: Fields) -> list[Any]:
    for chosen, rejected in _ANSWERS:
        if chosen in row and rejected in row:
            return [text_or_messages(row[chosen]), text_or_messages(row[rejected])]
    if not {"output_1", "output_2", "label"} <= row.keys():
        raise missing_columns(row, PAIR_COLUMNS)
    if (label := str(row["label"]).strip().removesuffix(".0")) not in ("1", "2"):
        raise BadRow(f"`label` is {row['label']!r}. It must be 1 or 2, the number of the better output.")
    return [text_or_messages(row[f"output_{number}"]) for number in ("12" if label == "1" else "21")]


def _prompt(row: Fields) -> Any:
    column = next((name for name in (*(columns[0] for columns in PAIR_PROMPTS), *QUERIES) if name in row), None)
    if column == "instruction":
        return instruction_text(row)
    if column in MESSAGE_LISTS:
        messages = parsed(row[column], column)
        return None if messages == row.get("chosen") else messages
    return with_context(text_or_messages(row[column]), row) if column else None


def text_or_messages(field: Any) -> Any:
    """Return a field as text or as a list of messages, which a CSV file holds as JSON."""
    if isinstance(field, str) and field.lstrip().startswith("[") and '"role"' in field:
        with contextlib.suppress(BadRow):  # Then it is an answer that only looks like JSON.
            return parsed(field, "a field")
    return [field] if isinstance(field, dict) else field


def _split_conversations(chosen: Conversation, rejected: Conversation) -> list[Conversation]:
    before_the_last = zip(chosen.messages[:-1], rejected.messages[:-1], strict=False)
    same = [first == second for first, second in before_the_last]
    start = [*same, False].index(False)
    if start == 0 or any(each.messages[start]["role"] != "assistant" for each in (chosen, rejected)):
        raise BadRow(
            "`chosen` and `rejected` must share a prompt, and first differ in a message of the assistant. "
            "Correct the row, or add a `prompt`."
        )
    return [each._replace(completion_start=start) for each in (chosen, rejected)]


def _split_texts(chosen: str, rejected: str, row: Fields) -> list[Conversation]:
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (these are not paths)
    if (start := max(shared.rfind(" "), shared.rfind("\n"))) <= 0:  # An answer starts with a whole word.
        raise BadRow("the row has no `prompt`, and `chosen` and `rejected` do not start with the same text. Add one.")
    return [read_exchange(shared[:start], text[start:], row, "chosen/rejected") for text in (chosen, rejected)]
