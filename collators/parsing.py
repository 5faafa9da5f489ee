"""Parsing a row: converting other tools' formats to ours, and tracking which columns the collator uses."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from horizonlm_base.pictures import Picture
from collators.rows import (
    EXCHANGES,
    HIDDEN,
    IMAGES,
    MESSAGE_LISTS,
    READ_COLUMNS,
    flattened,
    literal,
    lower_keys,
    within_limits,
)
from collators.sources.base import CONTINUES, BadRow, Record, Row, TableRow, VerbatimFloat
from collators.sources.tables import UNSEEN_CHARACTERS, has_unseen_characters
from collators.unused import (
    ANSWER_COLUMNS,
    COLUMN,
    FIELD,
    REASONING_COLUMNS,
    is_needed,
    repeats,
    texts_in,
    unused_notice,
)

Content = TypeVar("Content")

_OTHER_NAMES = {
    "system_prompt": "system",
    "loss_mask": "completion_mask",
    "assistant_mask": "assistant_masks",
    "preferred_output": "chosen",
    "non_preferred_output": "rejected",
}
_ANSWERS_OF_PAIRS = ("chosen", "rejected", "chosen_response", "rejected_response", "output_1", "output_2")
_TEXT_OR_MESSAGES = {*(name for pair in EXCHANGES for name in pair), *_ANSWERS_OF_PAIRS}
_LISTS = re.compile("|".join([*MESSAGE_LISTS, r"rejected_messages|history|instances|tools|contents|episode_\d+"]))
_MEDIA = re.compile("(?:rejected_)?(image|video|audio)s?")
_ASKERS, _ANSWERERS = {"human", "user"}, {"assistant", "gpt", "bot"}
_ROLE = re.compile(r"""["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt|model)["']""", re.IGNORECASE)
_OPENS_AN_OBJECT = re.compile(r"""\s*\[?\s*\{\s*["']""")


class Fields(dict[str, Any]):
    """A row's non-null columns, by lower-case name. It records which are looked up; `in` and `peek` do not count."""

    def __init__(self, columns: Row, nulls: Collection[str] = ()) -> None:
        super().__init__(columns)
        self.nulls = nulls
        """The columns that the source has, and that are empty in this row."""
        self.taken = {CONTINUES}
        """The columns that have been used."""
        self.spare = [ANSWER_COLUMNS]
        """Patterns of the columns that this form of row may leave unused, whatever they hold."""
        self.unused_columns: Row = {}
        """The unused columns that were accepted only because their values look like tags."""
        self.message_fields: list[tuple[str, str, Any]] = []
        """The role, name and value of each field that only a chat template could read."""
        self.pictures: tuple[Picture, ...] = ()

    def __getitem__(self, name: str) -> Any:
        self.taken.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401 (this is `get`)

    def peek(self, name: str) -> Any:
        return super().get(name)

    def overlaid(self, columns: Row) -> "Fields":
        """Return the row with further columns. Lookups in it are recorded in this row too."""
        both = Fields({**self, **columns}, self.nulls)
        both.taken, both.spare, both.message_fields = self.taken, self.spare, self.message_fields
        return both


class NeededColumn(BadRow):
    """An unused column holds text that the example seems to need."""

    def __init__(self, name: str, value: Any, field: str = "") -> None:
        """If the column holds an object, the advice names only its needed `field`, since the others may be in use."""
        self.finding = f"the column `{name:.80}` holds {value!r:.60}, which is no part of the example"
        path = f"{name}.{field}" if field else name
        if re.fullmatch(REASONING_COLUMNS, field or name):
            use = f"'data.dataset.columns={{reasoning_content:{path}}}' trains on it as the answer's reasoning"
        else:
            use = f"'data.dataset.columns={{context:{path}}}' adds it to the prompt, and a list there adds several"
        super().__init__(f"{self.finding}. {use}. If it is not needed, set 'data.dataset.ignore_columns=[{path}]'.")


def parse_row(
    record: Record, parse: Callable[[Fields], Content], renders: Callable[[str, str], bool], notices: Counter[str]
) -> tuple[Fields, Content]:
    """Load a row and call `parse` on it. Unused content that the example needs raises, and the rest goes to `notices`.

    `renders` tells whether the chat template reads a given field in the messages of a given role.
    """
    raw = record.load()
    columns = lower_keys(within_limits(raw))
    nulls = {name.removeprefix(HIDDEN) for name in set(map(_lower, raw)) - columns.keys()}
    row = Fields(in_common_form(columns, isinstance(raw, TableRow)), nulls)
    content = parse(row)
    row.taken |= {"image", "images", IMAGES} if IMAGES in row else set()
    if isinstance(raw, TableRow) and any(has_unseen_characters(columns.get(name)) for name in row.taken & READ_COLUMNS):
        notices[UNSEEN_CHARACTERS] += 1
    left = {name.removeprefix(HIDDEN): row.peek(name) for name in row if name not in row.taken}
    left |= {name: value for name, value in raw.items() if value is not None and value is not columns[_lower(name)]}
    fields = [(name, value) for role, name, value in row.message_fields if not renders(role, name)]
    _refuse_media(row)
    if left or fields:
        _refuse_needed_inputs(row, left, fields)
    unread = (each for name, value in left.items() for each in _unread_parts(row, name, value))
    notices.update({unused_notice(COLUMN, name) for name in unread})
    notices.update({unused_notice(FIELD, name) for name, _ in fields})
    return row, content


def _unread_parts(row: Fields, column: str, value: Any) -> list[str]:
    """Name an unused column, or only its other fields if the example has some of them, as through a dotted path."""
    if not isinstance(value, dict):
        return [column]
    example, fields = "\n".join(texts_in([row.peek(name) for name in row.taken])), flattened({column: value})
    used = {name for name, item in fields.items() if (texts := list(texts_in(item))) and repeats(example, texts[0])}
    return [name for name in fields if name not in used] if used else [column]


def _lower(name: str) -> str:
    return name.strip().lower()


def _refuse_needed_inputs(row: Fields, columns: Row, fields: list[tuple[str, Any]]) -> None:
    """Raise for an unused message field or column that the example needs. A whole conversation needs no column."""
    read = [row.peek(name) for name in row if name in row.taken]
    messages = [lower_keys(each) for value in read if isinstance(value, list) for each in value if type(each) is dict]
    for name, value in fields:
        contents = list(texts_in([each.get("content", each.get("value")) for each in messages]))
        if (
            name != "name"
            and not re.fullmatch("reasoning(_content)?|thinking", name)
            and is_needed(name, value, contents)
        ):
            raise BadRow(
                f"a message has the field `{name:.80}` with {value!r:.60}, which the chat template does not render. "
                f"Put it into `content`. If it is not needed, set 'data.dataset.ignore_columns=[{name}]'."
            )
    is_whole = any(str(each.get("role", each.get("from"))).lower() in _ASKERS for each in messages)
    for name, value in () if is_whole or "input_ids" in row.taken else columns.items():
        if not re.fullmatch("|".join(row.spare), _lower(name)):
            if is_needed(_lower(name), value, example := list(texts_in(read))):
                for field, item in flattened(value).items() if isinstance(value, dict) else ():
                    if is_needed(_lower(name), {field.partition(".")[0]: item}, example):
                        raise NeededColumn(name, {field: item}, field)
                raise NeededColumn(name, value)
            row.unused_columns[name] = value


def _refuse_media(row: Fields) -> None:
    """ms-swift and verl mark the place of an image with `<image>`, and keep the image in a column."""
    for kind in filter(None, map(_MEDIA.fullmatch, row)):
        name, texts = kind[0], texts_in(dict(row.items()))
        if name not in row.taken and row.peek(name) and any(f"<{kind[1]}>" in text for text in texts):
            raise BadRow(
                f"the text has <{kind[1]}> where the column `{name}` belongs, and this run cannot read that. "
                f"data.collator.skip_bad_rows=true leaves such rows out, and 'data.dataset.ignore_columns=[{name}]' "
                "trains on their text alone."
            )


def in_common_form(columns: Row, is_table: bool) -> Row:
    """Convert a row of another tool's format, given with `lower_keys`, to the columns that the collators read.

    In a table every cell is text, so a cell that looks like a list of messages is parsed as one.
    """
    row = with_verbatim_numbers(columns)
    for theirs, ours in _OTHER_NAMES.items():
        if theirs in row and ours not in row and ("mask" not in ours or "input_ids" in row):
            row[ours] = row.pop(theirs)
    for name, value in row.items():
        if not isinstance(value, str):
            continue
        if _LISTS.fullmatch(name):
            row[name] = literal(value, value)
        elif name in _TEXT_OR_MESSAGES and _OPENS_AN_OBJECT.match(value) and _ROLE.search(value):
            if is_table:
                row[name] = _messages_in(value, name)
            elif name in _ANSWERS_OF_PAIRS:
                row[name] = literal(value, value)
    row |= {name: _from_rounds(row[name]) for name in MESSAGE_LISTS if isinstance(row.get(name), list)}
    if "contents" in row and "messages" not in row:
        return _from_gemini(row)
    if (
        isinstance(request := row.get("input"), dict) and "messages" in request and "chosen" in row
    ):  # OpenAI's pair format
        del row["input"]
        return lower_keys(request) | row
    return row


def with_verbatim_numbers(mapping: dict[str, Any]) -> dict[str, Any]:
    """Drop NaN, which pandas writes for null, and turn numbers that would lose their spelling into text."""
    return {
        name: value.text if isinstance(value, VerbatimFloat) and name not in ("label", "weight") else value
        for name, value in mapping.items()
        if not (isinstance(value, float) and math.isnan(value))
    }


def _messages_in(cell: str, column: str) -> Any:
    if (value := literal(cell, None)) is None:
        raise BadRow(f"`{column}` looks like messages, and is neither JSON nor a Python list. Correct the row.")
    items = value if isinstance(value, list) else [value]
    are_messages = all(isinstance(item, dict) and lower_keys(item).keys() & {"role", "from"} for item in items)
    return items if are_messages else cell


def _from_rounds(items: list[Any]) -> list[Any]:
    """ms-swift's form of ShareGPT has one object for a question and its answer, such as {human, assistant}."""
    messages = []
    for item in items:
        parts = lower_keys(item) if isinstance(item, dict) and "role" not in item else {}
        if not (parts.keys() & _ASKERS and parts.keys() <= _ASKERS | _ANSWERERS):
            return items
        messages += [{"role": role, "content": parts[role]} for role in sorted(parts, key=_ANSWERERS.__contains__)]
    return messages


def _from_gemini(row: Row) -> Row:
    turns = row.pop("contents")
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        return row | {"contents": turns}  # it is an ordinary column of that name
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
