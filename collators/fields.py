"""Reading a row so that nothing in it is passed over unnoticed."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

from collators.account import COLUMN, FIELD, unread
from collators.dialects import in_common_form
from collators.rows import HIDDEN, lower_keys, within_limits
from collators.sources.base import BadRow, Cells, Record, Row
from collators.sources.text_files import CONTINUES
from collators.unread import OTHER_ANSWERS, WORKINGS, is_needed, texts_in

Content = TypeVar("Content")


class Fields(dict[str, Any]):
    """A row's columns under `lower_keys`. It notes which of them are looked up; `in` does not count."""

    def __init__(self, columns: Row) -> None:
        super().__init__(columns)
        self.taken = {CONTINUES}
        self.spare = [OTHER_ANSWERS]
        """Patterns of the columns that this form of row does without, whatever they hold."""
        self.passed_over: Row = {}
        """The unread columns that only their look has let pass."""
        self.message_fields: list[tuple[str, str, Any]] = []
        """The role, name and value of each field that only a chat template could read."""

    def __getitem__(self, name: str) -> Any:
        self.taken.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401 (this is `get`)

    def peek(self, name: str) -> Any:
        return super().get(name)

    def overlaid(self, columns: Row) -> "Fields":
        both = Fields({**self, **columns})
        both.taken, both.spare, both.message_fields = self.taken, self.spare, self.message_fields
        return both


class NeededColumn(BadRow):
    def __init__(self, name: str, value: Any) -> None:
        self.finding = f"the column `{name:.80}` holds {value!r:.60}, which is no part of the example"
        if re.fullmatch(WORKINGS, name):
            use = f"'data.dataset.columns={{reasoning_content:{name}}}' trains on it as the answer's reasoning"
        else:
            use = f"'data.dataset.columns={{context:{name}}}' adds it to the prompt, and a list there adds several"
        super().__init__(f"{self.finding}. {use}. If it is not needed, set 'data.dataset.ignore_columns=[{name}]'.")


def parse_row(
    record: Record, parse: Callable[[Fields], Content], renders: Callable[[str, str], bool], notices: Counter[str]
) -> tuple[Fields, Content]:
    """What `parse` leaves unread stops the run if the example needs it, and else goes into `notices`.

    `renders` says whether the template reads a role's field.
    """
    raw = record.load()
    columns = lower_keys(within_limits(raw))
    row = Fields(in_common_form(columns, isinstance(raw, Cells)))
    content = parse(row)
    left = {name.removeprefix(HIDDEN): row.peek(name) for name in row if name not in row.taken}
    left |= {name: value for name, value in raw.items() if value is not None and value is not columns[_lower(name)]}
    fields = [(name, value) for role, name, value in row.message_fields if not renders(role, name)]
    if left or fields:
        _refuse_needed(row, left, fields)
    notices.update({unread(COLUMN, name) for name in left} | {unread(FIELD, name) for name, _ in fields})
    return row, content


def _lower(name: str) -> str:
    return name.strip().lower()


def _refuse_needed(row: Fields, columns: Row, fields: list[tuple[str, Any]]) -> None:
    read = [row.peek(name) for name in row if name in row.taken]
    messages = [lower_keys(each) for value in read if isinstance(value, list) for each in value if type(each) is dict]
    for name, value in fields:
        said = list(texts_in([each.get("content", each.get("value")) for each in messages]))
        if name != "name" and not re.fullmatch("reasoning(_content)?|thinking", name) and is_needed(name, value, said):
            raise BadRow(
                f"a message has the field `{name:.80}` with {value!r:.60}, which the chat template does not render. "
                f"Put it into `content`. If it is not needed, set 'data.dataset.ignore_columns=[{name}]'."
            )
    is_whole = any(str(each.get("role", each.get("from"))).lower() in ("user", "human") for each in messages)
    for name, value in () if is_whole or "input_ids" in row.taken else columns.items():
        if not re.fullmatch("|".join(row.spare), _lower(name)):
            if is_needed(_lower(name), value, list(texts_in(read))):
                raise NeededColumn(name, value)
            row.passed_over[name] = value
