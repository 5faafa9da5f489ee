"""A conversation that grows token by token: reading the model's turns, and encoding what follows each of them.

Sampled tokens are never rendered or tokenised again. So what a template writes after a turn is found from a made-up
turn in its place, and it does not matter if the template would rewrite earlier turns, as by dropping their thoughts.
"""

import copy
import json
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from horizonlm_base.answer_extraction import decode_with_thought_marks, opening_of_thought
from horizonlm_base.errors import UserError, first_line
from collators.chat import channels
from collators.chat.compatibility import with_valid_ids
from collators.chat.messages import Conversation, Message
from collators.chat.template import ChatTemplate
from collators.chat.tool_calls import DESCRIBED_FORMATS, FORMATS, TurnReader, response_template
from collators.sources.base import BadRow

Schema = dict[str, Any]
"""This is the JSON schema of a tool, as chat templates take it."""
_MARK = "madeupturn"
_QUESTION: Message = {"role": "user", "content": "question"}
_PROBE = {"name": "probe_function", "arguments": {"text": _MARK}}
_OPENING_TOKENS = 32  # The mark that opens a thought is looked for in so many of the tokens before a turn.
_ADVICE = "Set data.collator.chat_template to one that has tools, or train the model with one first."


class Dialogue:
    def __init__(self, tokenizer: Any, template: ChatTemplate, stop_ids: Collection[int], tools: list[Schema]) -> None:
        """`tools` are all that may be offered. With any, the template must have a way to call them."""
        # Encoding switches a tokenizer's settings, which no other thread may see.
        self._tokenizer, self._template = copy.deepcopy(tokenizer), template
        self._end_id = tokenizer.convert_tokens_to_ids(template.end_of_turn)
        self._stop_ids = {*stop_ids, *tokenizer.convert_tokens_to_ids(template.stop_tokens)}
        self._end = _any_of([*template.stop_tokens, template.inner_end])
        added, source = tokenizer.added_tokens_decoder.values(), str(tokenizer.chat_template)
        self._control = _any_of([t.content for t in added if t.special or (t.content.strip() and t.content in source)])
        self._longest_token = max(map(len, tokenizer.get_vocab()))
        self._read = self._reader(response_template(template.stop_tokens))
        if tools:
            prompt, turn = self._probe_tools(tools)
            self._read = self._read if template.is_harmony else self._choose_reader(prompt, turn)

    def as_text(self, value: Any) -> Any:
        """Mark the control tokens in a text or in messages, so that `prompt` encodes their spelling instead."""
        from transformers.utils.chat_template_utils import mark_control_tokens

        return mark_control_tokens(value, self._control)

    def prompt(self, conversation: Conversation) -> list[int]:
        return self._encode(self._template.prompt(conversation))

    def opening(self, before: Sequence[int]) -> str:
        """Return the start of a thought, if the tokens before a turn end with one."""
        return opening_of_thought(self._tokenizer.decode(before[-_OPENING_TOKENS:]))

    def text(self, turn: Sequence[int]) -> str:
        return decode_with_thought_marks(self._tokenizer, self._without_stop(turn))

    def read(self, turn: Sequence[int], opening: str, tools: list[Schema]) -> Message | None:
        """Parse a turn into a message, or return `None` if it has a call that is malformed or unfinished."""
        if self._template.is_harmony:
            message = channels.read_turn(self._tokenizer, turn, tools)
        else:
            message = self._read([*self._without_stop(turn), self._end_id], opening, tools)
        try:
            json.dumps(message, allow_nan=False, ensure_ascii=False).encode()
        except ValueError:  # Python also reads NaN and halves of surrogate pairs, which no JSON file could store.
            return None
        return message

    def after(
        self,
        turn: Sequence[int],
        message: Message,
        replies: list[Message],
        tools: list[Schema],
        arguments: Mapping[str, Any] | None,
        room: int,
    ) -> list[int] | None:
        """Encode all that lies between a turn and the next, or return `None` if that takes more than `room` tokens."""
        if sum(len(each["content"]) for each in replies) > room * self._longest_token:
            return None
        # Some templates write a call's name or id above its result.
        calls = [each | {"function": each["function"] | {"arguments": {}}} for each in message.get("tool_calls", [])]
        end, following = self._after_made_up_turn(self.as_text(calls), self.as_text(replies), tools, arguments)
        # The stop token is encoded too, so that the text after it is not taken for the start of a sequence.
        tokens = self._encode(end + following)[turn[-1] in self._stop_ids :]
        return tokens if len(tokens) <= room else None

    def _without_stop(self, turn: Sequence[int]) -> Sequence[int]:
        return turn[:-1] if turn[-1] in self._stop_ids else turn

    def _after_made_up_turn(
        self, calls: list[Any], replies: list[Message], tools: list[Schema], arguments: Mapping[str, Any] | None
    ) -> tuple[str, str]:
        """Return the token with which the template ends the turn, and what it writes from there to the next."""
        turn: Message = {"role": "assistant", "content": _MARK}
        if calls and self._template.renders_calls:
            first = calls[0] | {"function": calls[0]["function"] | {"arguments": _PROBE["arguments"]}}
            turn = {"role": "assistant", "content": "", "tool_calls": [first, *calls[1:]]}
        replies = [
            reply | {"tool_call_id": call.get("id")} if call else reply
            for call, reply in zip(calls or [{}] * len(replies), replies, strict=True)
        ]
        text = self._render([_QUESTION, turn, *replies], tools, arguments).partition(_MARK)[2]
        if not (end := self._end.search(text)):
            raise BadRow("the chat template does not go on after a turn of the assistant")
        return end.group(), text[end.end() :]

    def _render(self, messages: list[Message], tools: list[Schema], arguments: Mapping[str, Any] | None = None) -> str:
        conversation = Conversation(with_valid_ids(messages, Counter()), tools or None, arguments=dict(arguments or {}))
        return self._template.prompt(conversation)

    def _encode(self, text: str) -> list[int]:
        from transformers.utils.chat_template_utils import encode_marked_chat

        try:
            return encode_marked_chat(self._tokenizer, text)
        except ValueError as error:
            raise BadRow(f"it has a control token that cannot be written as text ({first_line(error)})") from error

    def _reader(self, fields: dict[str, Any]) -> TurnReader:
        return TurnReader(self._tokenizer, fields, self._end_id)

    def _probe_tools(self, tools: list[Schema]) -> tuple[str, list[int]]:
        """Check that the template has tools. Return a prompt with them, and a turn with a call as it writes that."""
        call, result = {"type": "function", "function": _PROBE}, {"role": "tool", "content": "RESULT"}
        try:
            prompt = self._render([_QUESTION], tools)
            following = self._after_made_up_turn([call], [result | {"name": _PROBE["name"]}], tools, None)[1]
            whole = self._render([_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, result], tools)
        except BadRow as error:
            raise UserError(f"On a tool call and its result, {error}. {_ADVICE}") from error
        if not all(each["function"]["name"] in prompt for each in tools) or "RESULT" not in following:
            raise UserError(f"The chat template does not show the model its tools and their results. {_ADVICE}")
        return prompt, self._encode(whole.removesuffix(following).rpartition(_QUESTION["content"])[2])

    def _choose_reader(self, prompt: str, turn: list[int]) -> TurnReader:
        """Take the first format that reads the template's own call back. The tokenizer's own format comes first."""
        stops = self._template.stop_tokens
        described = [each for each in DESCRIBED_FORMATS if each["open"] in prompt]
        if described and not self._template.renders_calls:
            return self._reader(response_template(stops, described[0]))
        own = [self._tokenizer.response_template] if getattr(self._tokenizer, "response_template", None) else []
        for read in map(self._reader, own + [response_template(stops, each) for each in FORMATS.values()]):
            if [each["function"] for each in (read(turn, "", []) or {}).get("tool_calls", [])] == [_PROBE]:
                return read
        raise UserError(
            f"The chat template writes a tool call in a form that is unknown. Those of {', '.join(FORMATS)} are known. "
            "Describe yours in the `response_template` of tokenizer_config.json, as transformers does."
        )


def _any_of(texts: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))))
