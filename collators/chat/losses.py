"""What a chat template leaves out of a conversation."""

import json
from collections.abc import Callable

from collators.chat.messages import Conversation, Message
from collators.chat.reasoning import has_reasoning, split_reasoning, with_tracer
from collators.sources.base import BadRow

LOST_REASONING = "answers had their reasoning dropped by the chat template, as example_per_turn=false asks"
TEXT_BESIDE_CALLS = "texts beside tool calls were left out, as data.collator.drop_text_beside_calls allows"
_REMEDY = (
    "Set data.collator.chat_template to one that does, or leave such rows out with data.collator.skip_bad_rows=true."
)
Render = Callable[[Conversation], str]


def refuse_lost_tools(conversation: Conversation, text: str, renders_calls: bool) -> None:
    """A call's name in `text` is no proof of the call, since the tools' definitions have it too."""
    calls = [call["function"]["name"] for message in conversation.messages for call in message.get("tool_calls", [])]
    if calls and not (renders_calls and all(name in text for name in calls)):
        raise BadRow(f"the row has tool calls, and the chat template does not render them. {_REMEDY}")
    functions = (
        tool["function"] if isinstance(tool.get("function"), dict) else tool for tool in conversation.tools or []
    )
    if not all(str(function.get("name", "")) in text for function in functions):
        raise BadRow(f"the row defines `tools`, and the chat template does not render them. {_REMEDY}")


def count_lost_texts(conversation: Conversation, text: str, render: Render, may_drop_beside_calls: bool) -> int:
    """Those beside tool calls. Any other is refused. A template may respell a prompt, as it does when served."""
    count = 0
    for number, message in enumerate(conversation.messages):
        is_answer = message["role"] == "assistant"
        content = (split_reasoning(message)[1] if is_answer else message["content"]).strip()
        if content in text or json.dumps(content, ensure_ascii=False)[1:-1] in text:
            continue
        if is_answer and ("".join(content.split()) in "".join(text.split()) or not _is_target(message)):
            continue
        if message.get("tool_calls"):
            if not may_drop_beside_calls:
                raise BadRow(
                    f"message {number + 1} has text beside its tool calls, and the chat template has no place for "
                    "that. Set data.collator.chat_template to one that has, or train on the calls alone with "
                    "data.collator.drop_text_beside_calls=true."
                )
            count += 1
        elif is_answer or _untraced(conversation, {number: message | {"content": _tracer(number)}}, render):
            role = message["role"]
            raise BadRow(f"the chat template does not render the text of message {number + 1} ({role}). {_REMEDY}")
    return count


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
