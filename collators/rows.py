"""A row's columns: the known forms, renaming and ignoring columns, size limits, and skipping bad rows."""

import contextlib
import functools
import itertools
import json
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from horizonlm_base.errors import UserError, log, suggest
from collators.sources.base import (
    MAX_DEPTH,
    MAX_ROW_BYTES,
    TOO_DEEP,
    TOO_LARGE,
    BadRow,
    MappedSource,
    Record,
    Row,
    RowError,
    Source,
    errors_at,
    load_json,
)
from configs.schema import CollatorConfig

MESSAGE_LISTS = ("messages", "conversations", "conversation")
INSTRUCTIONS = (("instruction", "output"), ("instruction", "response"))
EXCHANGES = (
    ("question", "answer"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("prompt", "output"),
    ("question", "output"),
    ("input", "output"),
)
MASKS = ("completion_mask", "assistant_masks", "labels")
PAIR_PROMPTS = (("prompt",), ("instruction", "input"), ("question",), ("input",), *((each,) for each in MESSAGE_LISTS))
PAIR_ANSWERS = (("chosen", "rejected"), ("output_1", "output_2", "label"))
CONVERSATION_COLUMNS = (
    "`messages` or `conversations`; `instruction` and `output`; `prompt` and `completion`; `question` and `answer`"
)
SKIPPED = "bad rows were skipped, as data.collator.skip_bad_rows allows"
HIDDEN = "~"
"""The prefix that hides a column from the collators when `data.dataset.columns` selects another form."""

_OPTIONAL_COLUMNS = ("input", "context", "reasoning_content", "system", "tools")
_REFERENCES = {"answer", "solution"}
"""The columns that hold the right answer to a prompt, for a reward."""
_CONVERSATION_FORMS = [
    *({column, "system", "tools"} for column in MESSAGE_LISTS),
    *({*pair, "history", *_OPTIONAL_COLUMNS} for pair in (*INSTRUCTIONS, ("instruction", "instances"))),
    *({*pair, *_OPTIONAL_COLUMNS} for pair in EXCHANGES),
]
_FORMS = [
    *_CONVERSATION_FORMS,
    *({"input_ids", mask} for mask in MASKS),
    {"text"},
    *({*prompt, *answers, *_OPTIONAL_COLUMNS} for prompt in PAIR_PROMPTS for answers in PAIR_ANSWERS),
]
"""Each form of row, as the set of columns that are read together."""
READ_COLUMNS = set().union(*_FORMS, _REFERENCES, ["problem", "ground_truth"]) - {"label", *MASKS}
"""The columns that hold an example's texts."""
_ROWS_SEARCHED = 1000
_BAD_ROWS_SHOWN = 3


def lower_keys(mapping: dict[str, Any]) -> dict[str, Any]:
    """Drop null entries and lower the case of the names. If both `Text` and `text` exist, `text` wins."""
    present = {key: value for key, value in mapping.items() if value is not None}
    return {key.strip().lower(): present.get(key.strip().lower(), value) for key, value in present.items()}


def parsed(value: Any, place: str) -> Any:
    """Parse a value if it is JSON text, as any list in a CSV file is. `place` names it in messages."""
    try:
        return within_limits(load_json(value)) if isinstance(value, str) else value
    except RecursionError as error:
        raise BadRow(TOO_DEEP) from error
    except ValueError as error:
        raise BadRow(f"{place} is text that is not valid JSON ({error}). Correct the row.") from error


def missing_columns(row: Row, needed: str) -> BadRow:
    found = ", ".join(name for name in row if not name.startswith(HIDDEN))[:300] or "none"
    return BadRow(
        f"a column is missing or null: found {found}. A row needs one of: {needed}. "
        "data.dataset.columns maps other names to these."
    )


def with_columns(source: Source, columns: Mapping[Any, str | list[str]], label: str) -> Source:
    """Rename columns by a mapping from our names to the source's, and hide those that would suggest another form."""
    labelled = [{*form, "label"} for form in _CONVERSATION_FORMS if "label" in columns]
    checked = [{*form, *_REFERENCES} for form in _CONVERSATION_FORMS if columns.keys() & _REFERENCES]
    if not (forms := [form for form in (*_FORMS, *labelled, *checked) if form >= columns.keys()]):
        raise UserError(f"The `columns` of {label} name {', '.join(columns)}, which no one form of row has together.")
    listed = {ours: [names] if isinstance(names, str) else names for ours, names in columns.items()}
    theirs = {ours: [name.strip().lower() for name in names] for ours, names in listed.items()}
    _check_columns_exist(source, set().union(*theirs.values()), label)
    hidden = set().union(*_FORMS).difference(*forms) | theirs.keys()
    return MappedSource(source, functools.partial(_renamed, theirs, hidden))


def without_columns(source: Source, names: Collection[str]) -> Source:
    """Drop the named columns, and message fields of those names, except for the fields that a message needs."""
    ignored = {name.strip().lower() for name in names}
    fields = ignored - {"role", "content", "from", "value", "text", "type", "input", "output", "weight"}

    def without(mapping: Any, names: set[str]) -> Any:
        if not isinstance(mapping, dict):
            return mapping
        return type(mapping)({name: mapping[name] for name in mapping if name.strip().lower() not in names})

    def cleaned(row: Row) -> Row:
        lists = {name: value for name, value in row.items() if isinstance(value, list) and _are_messages(value)}
        row = type(row)(row | {name: [without(each, fields) for each in value] for name, value in lists.items()})
        return without(row, ignored)

    return MappedSource(source, cleaned)


def _are_messages(items: list[Any]) -> bool:
    return bool(items) and isinstance(items[0], dict) and bool(lower_keys(items[0]).keys() & {"role", "from"})


class RowGuard:
    """Stops at a bad row, or with `skip_bad_rows` counts it and goes on."""

    def __init__(self, config: CollatorConfig) -> None:
        self._skips = config.skip_bad_rows
        self._errors: list[RowError] = []

    @contextlib.contextmanager
    def around(self, record: Record, notices: Counter[str]) -> Iterator[Counter[str]]:
        """Guard the handling of one row. It yields a counter for the row's notices, which count only if it is good."""
        own: Counter[str] = Counter()
        try:
            with errors_at(record.origin):
                yield own
        except RowError as error:
            if not self._skips:
                raise
            self._errors.append(error)
            own = Counter([SKIPPED])
        notices.update(own)

    def report(self, label: str, any_is_good: bool) -> None:
        """After a source's first rows were checked, raise if none is good, and otherwise warn of the first bad ones."""
        if not any_is_good and self._errors:
            raise UserError(f"All of the first {len(self._errors):,} rows of {label} are bad. {self._errors[0]}")
        if not any_is_good:
            raise UserError(f"{label} has no rows. Check the data set's path and split.")
        for error in self._errors[:_BAD_ROWS_SHOWN]:
            log.warning(f"Skipping {error}")


def within_limits(value: Any) -> Any:
    """Return a parsed value, or raise `BadRow` if it is too large or too deeply nested."""
    level, size = [value], 0
    for _ in range(MAX_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        items = list(itertools.chain.from_iterable(inner))
        size += len(items) + sum(len(item) for item in items if type(item) is str)
        if size > MAX_ROW_BYTES:
            raise BadRow(TOO_LARGE)
        if not (level := [item for item in items if type(item) in (dict, list)]):
            return value
    raise BadRow(TOO_DEEP)


def _check_columns_exist(source: Source, wanted: set[str], label: str) -> None:
    found: set[str] = set()
    for record in itertools.islice(source, _ROWS_SEARCHED):
        with errors_at(record.origin), contextlib.suppress(BadRow):  # the collator reports or counts a bad row
            found |= lower_keys(record.load()).keys()
        if wanted <= found:
            return
    if found:
        name = min(wanted - found)
        raise UserError(
            f"The `columns` of {label} name `{name}`, and its first rows have only {', '.join(sorted(found))}."
            + suggest(name, found)
        )


def _renamed(theirs: dict[str, list[str]], hidden: set[str], raw: Row) -> Row:
    row = lower_keys(raw)
    mapped = {ours: _joined(ours, [row[name] for name in names if name in row]) for ours, names in theirs.items()}
    # If the mapped column is null, the row's own column of that name goes too, or it would be read in its place.
    gone = set().union(*theirs.values(), (ours for ours, value in mapped.items() if value is None))
    rest = {HIDDEN * (name in hidden) + name: value for name, value in row.items() if name not in gone}
    return type(raw)(rest | mapped)


def _joined(column: str, values: list[Any]) -> Any:
    """Join several columns as paragraphs. A context that is a list, such as of choices, becomes lines."""

    def as_text(value: Any) -> str:
        if isinstance(value, list):
            return "\n".join(map(as_text, value))
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)

    if len(values) > 1 or (values and column == "context"):
        return "\n\n".join(map(as_text, values))
    return next(iter(values), None)
