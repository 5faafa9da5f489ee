"""A model's own chat template: what it renders, and which characters of that the assistant generates.

An assistant turn starts where the prompt for it ends, and ends with its end-of-turn token. Both places are found by
rendering prefixes of the conversation, so the template needs no generation tags and the text of a message cannot move
them.
"""

import copy
import functools
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from datetime import date
from typing import Any, NamedTuple

from jinja2 import TemplateError

from horizonlm_base.errors import UserError, first_line
from collators.chat.messages import Conversation, Message
from collators.sources.base import BadRow

SPLIT_CALLS = "turns with parallel tool calls became consecutive turns, since the chat template takes one call a turn"
NEW_CALL_IDS = "conversations had their tool calls' ids rewritten, since the chat template takes only nine characters"
LOST_CALLS = "tool calls are missing from the training text, since the chat template does not render them"
LOST_TOOLS = "conversations lost their tool definitions, since the chat template does not render them"
LOST_TEXT = "messages had their text dropped or rewritten by the chat template"
TWO_ENDS = "answers spell out the end-of-turn token at their end, so it is trained twice"

BORROW = "Set data.collator.chat_template to a model that has one, such as the Instruct version, or to a .jinja file."

_DATE_CALL = re.compile(r"""strftime_now\s*\(\s*(["'])(.*?)\1\s*\)""")
_TEMPLATE_MARKS = re.compile(
    r"\s*(<s>|<bos>)?\s*(<\|(im_start|begin_of_text|start_header_id|system|user)\|>|\[INST\]|<start_of_turn>)"
)
_QUESTION: Message = {"role": "user", "content": "QUESTION"}
_ANSWER: Message = {"role": "assistant", "content": "ANSWER"}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "probe_function", "arguments": {"x": 1}}}


class Rendering(NamedTuple):
    text: str
    assistant_spans: list[tuple[int, int]]


class ChatTemplate:
    def __init__(self, tokenizer: Any, today: date, origin: str) -> None:
        if not tokenizer.chat_template:
            raise UserError(f"The tokenizer of {origin} has no chat template. {BORROW}")
        self._tokenizer, self._today, self._origin = tokenizer, today, origin
        specials = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self._special = re.compile("|".join(map(re.escape, sorted(specials, key=len, reverse=True))) or "(?!)")
        closing, self._header = closing_and_header(tokenizer, today, origin)
        if not (end_of_turn := self._special.search(closing)):
            raise UserError(
                f"The chat template of {origin} does not end an answer with a special token, so a model could not "
                f"learn to stop. Choose one of this tokenizer's with data.collator.end_of_turn "
                f"(its end of sequence is {tokenizer.eos_token}), or set another data.collator.chat_template."
            )
        self.end_of_turn: str = end_of_turn.group()
        self._separator = closing[end_of_turn.end() :]
        self._asks_for_answer = self.text(Conversation([_QUESTION]), prompt=True).partition("QUESTION")[2].strip()
        self._rendered_fields: dict[tuple[str, str], bool] = {}
        self._takes_parallel_calls = self._rendered_calls(2) == 2 or self._rendered_calls(1) == 0
        self._needs_call_ids = self._rendered_calls(1, id="call_1") < self._rendered_calls(1)

    def text(self, conversation: Conversation, prompt: bool = False) -> str:
        """The template's rendering; with `prompt`, ready for the assistant's next turn."""
        return _apply(self._tokenizer, self._today, self._origin, conversation, prompt)

    def prompt(self, conversation: Conversation) -> str:
        """The text that the assistant's next turn goes on from."""
        if conversation.is_rendered:
            return self._with_start(conversation.messages[0]["content"])
        return self.text(conversation, prompt=True)

    def renders(self, role: str, field: str) -> bool:
        """Whether such a field of a message changes the text."""
        if (role, field) not in self._rendered_fields:
            call = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
            before, after = {"system": ([], [_QUESTION]), "user": ([], []), "assistant": ([_QUESTION], [])}.get(
                role, ([_QUESTION, call], [])
            )
            message = {"role": role, "content": "CONTENT"}
            texts = {self._probe([*before, each, *after]) for each in (message, message | {field: "fieldtext"})}
            self._rendered_fields[role, field] = len(texts) > 1
        return self._rendered_fields[role, field]

    def applied_once(self, conversation: Conversation) -> Conversation:
        """A prompt and an answer that were saved with the template written into them do not get it again."""
        if not conversation.is_text:
            return conversation
        conversation = without_end(conversation, self.end_of_turn, self._tokenizer.eos_token)
        prompt = conversation.messages[-2]["content"]
        is_alone = len(conversation.messages) == 2 and not conversation.tools
        if is_alone and self._special.search(self._asks_for_answer) and prompt.rstrip().endswith(self._asks_for_answer):
            return conversation._replace(is_rendered=True)
        if _TEMPLATE_MARKS.match(prompt):
            raise BadRow(
                f"the prompt has a chat template written into it, and that of {self._origin} would wrap it again. "
                "data.collator.chat_template=none trains on the texts as they are."
            )
        return conversation

    def render(self, conversation: Conversation, notices: Counter[str]) -> Rendering:
        if conversation.is_rendered:
            return self._complete(*(message["content"] for message in conversation.messages))
        if not self._takes_parallel_calls:
            conversation = conversation._replace(messages=_one_call_a_turn(conversation.messages, notices))
        if self._needs_call_ids:
            conversation = conversation._replace(messages=_with_valid_ids(conversation.messages, notices))
        text = self.text(conversation)
        _count_losses(conversation, text, notices)
        turns = [index for index, message in enumerate(conversation.messages) if message["role"] == "assistant"]
        notices.update(
            TWO_ENDS for n in turns if conversation.messages[n]["content"].rstrip().endswith(self.end_of_turn)
        )
        prefixes = self._prefixes(conversation, turns, text)
        bounds = [len(prefix) for prefix in itertools.takewhile(text.startswith, prefixes)]
        if len(bounds) < 2 * len(turns):
            bounds = self._align(conversation, turns, len(text))
        spans = list(zip(bounds[::2], bounds[1::2], strict=True))
        if bounds != sorted(bounds) or any(start == end for start, end in spans):
            raise self._cannot_find_turns()
        weights = (conversation.messages[turn].get("weight", 1) for turn in turns)
        return Rendering(text, list(itertools.compress(spans, weights)))

    def _with_start(self, prompt: str) -> str:
        start = self._tokenizer.bos_token or ""
        is_missing = not prompt.startswith(start) and self.text(Conversation([_QUESTION])).startswith(start)
        return start + prompt if is_missing else prompt

    def _complete(self, prompt: str, answer: str) -> Rendering:
        prompt = self._with_start(prompt)
        text = prompt + answer + self.end_of_turn
        return Rendering(text + self._separator, [(len(prompt), len(text))])

    def _prefixes(self, conversation: Conversation, turns: list[int], text: str) -> Iterator[str]:
        """For each assistant turn, the rendering up to its start and up to its end."""
        messages = conversation.messages
        for turn in turns:
            if turn > 0:
                yield self.text(conversation._replace(messages=messages[:turn]), prompt=True)
            else:  # templates cannot render an empty conversation
                yield "".join(text.partition(self._header)[:2]) if self._header else ""
            is_last = turn == len(messages) - 1
            through = text if is_last else self.text(conversation._replace(messages=messages[: turn + 1]))
            yield through.removesuffix(self._separator)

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
            shared = _shared_length(tail, text[anchor : anchor + len(tail)])
            if len(tail) - shared > len(self._header):  # the template has moved text that no special token follows
                raise self._cannot_find_turns()
            bounds.append(anchor + shared)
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
            "Set another data.collator.chat_template."
        )

    def _rendered_calls(self, count: int, **changes: str) -> int:
        turn = {"role": "assistant", "content": "", "tool_calls": [_CALL | changes] * count}
        return self._probe([_QUESTION, turn]).count("probe_function")

    def _probe(self, messages: list[Message]) -> str:
        try:
            return self.text(Conversation(messages))
        except BadRow:
            return ""


def without_end(conversation: Conversation, *tokens: str | None) -> Conversation:
    """The last message without an end token that is spelt out, since it gets one."""
    *before, last = conversation.messages
    for token in filter(None, tokens):
        if (text := last["content"].rstrip()).endswith(token):
            return conversation._replace(messages=[*before, last | {"content": text.removesuffix(token)}])
    return conversation


def closing_and_header(tokenizer: Any, today: date, origin: str) -> tuple[str, str]:
    """What a template writes after an answer, and what it writes to ask for one."""
    render = functools.partial(_apply, tokenizer, today, origin)
    try:
        closing = render(Conversation([_QUESTION, _ANSWER]), False).partition("ANSWER")[2]
        prompt, bare = (render(Conversation([_QUESTION]), flag) for flag in (True, False))
    except BadRow as error:
        raise UserError(f"On a plain question and answer, {error}") from error
    return closing, prompt[_shared_length(prompt, bare) :]


def _apply(tokenizer: Any, today: date, origin: str, conversation: Conversation, prompt: bool) -> str:
    try:
        return tokenizer.apply_chat_template(
            conversation.messages,
            tools=conversation.tools,
            tokenize=False,
            add_generation_prompt=prompt,
            chat_template=_with_fixed_date(tokenizer.get_chat_template(tools=conversation.tools), today),
        )
    except (TemplateError, TypeError, ValueError, RecursionError) as error:
        raise BadRow(f"the chat template of {origin} fails: {first_line(error)}") from error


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
            empty = {"role": "assistant", "content": "", "weight": message.get("weight", 1)}
            turns += [empty | {"tool_calls": [call]} for call in calls[1:]]
        else:
            turns.append(message)
    return turns


def _with_valid_ids(messages: list[Message], notices: Counter[str]) -> list[Message]:
    """Ids as Mistral's templates demand them. A reply that names no call answers the oldest one still open."""
    ids = [call.get("id") for message in messages for call in message.get("tool_calls", [])]
    ids += [message.get("tool_call_id") for message in messages if message["role"] == "tool"]
    if all(isinstance(each, str) and len(each) == 9 for each in ids):
        return messages
    notices[NEW_CALL_IDS] += 1
    fresh = (f"call{number:05d}" for number in itertools.count(1))
    messages, unanswered = copy.deepcopy(messages), []
    for message in messages:
        if calls := message.get("tool_calls"):
            unanswered = [(call.get("id"), call) for call in calls]
            for call in calls:
                call["id"] = next(fresh)
        elif message["role"] == "tool" and unanswered:
            named = (n for n, (old, _) in enumerate(unanswered) if old == message.get("tool_call_id"))
            message["tool_call_id"] = unanswered.pop(next(named, 0))[1]["id"]
    return messages


def _count_losses(conversation: Conversation, text: str, notices: Counter[str]) -> None:
    for message in conversation.messages:
        parts = (str(message.get(field, "")).strip() for field in ("content", "reasoning_content"))
        if any(part not in text and json.dumps(part, ensure_ascii=False)[1:-1] not in text for part in parts):
            notices[LOST_TEXT] += 1
        for call in message.get("tool_calls", []):
            if call["function"]["name"] not in text:
                notices[LOST_CALLS] += 1
    functions = (
        tool["function"] if isinstance(tool.get("function"), dict) else tool for tool in conversation.tools or []
    )
    names = (str(function.get("name", "")) for function in functions)
    if not all(name in text for name in names):
        notices[LOST_TOOLS] += 1
