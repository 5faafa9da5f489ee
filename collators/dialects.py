"""Rows as other tools write them, brought into the forms that the collators read."""

import ast
import json
import math
import re
from typing import Any

from collators.rows import EXCHANGES, MESSAGE_LISTS, lower_keys, within_limits
from collators.sources.base import BadRow, Row, TypedNumber, load_json

_OTHER_NAMES = {
    "system_prompt": "system",
    "loss_mask": "completion_mask",
    "assistant_mask": "assistant_masks",
    "preferred_output": "chosen",
    "non_preferred_output": "rejected",
}
_ANSWERS_OF_PAIRS = ("chosen", "rejected", "output_1", "output_2")
_TEXT_OR_MESSAGES = {*(name for pair in EXCHANGES for name in pair), *_ANSWERS_OF_PAIRS}
_LISTS = re.compile("|".join([*MESSAGE_LISTS, "history", "instances", "tools", "contents", r"episode_\d+"]))
_ROLE = re.compile(r"""["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt|model)["']""", re.IGNORECASE)
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|(?<=\})\s+(?=\{)""")
_OPENS_AN_OBJECT = re.compile(r"""\s*\[?\s*\{\s*["']""")


def in_common_form(columns: Row, is_table: bool) -> Row:
    """`columns` has `lower_keys`. In a table every cell is text, so one that looks like messages is taken for them."""
    row = as_typed(columns)
    for theirs, ours in _OTHER_NAMES.items():
        if theirs in row and ours not in row and ("mask" not in ours or "input_ids" in row):
            row[ours] = row.pop(theirs)
    for name, value in row.items():
        if not isinstance(value, str):
            continue
        if _LISTS.fullmatch(name):
            row[name] = _literal(value, value)
        elif name in _TEXT_OR_MESSAGES and _OPENS_AN_OBJECT.match(value) and _ROLE.search(value):
            if is_table:
                row[name] = _messages_in(value, name)
            elif name in _ANSWERS_OF_PAIRS:
                row[name] = _literal(value, value)
    if "contents" in row and "messages" not in row:
        return _from_gemini(row)
    if isinstance(request := row.get("input"), dict) and "messages" in request and "chosen" in row:  # OpenAI's pairs
        del row["input"]
        return lower_keys(request) | row
    return row


def as_typed(mapping: dict[str, Any]) -> dict[str, Any]:
    """Without NaN, which pandas writes for null, and with each number that would lose its spelling as text."""
    return {
        name: value.text if isinstance(value, TypedNumber) and name not in ("label", "weight") else value
        for name, value in mapping.items()
        if not (isinstance(value, float) and math.isnan(value))
    }


def _literal(text: str, otherwise: Any) -> Any:
    """JSON, or what Python prints, as pandas leaves a list in a file. An array has no commas between its objects."""
    for parse in (load_json, lambda text: ast.literal_eval(_STRING_OR_GAP.sub(lambda m: m[1] or ",", text.strip()))):
        try:
            return within_limits(parse(text))
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            continue
    return otherwise


def _messages_in(cell: str, column: str) -> Any:
    if (value := _literal(cell, None)) is None:
        raise BadRow(f"`{column}` looks like messages, and is neither JSON nor a Python list. Correct the row.")
    items = value if isinstance(value, list) else [value]
    are_messages = all(isinstance(item, dict) and lower_keys(item).keys() & {"role", "from"} for item in items)
    return items if are_messages else cell


def _from_gemini(row: Row) -> Row:
    turns = row.pop("contents")
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        return row | {"contents": turns}  # a text of that name
    for name in ("systeminstruction", "system_instruction"):
        if isinstance(system := row.pop(name, None), dict | str):
            turns = [{"parts": [{"text": system}]} if isinstance(system, str) else system, *turns]
            turns[0] = turns[0] | {"role": "system"}
    if isinstance(tools := row.get("tools"), list) and all(isinstance(tool, dict) for tool in tools):
        declared = (_camel_or_snake(tool).get("functiondeclarations") for tool in tools)
        row["tools"] = [
            tool
            for own, functions in zip(tools, declared, strict=True)
            for tool in ([{"type": "function", "function": each} for each in functions] if functions else [own])
        ]
    return row | {"messages": [message for turn in turns for message in _gemini_messages(lower_keys(turn))]}


def _gemini_messages(turn: dict[str, Any]) -> list[dict[str, Any]]:
    if not isinstance(parts := turn.pop("parts", None), list) or not all(isinstance(part, dict) for part in parts):
        raise BadRow("each of `contents` must have `parts`, a list of objects.")
    texts, calls, replies = [], [], []
    for part in parts:
        known = _camel_or_snake(part)
        if isinstance(call := known.get("functioncall"), dict):
            calls.append({"name": call.get("name"), "arguments": call.get("args")})
        elif isinstance(reply := known.get("functionresponse"), dict):
            content = json.dumps(reply.get("response"), ensure_ascii=False, default=str)
            replies.append({"role": "tool", "name": reply.get("name"), "content": content})
        else:
            texts.append(part)
    own = [{"role": "user"} | turn | {"content": texts or "", "tool_calls": calls}] if texts or not replies else []
    return replies + own


def _camel_or_snake(mapping: dict[str, Any]) -> dict[str, Any]:
    return {name.replace("_", ""): value for name, value in lower_keys(mapping).items()}
