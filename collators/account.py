"""The one account of what the inputs hold and the run does not need: each such thing is named once."""

import itertools
from collections import Counter
from collections.abc import Iterable

COLUMN, FIELD, DATA_FILE, MODEL_FILE = "column", "message field", "file", "model file"
_PREFIX = "unread\t"
_MOST_NAMED = 20


def unread(kind: str, name: str) -> str:
    """As an entry of a row's notices, in which it travels from a worker or another host."""
    return f"{_PREFIX}{kind}\t{name}"


class Account:
    def __init__(self) -> None:
        self._known: set[tuple[str, str]] = set()
        self._new: list[tuple[str, str, str]] = []

    def add(self, place: str, kind: str, names: Iterable[str]) -> None:
        for name in names:
            if (kind, name) not in self._known:
                self._known.add((kind, name))
                self._new.append((place, kind, name))

    def take(self, notices: Counter[str], place: str) -> None:
        """Move the entries out of `notices`."""
        for notice in sorted(each for each in notices if each.startswith(_PREFIX)):
            del notices[notice]
            kind, name = notice.removeprefix(_PREFIX).split("\t", 1)
            self.add(place, kind, [name])

    def report(self) -> str:
        """One line that names all that is new, or nothing."""
        new, self._new = sorted(self._new), []
        groups = itertools.groupby(new, lambda entry: entry[:2])
        return "; ".join(_listed(kind, [name for *_, name in entries]) for (_, kind), entries in groups)


def _listed(kind: str, names: list[str]) -> str:
    shown = ", ".join(f"`{name if name.isprintable() else ascii(name)[1:-1]:.200}`" for name in names[:_MOST_NAMED])
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return f"the {kind}{'s' * (len(names) > 1)} {shown}{more}"
