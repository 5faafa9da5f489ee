"""Fitting tool calls to a strict chat template, and finding the content that a template drops.

To see whether a message is rendered, its text is replaced by a unique marker, which is then looked for in the output.
"""

import copy
import itertools
import json
from collections import Counter
from collections.abc import Callable

from collators.chat.messages import Conversation, Message
from collators.chat.reasoning import has_reasoning, split_reasoning, with_marker
from collators.sources.base import BadRow

SPLIT_CALLS = "turns with parallel tool calls became consecutive turns, since the chat template takes one call a turn"
NEW_CALL_IDS = "conversations had their tool calls' ids rewritten, since the chat template takes only nine characters"

LOST_REASONING = "answers had their reasoning dropped by the chat template, as example_per_turn=false asks"
LOST_PROMPT = "messages that are no answers were dropped by the chat template, as example_per_turn=false asks"
TEXT_BESIDE_CALLS = "texts beside tool calls were left out, as data.collator.drop_text_beside_calls allows"
Render = Callable[[Conversation], str]


def one_call_a_turn(messages: list[Message], notices: Counter[str]) -> list[Message]:
    """Split parallel tool calls into consecutive assistant turns."""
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


def with_valid_ids(messages: list[Message], notices: Counter[str]) -> list[Message]:
    """Rewrite call ids to the nine characters that Mistral demands. A reply without one answers the oldest call."""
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


def refuse_lost_tools(conversation: Conversation, text: str, renders_calls: bool) -> None:
    """Refuse a row whose calls or tools are not rendered. A call's name alone is no proof, as the tools have it too."""
    calls = [call["function"]["name"] for message in conversation.messages for call in message.get("tool_calls", [])]
    if calls and not (renders_calls and all(name in text for name in calls)):
        raise not_rendered("the row's tool calls")
    functions = (
        tool["function"] if isinstance(tool.get("function"), dict) else tool for tool in conversation.tools or []
    )
    if not all(str(function.get("name", "")) in text for function in functions):
        raise not_rendered("the row's `tools`")


def count_lost_answers(conversation: Conversation, text: str, may_drop_beside_calls: bool) -> int:
    """Count the texts beside tool calls that may be dropped, and refuse any other answer that is not rendered."""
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
    """Return the indices of the dropped messages that are not the assistant's. A reworded one is not dropped."""
    others = ((n, each) for n, each in enumerate(conversation.messages) if each["role"] != "assistant")
    marked = {n: each | {"content": _marker(n)} for n, each in others if not _is_in(each["content"], text)}
    return _missing_markers(conversation, marked, render)


def not_rendered(what: str) -> BadRow:
    return BadRow(
        f"the chat template does not render {what}. Set data.collator.chat_template to one that does, or leave such "
        "rows out with data.collator.skip_bad_rows=true."
    )


def _is_in(content: str, text: str) -> bool:
    return content.strip() in text or json.dumps(content.strip(), ensure_ascii=False)[1:-1] in text


def lost_reasoning(conversation: Conversation, render: Render) -> list[int]:
    """Return the indices of the answers that carry loss and whose reasoning is not rendered."""
    answers = ((n, each) for n, each in enumerate(conversation.messages) if has_reasoning(each) and _is_target(each))
    return _missing_markers(conversation, {n: with_marker(each, _marker(n)) for n, each in answers}, render)


def _is_target(message: Message) -> bool:
    return bool(message.get("weight", 1))


def _marker(number: int) -> str:
    return f"traced{number}text"


def _missing_markers(conversation: Conversation, marked: dict[int, Message], render: Render) -> list[int]:
    """Render with the `marked` messages in place, and return the indices of those whose marker is absent."""
    if not marked:
        return []
    text = render(conversation._replace(messages=[marked.get(n, each) for n, each in enumerate(conversation.messages)]))
    return [number for number in marked if _marker(number) not in text]
