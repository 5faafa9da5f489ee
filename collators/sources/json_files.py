"""JSON Lines and JSON files, read here and not by Arrow so that a bad row is named by its line.

Arrow would also merge the objects of all rows into one schema, which fills each tool's arguments with the others'.
"""

import array
import bisect
import codecs
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from collators.sources.base import BadRow, Cursor, IndexedSource, Record, Row, Source, Window, blamed
from configs.errors import UserError

_WHITESPACE = re.compile(r"[ \t\r\n]*")


def is_json_list(file: Path) -> bool:
    with file.open("rb") as stream:
        start = stream.read(4096)
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise UserError(f"{file} is encoded as UTF-16. Save it as UTF-8.")
    return file.suffix.lower() == ".json" and start.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"[")


def index_json_files(files: Sequence[Path], fingerprint: str) -> IndexedSource:
    parts = [_index_list(file) if is_json_list(file) else _index_lines(file) for file in files]
    starts = [0, *itertools.accumulate(count for count, _ in parts)]

    def record(index: int) -> Record:
        part = bisect.bisect_right(starts, index) - 1
        return parts[part][1](index - starts[part])

    return IndexedSource(range(starts[-1]), record, fingerprint)


class JsonLinesStream(Source):
    """A cursor is `[file number, byte offset, lines before it]`, so resuming is one seek."""

    def __init__(self, files: Sequence[Path], fingerprint: str) -> None:
        self.files, self.fingerprint = files, fingerprint

    def window(self, cursor: Cursor, size: int) -> Window:
        first_file, offset, lines_before = cursor or (0, 0, 0)
        records: list[Record] = []
        for file_number, file in enumerate(self.files[first_file:], first_file):
            for number, start, line in _lines(file, offset, lines_before):
                if len(records) == size:
                    return Window.of(records, [file_number, start, number - 1])
                records.append(Record(f"{file}, line {number}", functools.partial(_parse, line)))
            offset = lines_before = 0
        return Window.of(records, None)


def _lines(file: Path, offset: int = 0, lines_before: int = 0) -> Iterator[tuple[int, int, bytes]]:
    """The number, offset and bytes of each line that is not blank."""
    with blamed(str(file)), file.open("rb") as stream:
        stream.seek(offset)
        for number, line in enumerate(stream, lines_before + 1):
            if line.removeprefix(codecs.BOM_UTF8).strip():
                yield number, offset, line
            offset += len(line)


def _index_lines(file: Path) -> tuple[int, Callable[[int], Record]]:
    numbers, offsets = array.array("q"), array.array("q")
    for number, offset, _ in _lines(file):
        numbers.append(number)
        offsets.append(offset)

    def load(offset: int) -> Row:
        with file.open("rb") as stream:
            stream.seek(offset)
            return _parse(stream.readline())

    return len(offsets), lambda i: Record(f"{file}, line {numbers[i]}", functools.partial(load, offsets[i]))


def _index_list(file: Path) -> tuple[int, Callable[[int], Record]]:
    try:
        text = file.read_text(encoding="utf-8-sig")
        items = json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(f"{file}, line {error.lineno}: not valid JSON ({error.msg}). Correct the file.") from error
    except (UnicodeDecodeError, RecursionError) as error:
        raise UserError(f"{file}: {_unreadable(error)}") from error
    decoder, lines, line, start, end = json.JSONDecoder(), [], 1, 0, 0
    for _ in items:
        previous, start = start, _skip_space(text, _skip_space(text, end) + 1)  # past the `[` or `,`
        line += text.count("\n", previous, start)
        lines.append(line)
        end = decoder.raw_decode(text, start)[1]
    return len(items), lambda i: Record(f"{file}, line {lines[i]} (item {i + 1})", functools.partial(_as_row, items[i]))


def _skip_space(text: str, start: int) -> int:
    match = _WHITESPACE.match(text, start)
    return match.end() if match else start


def _parse(line: bytes) -> Row:
    try:
        return _as_row(json.loads(line.decode("utf-8-sig")))
    except json.JSONDecodeError as error:
        raise BadRow(
            f"not valid JSON ({error.msg}, at column {error.pos + 1}). Each line must hold one whole JSON object."
        ) from error
    except (UnicodeDecodeError, RecursionError) as error:
        raise BadRow(_unreadable(error)) from error


def _unreadable(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "the JSON is nested too deeply. Flatten it."
    return "the text is not UTF-8. Save the file as UTF-8."


def _as_row(value: object) -> Row:
    if not isinstance(value, dict):
        raise BadRow(f'a row must be a JSON object, such as {{"messages": […]}}, not a {type(value).__name__}.')
    return value
