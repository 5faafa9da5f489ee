"""What a chat template leaves out of a conversation."""

import json
from collections.abc import Callable

from collators.chat.messages import Conversation, Message
from collators.chat.reasoning import has_reasoning, split_reasoning, with_tracer
from collators.sources.base import BadRow

LOST_REASONING = "answers had their reasoning dropped by the chat template, as example_per_turn=false asks"
LOST_PROMPT = "messages that are no answers were dropped by the chat template, as example_per_turn=false asks"
TEXT_BESIDE_CALLS = "texts beside tool calls were left out, as data.collator.drop_text_beside_calls allows"
Render = Callable[[Conversation], str]


def refuse_lost_tools(conversation: Conversation, text: str, renders_calls: bool) -> None:
    """A call's name in `text` is no proof of the call, since the tools' definitions have it too."""
    calls = [call["function"]["name"] for message in conversation.messages for call in message.get("tool_calls", [])]
    if calls and not (renders_calls and all(name in text for name in calls)):
        raise not_rendered("the row's tool calls")
    functions = (
        tool["function"] if isinstance(tool.get("function"), dict) else tool for tool in conversation.tools or []
    )
    if not all(str(function.get("name", "")) in text for function in functions):
        raise not_rendered("the row's `tools`")


def count_lost_answers(conversation: Conversation, text: str, may_drop_beside_calls: bool) -> int:
    """The texts beside tool calls that are left out. Any other answer that is not rendered as it stands is refused."""
    count = 0
    for number, message in enumerate(conversation.messages, 1):
        if message["role"] != "assistant" or not _is_target(message):
            continue
        if _is_in(content := split_reasoning(message)[1], text) or "".join(content.split()) in "".join(text.split()):
            continue
        if not message.get("tool_calls"):
            raise not_rendered(f"all the text of message {number}")
        if not may_drop_beside_calls:
            raise BadRow(
                f"message {number} has text beside its tool calls, and the chat template has no place for that. Set "
                "data.collator.chat_template to one that has, or train on the calls alone with "
                "data.collator.drop_text_beside_calls=true."
            )
        count += 1
    return count


def lost_prompts(conversation: Conversation, text: str, render: Render) -> list[int]:
    """The places of the other messages that are dropped. A template may respell one, as it does when served."""
    others = ((n, each) for n, each in enumerate(conversation.messages) if each["role"] != "assistant")
    traced = {n: each | {"content": _tracer(n)} for n, each in others if not _is_in(each["content"], text)}
    return _untraced(conversation, traced, render)


def not_rendered(what: str) -> BadRow:
    return BadRow(
        f"the chat template does not render {what}. Set data.collator.chat_template to one that does, or leave such "
        "rows out with data.collator.skip_bad_rows=true."
    )


def _is_in(content: str, text: str) -> bool:
    return content.strip() in text or json.dumps(content.strip(), ensure_ascii=False)[1:-1] in text


def lost_reasoning(conversation: Conversation, render: Render) -> list[int]:
    """The places of the answers to be learnt whose reasoning is not rendered."""
    answers = ((n, each) for n, each in enumerate(conversation.messages) if has_reasoning(each) and _is_target(each))
    return _untraced(conversation, {n: with_tracer(each, _tracer(n)) for n, each in answers}, render)


def _is_target(message: Message) -> bool:
    return bool(message.get("weight", 1))


def _tracer(number: int) -> str:
    return f"traced{number}text"


def _untraced(conversation: Conversation, traced: dict[int, Message], render: Render) -> list[int]:
    if not traced:
        return []
    text = render(conversation._replace(messages=[traced.get(n, each) for n, each in enumerate(conversation.messages)]))
    return [number for number in traced if _tracer(number) not in text]
