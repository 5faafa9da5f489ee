"""Bringing tool calls into the form that a strict chat template demands."""

import copy
import itertools
from collections import Counter

from collators.chat.messages import Message

SPLIT_CALLS = "turns with parallel tool calls became consecutive turns, since the chat template takes one call a turn"
NEW_CALL_IDS = "conversations had their tool calls' ids rewritten, since the chat template takes only nine characters"


def one_call_a_turn(messages: list[Message], notices: Counter[str]) -> list[Message]:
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
