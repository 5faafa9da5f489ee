"""Reading a row so that nothing in it is passed over unnoticed."""

from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

from collators.account import COLUMN, FIELD, MISREAD, unread
from collators.dialects import in_common_form
from collators.rows import HIDDEN, lower_keys, within_limits
from collators.sources.base import MISREAD_BY_READER, BadRow, Cells, FirstReading, Record, Row
from collators.sources.text_files import CONTINUES

Content = TypeVar("Content")


class Fields(dict[str, Any]):
    """A row's columns under `lower_keys`. It notes which of them are looked up; `in` does not count."""

    def __init__(self, columns: Row, is_mended: bool = True) -> None:
        super().__init__(columns)
        self.is_mended = is_mended
        """False in a run that began under reading 1, whose rows must keep their tokens."""
        self.taken = {CONTINUES, MISREAD_BY_READER}
        self.message_fields: set[tuple[str, str]] = set()
        """The role and name of each field that only a chat template could read."""

    def __getitem__(self, name: str) -> Any:
        self.taken.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401 (this is `get`)

    def peek(self, name: str) -> Any:
        return super().get(name)

    def overlaid(self, columns: Row) -> "Fields":
        both = Fields({**self, **columns}, self.is_mended)
        both.taken, both.message_fields = self.taken, self.message_fields
        return both


def parse_row(
    record: Record, parse: Callable[[Fields], Content], renders: Callable[[str, str], bool], notices: Counter[str]
) -> tuple[Fields, Content]:
    """What `parse` leaves unread goes into `notices`. `renders` says whether the template reads a role's field."""
    raw = record.load()
    own = raw.row if isinstance(raw, FirstReading) else raw
    columns = lower_keys(within_limits(own))

    def mended() -> Fields:
        return Fields(in_common_form(columns, isinstance(own, Cells)))

    row = mended() if raw is own else Fields(columns, is_mended=False)
    content = parse(row)
    if raw is not own and (MISREAD_BY_READER in row or _outcome(parse, mended) != repr(content)):
        notices[unread(MISREAD, "")] = 1
    doubled = {name for name, value in own.items() if value is not None and value is not columns[name.strip().lower()]}
    notices.update(unread(COLUMN, name.removeprefix(HIDDEN)) for name in (row.keys() - row.taken) | doubled)
    notices.update(unread(FIELD, name) for role, name in row.message_fields if not renders(role, name))
    return row, content


def _outcome(parse: Callable[[Fields], object], row: Callable[[], Fields]) -> str | None:
    try:
        return repr(parse(row()))
    except BadRow:
        return None
