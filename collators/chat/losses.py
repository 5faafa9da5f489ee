"""What a chat template leaves out of a conversation."""

import json
from collections import Counter
from collections.abc import Callable

from collators.chat.messages import Conversation
from collators.chat.reasoning import has_reasoning, split_reasoning, with_tracer

LOST_CALLS = "tool calls are missing from the training text, since the chat template does not render them"
LOST_TOOLS = "conversations lost their tool definitions, since the chat template does not render them"
LOST_TEXT = "messages had their text dropped or rewritten by the chat template"
LOST_REASONING = (
    "messages had their reasoning dropped by the chat template. In SFT, data.collator.example_per_turn=true trains on "
    "the reasoning of every turn"
)


def count_losses(conversation: Conversation, text: str, renders_calls: bool, notices: Counter[str]) -> None:
    """All but reasoning. A call's name in `text` is no proof of the call, since the tools' definitions have it too."""
    for message in conversation.messages:
        content = (split_reasoning(message)[1] if message["role"] == "assistant" else message["content"]).strip()
        if content not in text and json.dumps(content, ensure_ascii=False)[1:-1] not in text:
            notices[LOST_TEXT] += 1
        for call in message.get("tool_calls", []):
            if not renders_calls or call["function"]["name"] not in text:
                notices[LOST_CALLS] += 1
    functions = (
        tool["function"] if isinstance(tool.get("function"), dict) else tool for tool in conversation.tools or []
    )
    names = (str(function.get("name", "")) for function in functions)
    if not all(name in text for name in names):
        notices[LOST_TOOLS] += 1


def lost_reasoning(conversation: Conversation, render: Callable[[Conversation], str]) -> list[int]:
    """The places of the messages whose reasoning is not rendered."""
    tracers = {n: f"traced{n}reasoning" for n, message in enumerate(conversation.messages) if has_reasoning(message)}
    if not tracers:
        return []
    messages = [with_tracer(each, tracers[n]) if n in tracers else each for n, each in enumerate(conversation.messages)]
    text = render(conversation._replace(messages=messages))
    return [n for n, tracer in tracers.items() if tracer not in text]
