"""A row's columns: the known forms, nested fields, renaming and ignoring, size limits, and skipping bad rows."""

import ast
import contextlib
import functools
import itertools
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from horizonlm_base.errors import UserError, first_few, log, suggest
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
from configs.schema import CollatorConfig, DatasetConfig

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
QUERIES = ("query", "problem_statement")
"""These are ms-swift's and open-r1's names for a prompt. They count only in a row that has no other."""
MASKS = ("completion_mask", "assistant_masks", "labels")
PAIR_PROMPTS = (("prompt",), ("instruction", "input"), ("question",), ("input",), *((each,) for each in MESSAGE_LISTS))
PAIR_ANSWERS = (("chosen", "rejected"), ("output_1", "output_2", "label"))
CONVERSATION_COLUMNS = (
    "`messages` or `conversations`; `instruction` and `output`; `prompt` and `completion`; `question` and `answer`"
)
SKIPPED = "bad rows were skipped, as data.collator.skip_bad_rows allows"
IMAGES, IMAGE_MARK = "<images>", "<image>"
"""In a run that reads images, this column lists a row's image files, and its text has this mark for each."""
HIDDEN = "~"
"""The prefix that hides a column from the collators when `data.dataset.columns` selects another form."""

_OPTIONAL_COLUMNS = ("input", "context", "reasoning_content", "system", "tools")
_REFERENCES = {"answer", "solution"}
"""The columns that hold the right answer to a prompt, for a reward."""
_CONVERSATION_FORMS = [
    *({column, "system", "tools"} for column in MESSAGE_LISTS),
    *({*pair, "history", *_OPTIONAL_COLUMNS} for pair in (*INSTRUCTIONS, ("instruction", "instances"), *EXCHANGES)),
]
_FORMS = [
    *_CONVERSATION_FORMS,
    *({"input_ids", mask} for mask in MASKS),
    {"text"},
    *({*prompt, *answers, *_OPTIONAL_COLUMNS} for prompt in PAIR_PROMPTS for answers in PAIR_ANSWERS),
]
"""Each form of row, as the set of columns that are read together."""
_COMPLETED_FORMS = [{name, "completion", "history", *_OPTIONAL_COLUMNS} for name in ("question", "instruction")]
"""A column that is mapped to `completion` also answers these."""
READ_COLUMNS = set().union(*_FORMS, _REFERENCES, ["problem", "ground_truth"]) - {"label", *MASKS}
"""The columns that hold an example's texts."""
_ROWS_SEARCHED = 1000
_BAD_ROWS_SHOWN, _COLUMNS_SHOWN = 3, 20
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|(?<=\})\s+(?=\{)""")
"""Matches a string literal, or the space between two objects where NumPy prints no comma."""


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


def literal(text: str, otherwise: Any) -> Any:
    """Parse JSON, or a list as pandas saves it: a Python literal, or a NumPy array without commas between objects."""
    for parse in (load_json, lambda text: ast.literal_eval(_STRING_OR_GAP.sub(lambda m: m[1] or ",", text.strip()))):
        try:
            return within_limits(parse(text))
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            continue
    return otherwise


def as_object(value: Any) -> Any:
    """Parse an object that a table holds as text. Any other value comes back as it is."""
    return literal(value, value) if isinstance(value, str) and value.lstrip().startswith("{") else value


def field_at(value: Any, path: str) -> Any:
    """Look up a column or a dotted path, such as `reward_model.ground_truth` or `turns.0.text`, or return `None`.

    The path is in lower case. A name that has a dot in it wins over a nested field.
    """
    fields = _fields_of(value)
    if path in fields:
        return fields[path]
    inner = (field_at(fields[name], rest) for name, rest in _splits(path) if name in fields)
    return next((each for each in inner if each is not None), None)


def _fields_of(value: Any) -> dict[str, Any]:
    value = literal(value, None) if isinstance(value, str) and value.lstrip().startswith(("{", "[")) else value
    if isinstance(value, list):
        return {str(index): value[index] for index in range(-len(value), len(value))}
    return lower_keys({str(name): item for name, item in value.items()}) if isinstance(value, dict) else {}


def _splits(path: str) -> list[tuple[str, str]]:
    return [(path[: dot.start()], path[dot.end() :]) for dot in re.finditer(r"\.", path)]


def flattened(row: Row) -> Row:
    """Replace each column that holds an object by its fields, under their dotted paths."""
    flat: Row = {}
    for name, value in row.items():
        is_object = isinstance(value, dict) and value
        flat |= flattened({f"{name}.{inner}": item for inner, item in value.items()}) if is_object else {name: value}
    return flat


def listed_columns(row: Row) -> str:
    """Name a row's columns and nested fields for a message."""
    return first_few([f"{name:.80}" for name in flattened(row)], _COLUMNS_SHOWN, ", ") or "none"


def missing_columns(row: Row, needed: str) -> BadRow:
    found = listed_columns({name: value for name, value in row.items() if not name.startswith(HIDDEN)})
    if hidden := [name.removeprefix(HIDDEN) for name in row if name.startswith(HIDDEN)]:
        found += f", and the mapping of columns leaves out {first_few(hidden, separator=', ')}"
    return BadRow(
        f"a column is missing or null: found {found}. A row needs one of: {needed}. "
        "data.dataset.columns maps other names to these."
    )


def as_configured(source: Source, config: DatasetConfig) -> Source:
    """Apply `ignore_columns` and `columns`. A column can be ignored although a dotted path takes a field from it."""
    ignored = {name.strip().lower() for name in config.ignore_columns}
    parents = ignored & {path.partition(".")[0] for path in config.column_paths if "." in path}
    source = without_columns(source, ignored - parents) if ignored else source
    return with_columns(source, config.columns, config.path, parents) if config.columns else source


def with_columns(
    source: Source, columns: Mapping[Any, str | list[str]], label: str, dropped: Collection[str] = ()
) -> Source:
    """Rename columns by a mapping from our names to the source's, and hide those that would suggest another form."""
    labelled = [{*form, "label"} for form in _CONVERSATION_FORMS if "label" in columns]
    checked = [{*form, *_REFERENCES} for form in _CONVERSATION_FORMS if columns.keys() & _REFERENCES]
    answered = _COMPLETED_FORMS if "completion" in columns else []
    forms = [form for form in (*_FORMS, *labelled, *checked, *answered) if form >= columns.keys() - {"images"}]
    if not forms:
        raise UserError(f"The `columns` of {label} name {', '.join(columns)}, which no one form of row has together.")
    listed = {ours: [names] if isinstance(names, str) else names for ours, names in columns.items()}
    theirs = {ours: [name.strip().lower() for name in names] for ours, names in listed.items()}
    _check_columns_exist(source, set().union(*theirs.values()), label)
    hidden = set().union(*_FORMS).difference(*forms) | theirs.keys()
    return MappedSource(source, functools.partial(_renamed, theirs, hidden, dropped))


def without_columns(source: Source, names: Collection[str]) -> Source:
    """Drop the named columns and nested fields, and message fields of those names that a message does not need."""
    ignored = {name.strip().lower() for name in names}
    fields = ignored - {"role", "content", "from", "value", "text", "type", "input", "output", "weight"}

    def cleaned(row: Row) -> Row:
        lists = {name: value for name, value in row.items() if isinstance(value, list) and _are_messages(value)}
        row = type(row)(row | {name: [_without(each, fields) for each in value] for name, value in lists.items()})
        return _without(row, ignored)

    return MappedSource(source, cleaned)


def _without(value: Any, paths: set[str]) -> Any:
    """Drop fields by their dotted paths. A path through a list of objects names the field in each of them."""
    if isinstance(value, list):
        return [_without(item, paths) for item in value]
    if not isinstance(mapping := as_object(value), dict):
        return value
    kept = {}
    for name, item in mapping.items():
        if (own := str(name).strip().lower()) not in paths:
            inner = {path.removeprefix(f"{own}.") for path in paths if path.startswith(f"{own}.")}
            kept[name] = _without(item, inner) if inner else item
    return type(mapping)(kept)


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
    found, missing = set[str](), set(wanted)
    for record in itertools.islice(source, _ROWS_SEARCHED):
        with errors_at(record.origin), contextlib.suppress(BadRow):  # the collator reports or counts a bad row
            row = within_limits(lower_keys(record.load()))
            found |= flattened(row).keys()
            missing = {name for name in missing if field_at(row, name) is None}
        if not missing:
            return
    if found:
        name, shown = min(missing), listed_columns(dict.fromkeys(sorted(found)))
        raise UserError(
            f"The `columns` of {label} name `{name}`, and its first rows have only {shown}.{suggest(name, found)}"
        )


def _renamed(theirs: dict[str, list[str]], hidden: set[str], dropped: Collection[str], raw: Row) -> Row:
    """A blank column stays, as a hidden one, so that no other column is taken for the answer in its place."""
    row = lower_keys(raw)
    found = {ours: [field_at(row, name) for name in names] for ours, names in theirs.items()}
    mapped = {ours: _joined(ours, [each for each in values if each is not None]) for ours, values in found.items()}
    # If the mapped column is null, the row's own column of that name goes too, or it would be read in its place.
    gone = set(dropped).union(*theirs.values(), (ours for ours, value in mapped.items() if value is None))
    rest = {HIDDEN * (name in hidden) + name: value for name, value in row.items() if name not in gone}
    blank = {name.strip().lower() for name in raw} - row.keys() - hidden - gone
    return type(raw)(rest | mapped | dict.fromkeys(HIDDEN + name for name in sorted(blank)))


def _joined(column: str, values: list[Any]) -> Any:
    """Join several columns as paragraphs. A context that is a list, such as of choices, becomes lines."""

    def as_text(value: Any) -> str:
        if isinstance(value, list):
            return "\n".join(map(as_text, value))
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)

    if column == "images" and len(values) > 1:
        return values
    if len(values) > 1 or (values and column == "context"):
        return "\n\n".join(map(as_text, values))
    return next(iter(values), None)
