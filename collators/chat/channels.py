"""Fitting messages to a template in harmony, the chat format of gpt-oss, and reading a sampled turn back into one.

Such a template reads reasoning only from `thinking`. It writes only the first call of a message, and names each result
after the latest call.
"""

import itertools
import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

from horizonlm_base.harmony import CALL, CHANNEL, END, FUNCTIONS, MESSAGE, START, split_messages
from collators.chat import reasoning
from collators.chat.compatibility import one_call_a_turn
from collators.chat.messages import Message
from collators.chat.tool_calls import typed_call
from collators.sources.base import BadRow

FIELD = "thinking"
FINAL = f"{CHANNEL}final{MESSAGE}"


def with_analysis(message: Message) -> Message:
    """Move reasoning to where the template reads it. Beside a call, the template takes the text for the reasoning."""
    if any(name in message for name in reasoning.FIELDS if name != FIELD) or FIELD not in message:
        message = reasoning.with_reasoning_in(message, FIELD)
    if message.get("tool_calls") and message["content"] and not message.get(FIELD):
        return message | {"content": "", FIELD: message["content"]}
    return message


def as_written(messages: list[Message]) -> list[Message]:
    """Return the messages as the template can write them. A call with reasoning has no place for further text."""
    messages = with_results_after_their_calls(list(map(with_analysis, messages)), Counter())
    return [each | {"content": ""} if each.get("tool_calls") else each for each in messages]


def with_results_after_their_calls(messages: list[Message], notices: Counter[str]) -> list[Message]:
    """Turn parallel calls into turns of one call, each followed by its result."""
    runs = [list(run) for _, run in itertools.groupby(one_call_a_turn(messages, notices), _kind)]
    for calls, results in itertools.pairwise([*runs, []]):
        if len(calls) < 2 or _kind(calls[0]) != "call":
            continue
        if len(results) != len(calls) or _kind(results[0]) != "tool":
            raise BadRow(
                f"the assistant makes {len(calls)} tool calls at once, and the chat template needs each call's result "
                "before the next call. Give each call one result, or keep only the first call."
            )
        calls[:] = [each for call in calls for each in (call, _take_result(call["tool_calls"][0], results))]
    return list(itertools.chain(*runs))


def _kind(message: Message) -> str:
    return "call" if message.get("tool_calls") else message["role"]


def _take_result(call: dict[str, Any], results: list[Message]) -> Message:
    """Remove the result with the call's id, or else the first with its name, or else the first."""
    keys = ("tool_call_id", call.get("id")), ("name", call["function"]["name"])
    found = (n for key, value in keys for n, each in enumerate(results) if value and each.get(key) == value)
    return results.pop(next(found, 0))


def prefill(text: str) -> str:
    """Write the start of an answer that begins with `<think>` in channels."""
    thought, close, rest = text.lstrip().removeprefix("<think>").lstrip().partition("</think>")
    following = f"{END}{START}assistant{FINAL}{rest.lstrip()}" if close else ""
    return f"{CHANNEL}analysis{MESSAGE}{thought.rstrip() if close else thought}{following}"


def read_turn(tokenizer: Any, turn: Sequence[int], tools: Sequence[dict[str, Any]]) -> Message | None:
    """Parse a turn with its stop token, or return `None` if it has a call that is malformed or unfinished."""
    messages, calls = split_messages(tokenizer, turn), []
    if messages[-1].end == CALL:
        call = messages.pop()
        if not call.recipient.startswith(FUNCTIONS):
            return None
        try:
            arguments = json.loads(tokenizer.decode(call.tokens))
            calls = [typed_call(call.recipient.removeprefix(FUNCTIONS), arguments, tools)]
        except (ValueError, TypeError, RecursionError):
            return None
    if any(each.recipient for each in messages):
        return None
    texts: dict[str, list[str]] = {}
    for each in messages:
        # Commentary before a call tells the user of it. Otherwise only the final channel is meant for the user.
        is_spoken = each.is_answer or (calls and each.channel == "commentary")
        text = tokenizer.decode(each.tokens, skip_special_tokens=True)
        texts.setdefault("content" if is_spoken else "reasoning_content", []).append(text)
    joined = {name: "\n\n".join(parts).strip() for name, parts in texts.items()}
    return {"role": "assistant", "content": ""} | joined | ({"tool_calls": calls} if calls else {})
