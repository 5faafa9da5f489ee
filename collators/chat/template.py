"""Rendering conversations with a model's chat template, and marking the characters that the assistant generates."""

import functools
import json
import re
from collections import Counter
from collections.abc import Callable, Mapping
from datetime import date
from typing import Any, NamedTuple, TypeVar

from horizonlm_base import harmony
from horizonlm_base.answer_extraction import begins_with_thought
from horizonlm_base.errors import UserError, first_line
from collators.chat import channels, jinja, reasoning
from collators.chat.compatibility import (
    LOST_PROMPT,
    LOST_REASONING,
    TEXT_BESIDE_CALLS,
    count_lost_answers,
    lost_prompts,
    lost_reasoning,
    not_rendered,
    one_call_a_turn,
    refuse_lost_tools,
    with_valid_ids,
)
from collators.chat.jinja import ARGUMENTS_KEY, check_arguments
from collators.chat.messages import ARGUMENTS, Conversation, Message
from collators.chat.turns import Turn, TurnFinder, shared_length, text_of
from collators.rows import IMAGE_MARK
from collators.sources.base import BadRow
from configs.schema import CollatorConfig

T = TypeVar("T")
OTHER_START = "answers do not start as the chat template's prompt for them does, as example_per_turn=false asks"
OTHER_END = "answers do not end with a token that stops sampling, as example_per_turn=false asks"
NOT_AS_SERVED = (LOST_PROMPT, LOST_REASONING, OTHER_START, OTHER_END)
BY_TURN = "conversations became an example for each answer, since the chat template writes a whole one otherwise"
TEMPLATE_ADVICE = (
    "Set data.collator.chat_template to a model that has one, such as the Instruct version, or to a .jinja file."
)

_DATE_CALL = re.compile(r"""strftime_now\s*\(\s*(["'])(.{0,200}?)\1\s*\)""")
_TEMPLATE_MARKS = re.compile(
    r"\s*(<s>|<bos>)?\s*(<\|(im_start|begin_of_text|start|start_header_id|start_of_role|system|user)\|>|"
    r"\[INST\]|\[SYSTEM_PROMPT\]|<start_of_turn>)"
)
_PREFILL_END = "PREFILL_ENDS_HERE"
_QUESTION: Message = {"role": "user", "content": "QUESTION"}
_ANSWER: Message = {"role": "assistant", "content": "ANSWER"}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "probe_function", "arguments": {"x": 1}}}
_CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_REPLY: Message = {"role": "tool", "content": "REPLY", "tool_call_id": _CALL["id"]}


class Rendering(NamedTuple):
    """A rendered conversation, with the spans of characters that carry loss."""

    text: str
    assistant_spans: list[tuple[int, int]]
    is_served: bool = False
    """Whether the text is the prompt that a server builds, followed by one answer."""


class ChatTemplate:
    """A tokenizer's chat template. Its habits are found by rendering small probe conversations."""

    may_drop_text_beside_calls = False
    is_harmony = False
    """Whether it writes the channels of gpt-oss."""

    def __init__(self, tokenizer: Any, today: date, origin: str, arguments: Mapping[str, Any] | None = None) -> None:
        """`arguments` go to every rendering, unless a conversation overrides them. `origin` is for messages."""
        if not tokenizer.chat_template:
            raise UserError(f"The tokenizer of {origin} has no chat template. {TEMPLATE_ADVICE}")
        self._tokenizer, self._today, self._origin = tokenizer, today, origin
        self._arguments = dict(arguments or {})
        self._as_written: Callable[[list[Message]], list[Message]] = list
        """It adjusts the messages of every rendering, for a template that would silently lose or garble some."""
        check_arguments(tokenizer, self._arguments, ARGUMENTS_KEY)
        specials = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        specials -= set(reasoning.MARKS)  # these come and go with the reasoning, so they cannot anchor turns
        self._special = re.compile("|".join(map(re.escape, sorted(specials, key=len, reverse=True))) or "(?!)")
        closing, header = closing_and_header(tokenizer, today, origin, self._arguments)
        if not (end_of_turn := self._special.search(closing)):
            raise UserError(
                f"The chat template of {origin} does not end an answer with a special token, so a model could not "
                f"learn to stop. Choose one of this tokenizer's with data.collator.end_of_turn "
                f"(its end of sequence is {tokenizer.eos_token}), or set another data.collator.chat_template."
            )
        self.end_of_turn: str = end_of_turn.group()
        self._separator = closing[end_of_turn.end() :]
        self._generation_prompt = self.text(Conversation([_QUESTION]), prompt=True).partition("QUESTION")[2].strip()
        self._rendered_fields: dict[tuple[str, str], bool] = {}
        self._takes_parallel_calls = self._rendered_calls(2) == 2 or self._rendered_calls(1) == 0
        self.renders_calls = "probe_function" in self._probe([_QUESTION, _CALLING]) + self._probe(
            [_QUESTION, _CALLING, _REPLY]
        )
        self._needs_call_ids = self._rendered_calls(1, id="call_1") < self._rendered_calls(1)
        inner_end = self._special.search(self._probe([_QUESTION, _ANSWER, _QUESTION]).partition("ANSWER")[2])
        self.inner_end: str = inner_end.group() if inner_end else self.end_of_turn
        """The token that ends an answer once the chat has gone on. In OLMo 3's template it differs from the last."""
        after_reply = self._probe([_QUESTION, _CALLING | _ANSWER, _REPLY]).partition("REPLY")[2]
        self._defers_text = "ANSWER" in after_reply
        """Gemma 4's template writes the text of a message with calls after the replies to them."""
        ends = self.end_of_turn, self.inner_end
        self._turns = TurnFinder(self._special, header, self._separator, ends, self._defers_text, origin)
        # This comes last, since the probes above must see the template as it is.
        if harmony.control_tokens(tokenizer) and channels.FINAL in self._probe([_QUESTION, _ANSWER]):
            self.is_harmony, self._as_written = True, channels.as_written
        elif reasoning.THINK_TOKEN in str(tokenizer.chat_template) and reasoning.THINK_TOKEN in tokenizer.get_vocab():
            self._as_written = functools.partial(reasoning.with_think_tokens, field=self._reasoning_field)
            self._rendered_fields.clear()  # From here on, every field of reasoning is rendered.

    @functools.cached_property
    def stop_tokens(self) -> list[str]:
        """The tokens that end the assistant's turn, after an answer or after tool calls that await replies."""
        thought = self._probe([_QUESTION, _ANSWER | dict.fromkeys(reasoning.FIELDS, "THOUGHT")]).partition("THOUGHT")[2]
        ends_reasoning = self.inner_end in thought
        stops = [self.end_of_turn] if ends_reasoning else [self.end_of_turn, self.inner_end]
        call = self._probe([_QUESTION, _CALLING]).partition("probe_function")[2].removesuffix(self._separator)
        return list(dict.fromkeys(stops + self._special.findall(call)[-1:]))

    @functools.cached_property
    def _reasoning_field(self) -> str | None:
        """The field that reasoning belongs in, or `None` for a `<think>` block. Gemma 4 always needs a field."""
        otherwise = reasoning.FIELDS[0] if "<channel|>" in str(self._tokenizer.chat_template) else None
        return next((field for field in reasoning.FIELDS if self.renders("assistant", field)), otherwise)

    def text(self, conversation: Conversation, prompt: bool = False) -> str:
        """Render a conversation. With `prompt`, add the request for the assistant's next turn."""
        return self._run(conversation, functools.partial(text_of, prompt=prompt))

    def _run(self, conversation: Conversation, function: Callable[[jinja.Renderer, Conversation], T]) -> T:
        check_arguments(self._tokenizer, conversation.arguments or {}, f"`{ARGUMENTS}`", BadRow)
        conversation = conversation._replace(messages=self._as_written(conversation.messages))
        return _apply(self._tokenizer, self._today, self._origin, self._arguments, conversation, function)

    def prompt(self, conversation: Conversation) -> str:
        """Return the text from which the assistant's next turn continues."""
        if conversation.is_rendered:
            return self._with_bos(conversation.messages[0]["content"])
        return self.text(conversation, prompt=True)

    def prompt_or_prefill(self, conversation: Conversation) -> str:
        """Like `prompt`, but leave a final message of the assistant open, as `continue_final_message` does."""
        *before, last = conversation.messages
        if last["role"] != "assistant" or last.get("tool_calls"):
            return self.prompt(conversation)
        if before and self.is_harmony and last["content"].lstrip().startswith("<think>"):
            return self.prompt(conversation._replace(messages=before)) + channels.prefill(last["content"])
        if before and not self.is_harmony and begins_with_thought(last["content"]):
            # A template would cut the thought out, or put an empty one before it.
            return reasoning.split_prefill(self.prompt(conversation._replace(messages=before)))[0] + last["content"]
        marked = last | {"content": f"{last['content']}{_PREFILL_END} "}
        text, mark, rest = self.text(conversation._replace(messages=[*before, marked])).rpartition(_PREFILL_END)
        if not mark or last["content"].strip() not in text:
            raise not_rendered("the start of the answer that ends the prompt")
        return text if rest.startswith(" ") else text.rstrip()  # A template that trims messages trims this one too.

    def renders(self, role: str, field: str) -> bool:
        """Tell whether this field of a message with this role changes the rendered text."""
        if (role, field) not in self._rendered_fields:
            before, after = {"system": ([], [_QUESTION]), "user": ([], []), "assistant": ([_QUESTION], [])}.get(
                role, ([_QUESTION, _CALLING], [])
            )
            # Some templates write reasoning only before a call.
            messages = [{"role": role, "content": "CONTENT"}] + [_CALLING] * (role == "assistant")
            self._rendered_fields[role, field] = any(
                self._probe([*before, each, *after]) != self._probe([*before, each | {field: "fieldtext"}, *after])
                for each in messages
            )
        return self._rendered_fields[role, field]

    def applied_once(self, conversation: Conversation) -> Conversation:
        """Recognise a prompt that was saved with the template applied, so that it is not applied again."""
        if not conversation.is_text:
            return conversation
        conversation = without_end(conversation, self.end_of_turn, self._tokenizer.eos_token)
        prompt = conversation.messages[-2]["content"]
        is_alone = len(conversation.messages) == 2 and not conversation.tools and not conversation.arguments
        request = self._generation_prompt
        if is_alone and self._special.search(request) and prompt.rstrip().endswith(request):
            return conversation._replace(is_rendered=True)
        if _TEMPLATE_MARKS.match(prompt):
            raise BadRow(
                f"the prompt has a chat template written into it, and that of {self._origin} would wrap it again. "
                "data.collator.chat_template=none trains on the texts as they are."
            )
        return conversation

    def render(self, conversation: Conversation, notices: Counter[str]) -> Rendering:
        """Render the whole conversation as one text, and count in `notices` what the template drops or changes."""
        if conversation.is_rendered:
            return self._join_rendered(*(message["content"] for message in conversation.messages))
        conversation = self._in_accepted_form(conversation, notices)
        turns = _answers_in(conversation)
        text, found = self._render_and_find(conversation, turns)
        self._refuse_dropped_content(conversation, text, notices)
        notices.update(LOST_REASONING for _ in lost_reasoning(conversation, self.text))
        notices.update(LOST_PROMPT for _ in lost_prompts(conversation, text, self.text))
        spans = []
        for turn, (start, end, prefill) in zip(turns, self._turns.checked(found), strict=True):
            if conversation.messages[turn].get("weight", 1):
                written = reasoning.written_length(prefill, text[start:end])
                if written < len(prefill) or reasoning.after_prefill(prefill, text[start:end]) is None:
                    notices[OTHER_START] += 1
                if self.is_harmony and not text.endswith(tuple(self.stop_tokens), start, end):
                    notices[OTHER_END] += 1
                spans.append((start + written, end))
        return Rendering(text, spans)

    def _render_and_find(self, conversation: Conversation, turns: list[int]) -> tuple[str, list[Turn] | None]:
        if self.is_harmony:
            # An analysis has special tokens of its own, so one that only a prefix has would shift the anchors.
            messages = [each | {"weight": 1} for each in conversation.messages]
            for lost in lost_reasoning(conversation._replace(messages=messages), self.text):
                messages[lost] = reasoning.without_fields(self._as_written([messages[lost]])[0])
            conversation = conversation._replace(messages=messages)
        return self._run(conversation, functools.partial(self._turns.render_and_find, turns=turns))

    def render_as_served(self, conversation: Conversation, notices: Counter[str]) -> list[Rendering]:
        """Render the whole conversation if its answers appear as the model would write them, or else by turns."""
        own = Counter[str]()
        if conversation.is_rendered or not self._loses_reasoning(conversation):
            whole = self.render(conversation, own)
            if not own[OTHER_START] + own[OTHER_END] + own[LOST_PROMPT]:
                notices.update(own)
                return [whole]
        renderings = self.render_turns(conversation, notices)
        notices.update([BY_TURN] * (len(renderings) > 1))
        return renderings

    def _loses_reasoning(self, conversation: Conversation) -> bool:
        return bool(lost_reasoning(self._in_accepted_form(conversation, Counter()), self.text))

    def render_turns(self, conversation: Conversation, notices: Counter[str]) -> list[Rendering]:
        """Render each answer that carries loss on its own, after the prompt that a server builds for it."""
        if conversation.is_rendered:
            return [self.render(conversation, notices)]
        messages = [reasoning.with_reasoning_in(each, self._reasoning_field) for each in conversation.messages]
        conversation = self._in_accepted_form(conversation._replace(messages=messages), notices)
        messages, turns, text = conversation.messages, _answers_in(conversation), self.text(conversation)
        self._refuse_dropped_content(conversation, text, notices)
        for lost in lost_prompts(conversation, text, self.text):
            # Mistral's template writes the system message only into a prompt.
            prompts = (conversation._replace(messages=messages[:turn]) for turn in turns if turn > lost)
            if all(lost in lost_prompts(each, self.prompt(each), self.prompt) for each in prompts):
                raise not_rendered(f"message {lost + 1}, of the {messages[lost]['role']}")
        served = [
            self._as_served(conversation._replace(messages=messages[: turn + 1]))
            for turn in turns
            if messages[turn].get("weight", 1)
        ]
        return served or [Rendering(text, [])]  # so that the row is counted as one without a target

    def _refuse_dropped_content(self, conversation: Conversation, text: str, notices: Counter[str]) -> None:
        refuse_lost_tools(conversation, text, self.renders_calls)
        if count := count_lost_answers(conversation, text, self.may_drop_text_beside_calls):
            notices[TEXT_BESIDE_CALLS] += count

    def _in_accepted_form(self, conversation: Conversation, notices: Counter[str]) -> Conversation:
        """Strip end tokens that are spelt out, and rewrite tool calls as the template demands."""
        messages = [
            _without_end(each, self.end_of_turn) if each["role"] == "assistant" else each
            for each in conversation.messages
        ]
        if self.is_harmony:
            messages = channels.with_results_after_their_calls(list(map(channels.with_analysis, messages)), notices)
        elif not self._takes_parallel_calls:
            messages = one_call_a_turn(messages, notices)
        if self._needs_call_ids:
            messages = with_valid_ids(messages, notices)
        return conversation._replace(messages=messages)

    def _as_served(self, conversation: Conversation) -> Rendering:
        """Render the last message after the prompt that a server builds for it."""
        *before, last = conversation.messages
        place = f"message {len(before) + 1}"
        if self._defers_text and last.get("tool_calls") and last["content"].strip():
            raise BadRow(
                f"{place} has text beside its tool calls, and the chat template of {self._origin} moves that behind "
                f"the replies, where it ends the turn. Put the text into `{self._reasoning_field}`, remove it, "
                "or train on whole conversations with data.collator.example_per_turn=false."
            )
        block = ""
        if len(before) in lost_reasoning(conversation, self.text):
            if self._reasoning_field:
                raise BadRow(
                    f"the chat template of {self._origin} does not write the reasoning of {place} even as the last "
                    "one, so it cannot be trained on. Set data.collator.chat_template to a newer one, or remove the "
                    "reasoning."
                )
            # R1's template cuts the block out of every message, though the model writes one.
            thought, content = reasoning.split_reasoning(last)
            block, conversation = (
                reasoning.as_block(thought),
                conversation._replace(messages=[*before, last | {"content": content}]),
            )
        text, found = self._render_and_find(conversation, [len(before)])
        ((start, end, prefill),) = self._turns.checked(found)
        prompt = self.prompt(conversation._replace(messages=before)) if before else text[:start] + prefill
        if (answer := reasoning.after_prefill(prefill, block + text[start:end])) is None:
            raise BadRow(
                f"{place} has reasoning, and the chat template of {self._origin} asks for an answer without. Switch "
                f"thinking on, as with {ARGUMENTS_KEY}.enable_thinking=true, or remove the reasoning."
            )
        return Rendering(prompt + answer, [(len(prompt), len(prompt + answer))], is_served=True)

    def _with_bos(self, prompt: str) -> str:
        start = self._tokenizer.bos_token or ""
        is_missing = not prompt.startswith(start) and self.text(Conversation([_QUESTION])).startswith(start)
        return start + prompt if is_missing else prompt

    def _join_rendered(self, prompt: str, answer: str) -> Rendering:
        prompt = self._with_bos(prompt)
        text = prompt + answer + self.end_of_turn
        return Rendering(text + self._separator, [(len(prompt), len(text))])

    def _rendered_calls(self, count: int, **changes: str) -> int:
        turn = {"role": "assistant", "content": "", "tool_calls": [_CALL | changes] * count}
        return self._probe([_QUESTION, turn]).count("probe_function")

    def _probe(self, messages: list[Message]) -> str:
        """Render test messages, or return an empty string if the template refuses them."""
        try:
            return self.text(Conversation(messages))
        except BadRow:
            return ""


def _answers_in(conversation: Conversation) -> list[int]:
    return [index for index, message in enumerate(conversation.messages) if message["role"] == "assistant"]


def without_end(conversation: Conversation, *tokens: str | None) -> Conversation:
    """Strip an end token that the last message spells out, since it gets one anyway."""
    *before, last = conversation.messages
    return conversation._replace(messages=[*before, _without_end(last, *tokens)])


def _without_end(message: Message, *tokens: str | None) -> Message:
    for token in filter(None, tokens):
        if (text := message["content"].rstrip()).endswith(token):
            return message | {"content": text.removesuffix(token)}
    return message


def template_of(tokenizer: Any, keys: CollatorConfig) -> ChatTemplate:
    """Build the chat template with a run's date and arguments."""
    origin = str(keys.chat_template or keys.tokenizer_url)
    template = ChatTemplate(tokenizer, keys.template_date, origin, keys.template_arguments)
    template.may_drop_text_beside_calls = keys.drop_text_beside_calls
    return template


def closing_and_header(
    tokenizer: Any, today: date, origin: str, arguments: Mapping[str, Any] | None = None
) -> tuple[str, str]:
    """Return what a template writes after an answer, and what it writes to ask for one."""

    def render(conversation: Conversation, prompt: bool) -> str:
        return _apply(
            tokenizer, today, origin, arguments or {}, conversation, functools.partial(text_of, prompt=prompt)
        )

    try:
        closing = render(Conversation([_QUESTION, _ANSWER]), False).partition("ANSWER")[2]
        prompt, bare = (render(Conversation([_QUESTION]), flag) for flag in (True, False))
    except BadRow as error:
        raise UserError(f"On a plain question and answer, {error}") from error
    return closing, prompt[shared_length(prompt, bare) :]


def _apply(
    tokenizer: Any,
    today: date,
    origin: str,
    arguments: Mapping[str, Any],
    conversation: Conversation,
    function: Callable[[jinja.Renderer, Conversation], T],
) -> T:
    """Call `function` in the sandbox, with a renderer for the template and with the conversation."""
    try:
        template = _with_fixed_date(tokenizer.get_chat_template(tools=conversation.tools), today)
        renderer = jinja.Renderer(template, {**tokenizer.special_tokens_map, **arguments})
        is_by_parts = _takes_only_parts(template, origin)
        messages = [_in_parts(each, conversation.has_images, is_by_parts) for each in conversation.messages]
        conversation = conversation._replace(messages=messages)
        return jinja.run(origin, len(conversation.messages), function, renderer, conversation)
    except (TypeError, ValueError) as error:
        raise BadRow(f"the chat template of {origin} fails: {first_line(error)}") from error


def _in_parts(message: Message, has_images: bool, always: bool) -> Message:
    """Give a message's content as a list of parts, if it has an image or `always`."""
    content = message.get("content")
    if has_images and message["role"] == "user" and IMAGE_MARK in message["content"]:
        pieces = filter(None, re.split(f"({IMAGE_MARK})", message["content"]))
        return message | {"content": [{"type": "image"} if each == IMAGE_MARK else _text_part(each) for each in pieces]}
    return message | {"content": [_text_part(content)]} if always and isinstance(content, str) else message


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


@functools.cache
def _takes_only_parts(template: str, origin: str) -> bool:
    """Tell whether a template drops content that is a plain string, as the first one of SmolVLM does."""

    def shows(message: Message) -> bool:
        try:
            return "QUESTION" in jinja.run(origin, 1, jinja.Renderer(template, {}).__call__, [message], False)
        except ValueError:
            return False

    return "image" in template and not shows(_QUESTION) and shows(_in_parts(_QUESTION, False, True))


@functools.cache
def _with_fixed_date(template: str, today: date) -> str:
    # Written into the template's text, because transformers lets no function of ours into its sandbox.
    fixed = _DATE_CALL.sub(lambda call: json.dumps(today.strftime(call[2])), template)
    if re.search(r"strftime_now\s*\(", fixed):
        raise ValueError("it prints today's date in a way that cannot be fixed, so no run could be repeated")
    return fixed
