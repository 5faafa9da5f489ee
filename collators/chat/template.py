"""A model's own chat template: what it renders, and which characters of that the assistant generates.

An assistant turn starts where the prompt for it ends, and ends with its end-of-turn token. Both places are found by
rendering prefixes of the conversation, so the template needs no generation tags and the text of a message cannot move
them.
"""

import functools
import json
import re
from collections import Counter
from datetime import date
from typing import Any, NamedTuple

from jinja2 import TemplateError

from collators.chat.messages import Conversation, Message
from collators.sources.base import BadRow
from configs.errors import UserError, first_line

SPLIT_CALLS = "turns with parallel tool calls became consecutive turns, since the chat template takes one call a turn"
LOST_CALLS = "tool calls are missing from the training text, since the chat template does not render them"
LOST_TOOLS = "conversations lost their tool definitions, since the chat template does not render them"
LOST_TEXT = "messages had their text dropped or rewritten by the chat template"

_DATE_CALL = re.compile(r"""strftime_now\s*\(\s*(["'])(.*?)\1\s*\)""")
_QUESTION: Message = {"role": "user", "content": "QUESTION"}
_ANSWER: Message = {"role": "assistant", "content": "ANSWER"}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "probe_function", "arguments": {"x": 1}}}


class Rendering(NamedTuple):
    text: str
    assistant_spans: list[tuple[int, int]]


class ChatTemplate:
    def __init__(self, tokenizer: Any, today: date, origin: str) -> None:
        if not tokenizer.chat_template:
            raise UserError(
                f"The tokenizer of {origin} has no chat template. Set data.collator.tokenizer_url to one that has, "
                "such as the model's Instruct version."
            )
        self._tokenizer, self._today, self._origin = tokenizer, today, origin
        specials = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self._special = re.compile("|".join(map(re.escape, sorted(specials, key=len, reverse=True))) or "(?!)")
        try:
            _, found, closing = self.text(Conversation([_QUESTION, _ANSWER])).partition("ANSWER")
            prompt, bare = (self.text(Conversation([_QUESTION]), prompt=flag) for flag in (True, False))
        except BadRow as error:
            raise UserError(f"On a plain question and answer, {error}") from error
        if not found or not (end_of_turn := self._special.search(closing)):
            raise UserError(
                f"The chat template of {origin} does not end an answer with a special token, so a model could not "
                "learn to stop. Set data.collator.tokenizer_url to a tokenizer with another template."
            )
        self.end_of_turn: str = end_of_turn.group()
        self._separator = closing[end_of_turn.end() :]
        self._header = prompt[_shared_length(prompt, bare) :]
        self._takes_parallel_calls = self._rendered_calls(2) == 2 or self._rendered_calls(1) == 0

    def text(self, conversation: Conversation, prompt: bool = False) -> str:
        """The template's rendering; with `prompt`, ready for the assistant's next turn."""
        try:
            return self._tokenizer.apply_chat_template(
                conversation.messages,
                tools=conversation.tools,
                tokenize=False,
                add_generation_prompt=prompt,
                chat_template=_with_fixed_date(
                    self._tokenizer.get_chat_template(tools=conversation.tools), self._today
                ),
            )
        except (TemplateError, TypeError, ValueError, RecursionError) as error:
            raise BadRow(f"the chat template of {self._origin} fails: {first_line(error)}") from error

    def render(self, conversation: Conversation, notices: Counter[str]) -> Rendering:
        if not self._takes_parallel_calls:
            conversation = conversation._replace(messages=_one_call_a_turn(conversation.messages, notices))
        text = self.text(conversation)
        _count_losses(conversation, text, notices)
        turns = [index for index, message in enumerate(conversation.messages) if message["role"] == "assistant"]
        prefixes = self._prefixes(conversation, turns, text)
        if all(map(text.startswith, prefixes)):
            bounds = [len(prefix) for prefix in prefixes]
        else:
            bounds = self._align(conversation, turns, len(text))
        spans = list(zip(bounds[::2], bounds[1::2], strict=True))
        if bounds != sorted(bounds) or any(start == end for start, end in spans):
            raise self._cannot_find_turns()
        return Rendering(text, spans)

    def _prefixes(self, conversation: Conversation, turns: list[int], text: str) -> list[str]:
        """For each assistant turn, the rendering up to its start and up to its end."""
        messages, prefixes = conversation.messages, []
        for turn in turns:
            if turn > 0:
                prefixes.append(self.text(conversation._replace(messages=messages[:turn]), prompt=True))
            else:  # templates cannot render an empty conversation
                prefixes.append("".join(text.partition(self._header)[:2]) if self._header else "")
            is_last = turn == len(messages) - 1
            through = text if is_last else self.text(conversation._replace(messages=messages[: turn + 1]))
            prefixes.append(through.removesuffix(self._separator))
        return prefixes

    def _align(self, conversation: Conversation, turns: list[int], length: int) -> list[int]:
        """Place prefixes that the template rewrites as the chat goes on, as Qwen3's does with reasoning.

        The special tokens stay: a prefix whose last one is the third `<|im_start|>` ends just after the third
        `<|im_start|>` of the whole. Their spellings inside messages are blanked out first, at equal length.
        """
        blanked = Conversation(*self._blank(list(conversation)))
        text = self.text(blanked)
        if len(text) != length:
            raise self._cannot_find_turns()
        bounds = []
        for prefix in self._prefixes(blanked, turns, text):
            specials = list(self._special.finditer(prefix))
            tokens = [match.group() for match in specials]
            same = [match for match in self._special.finditer(text) if [match.group()] == tokens[-1:]]
            if not specials or len(same) < tokens.count(tokens[-1]):
                raise self._cannot_find_turns()
            anchor, tail = same[tokens.count(tokens[-1]) - 1].end(), prefix[specials[-1].end() :]
            bounds.append(anchor + _shared_length(tail, text[anchor:]))
        return bounds

    def _blank(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._blank(key): self._blank(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._blank(item) for item in value]
        return self._special.sub(lambda match: "_" * len(match.group()), value) if isinstance(value, str) else value

    def _cannot_find_turns(self) -> BadRow:
        return BadRow(
            f"cannot find the assistant's turns in what the chat template of {self._origin} renders. "
            "Set data.collator.tokenizer_url to a tokenizer with another template."
        )

    def _rendered_calls(self, count: int) -> int:
        turn = {"role": "assistant", "content": "", "tool_calls": [_CALL] * count}
        try:
            return self.text(Conversation([_QUESTION, turn])).count("probe_function")
        except BadRow:
            return 0


@functools.cache
def _with_fixed_date(template: str, today: date) -> str:
    # Written into the template's text, because transformers lets no function of ours into its sandbox.
    fixed = _DATE_CALL.sub(lambda call: json.dumps(today.strftime(call[2])), template)
    if re.search(r"strftime_now\s*\(", fixed):
        raise ValueError("it prints today's date in a way that cannot be fixed, so no run could be repeated")
    return fixed


def _shared_length(first: str, second: str) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def _one_call_a_turn(messages: list[Message], notices: Counter[str]) -> list[Message]:
    turns = []
    for message in messages:
        calls = message.get("tool_calls", [])
        if len(calls) > 1:
            notices[SPLIT_CALLS] += 1
            turns.append(message | {"tool_calls": calls[:1]})
            turns += [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:]]
        else:
            turns.append(message)
    return turns


def _count_losses(conversation: Conversation, text: str, notices: Counter[str]) -> None:
    for message in conversation.messages:
        content = message["content"].strip()
        if content not in text and json.dumps(content, ensure_ascii=False)[1:-1] not in text:
            notices[LOST_TEXT] += 1
        for call in message.get("tool_calls", []):
            if call["function"]["name"] not in text:
                notices[LOST_CALLS] += 1
    names = (str((tool.get("function") or tool).get("name", "")) for tool in conversation.tools or [])
    if not all(name in text for name in names):
        notices[LOST_TOOLS] += 1
