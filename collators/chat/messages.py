"""Checking a row's conversation and bringing it to the form that chat templates expect."""

import json
from typing import Any, NamedTuple

from collators.sources.base import BadRow, Row

Message = dict[str, Any]
_ROLES = ("system", "user", "assistant", "tool", "ipython")
_QUESTION_ANSWER_COLUMNS = (("question", "answer"), ("prompt", "completion"))
COLUMN_FORMS = "`messages`, " + ", or ".join(f"`{first}` and `{second}`" for first, second in _QUESTION_ANSWER_COLUMNS)


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None


def lower_keys(mapping: dict[str, Any]) -> dict[str, Any]:
    """The entries that are not null, under lower-case names. Arrow gives every row the fields of all rows."""
    return {key.strip().lower(): value for key, value in mapping.items() if value is not None}


def find_conversation(row: Row) -> Conversation | None:
    """The conversation of a row with `lower_keys`, if its columns are of a known form."""
    if "messages" in row:
        return read_conversation(row["messages"], row, "messages")
    for question, answer in _QUESTION_ANSWER_COLUMNS:
        if question in row and answer in row:
            turns = _as_turns(row[question], "user") + _as_turns(row[answer], "assistant")
            return read_conversation(turns, row, f"{question}/{answer}")
    return None


def read_conversation(messages: Any, row: Row, column: str) -> Conversation:
    """`messages` from the row's `column`, with the row's `system` and `tools`."""
    messages, tools = _parsed(messages, column), _parsed(row.get("tools") or [], "tools")
    if not isinstance(messages, list) or not messages:
        raise BadRow(f"`{column}` must be a list of one or more {{role, content}} messages.")
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise BadRow("`tools` must be a list of objects.")
    checked = [_read_message(message, f"message {n} of `{column}`") for n, message in enumerate(messages, 1)]
    if system := _read_content(row.get("system", ""), "`system`"):
        if checked[0]["role"] != "system":
            checked.insert(0, {"role": "system", "content": system})
        elif checked[0]["content"] != system:
            raise BadRow(f"the column `system` and the first message of `{column}` differ. Keep one of them.")
    return Conversation(checked, tools or None)


def _as_turns(value: Any, role: str) -> list[Any]:
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def _parsed(value: Any, place: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise BadRow(f"{place} is text that is not valid JSON ({error}). Correct the row.") from error


def _read_message(raw: Any, place: str) -> Message:
    if not isinstance(raw, dict):
        raise BadRow(f"{place} must be an object with `role` and `content`.")
    message = lower_keys(raw)
    role = str(message.get("role")).strip().lower()
    if role not in _ROLES:
        raise BadRow(f"{place} has the role {message.get('role')!r}. Use one of {', '.join(_ROLES)}.")
    # Llama 3's template takes any message with this key, even an empty one, for a call.
    if calls := _parsed(message.pop("tool_calls", None) or [], f"`tool_calls` in {place}"):
        if role != "assistant" or not isinstance(calls, list):
            raise BadRow(f"{place} has `tool_calls`, which must be a list in an assistant's message.")
        message["tool_calls"] = [_read_call(call, place) for call in calls]
    elif "content" not in message:
        raise BadRow(f"{place} has no `content`. Give it text, or remove the message.")
    if message.get("weight", 1) != 1:
        raise BadRow(f"{place} has a `weight`, and the objective weighs all assistant turns alike. Remove the field.")
    return message | {"role": role, "content": _read_content(message.get("content", ""), place)}


def _read_content(content: Any, place: str) -> str:
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        return "".join(part["text"] for part in content)
    if type(content) not in (str, int, float):
        raise BadRow(f"the content of {place} must be text or a list of text parts.")
    return str(content)


def _read_call(call: Any, place: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"a tool call in {place} must have the form {{type, function: {{name, arguments}}}}.")
    # Templates encode the arguments themselves, so a JSON string would be encoded twice.
    arguments = _parsed(function.get("arguments") or {}, f"`arguments` of a tool call in {place}")
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
