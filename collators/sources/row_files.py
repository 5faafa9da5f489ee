"""JSON, CSV and text files as a source, either indexed for random access or streamed.

A `Reader` cuts a file's bytes into rows, and parses a row on demand. Arrow could read these formats too, but it would
give no byte offsets to resume at, would not name a bad row's line, and would guess one type for each column.
"""

import abc
import codecs
import functools
import itertools
import json
import os
import struct
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from horizonlm_base.errors import UserError, log
from collators.sources.base import MAX_ROW_BYTES, TOO_LARGE, BadRow, Cursor, IndexedSource, Record, Row, Source, Window
from collators.sources.files import FileSnapshot, cached, local_copy, open_file

_HEAD_BYTES = 2**16
_ENTRY = "<IQQQI?"
"""The layout of an index entry: the row's file, number in that file, line, offset, length and `continues`."""
_ENTRY_BYTES = struct.calcsize(_ENTRY)
_LENGTH_BYTES = 4
"""After its entries, an index has the readers' notes as JSON, and then their length in this many bytes."""
_INDEX_VERSION = 2
"""Raise this when a reader cuts the same bytes into other rows."""


class RawRow(NamedTuple):
    """A row's bytes and where they start. A row over the size limit is cut short, to just above that limit."""

    offset: int
    line: int
    raw: bytes
    continues: bool = False
    """Whether the row is a passage of a text that goes on in the next row."""

    @property
    def end(self) -> tuple[int, int]:
        """The byte offset and the line number of what follows the row."""
        return self.offset + len(self.raw), self.line + (self.raw.count(b"\n") or self.raw.count(b"\r"))


class Reader(abc.ABC):
    """Splits one file into rows and parses them. `head` is the file's first bytes."""

    reads_bare_returns = False
    """Whether lines may end in a carriage return alone."""

    def __init__(self, file: str, head: bytes) -> None:
        if b"\r" in head.rstrip() and b"\n" not in head and not self.reads_bare_returns:
            raise UserError(f"The lines of {file} end in a carriage return alone. Save it with LF or CRLF line ends.")
        self.file = self.label = file
        self.notes: dict[int, str] = {}
        """What has been left out so far, by line."""
        self.start = len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8), 1
        """The byte offset and the line number at which the rows begin."""

    @property
    def settings(self) -> str:
        """The settings that decide how the file is cut into rows. They are part of the index's cache key."""
        return type(self).__name__

    @abc.abstractmethod
    def split(self, stream: IO[bytes], offset: int, line: int) -> Iterator[RawRow]:
        """Yield the rows of a stream that is positioned at `start`, or at the start of a row."""

    @abc.abstractmethod
    def parse(self, text: str, continues: bool) -> Row: ...

    def origin(self, line: int, number: int) -> str:
        return f"{self.file}, line {line}"

    def note(self, line: int, text: str) -> None:
        """Tell the user that something is left out. The result is right, but only they can confirm that."""
        self.notes[line] = text
        _warn_once(f"{self.origin(line, 0)}: {text}")


@functools.cache
def _warn_once(text: str) -> None:
    log.warning(text)


MakeReader = Callable[[str, bytes], Reader]
"""Builds a reader from a file's name and its first bytes."""


def read_head(path: str, file: str) -> bytes:
    """Read the first bytes of `file` from its copy at `path`, and refuse UTF-16."""
    with open_file(path) as stream:
        head = stream.read(_HEAD_BYTES)
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in head[:4]:
        raise UserError(f"{file} is encoded as UTF-16, or is not text. Save it as UTF-8.")
    return head


def decode(raw: bytes) -> str:
    try:
        return raw.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise BadRow("the text is not UTF-8. Save the file as UTF-8.") from error


def lines(stream: IO[bytes], offset: int, line: int) -> Iterator[RawRow]:
    """Yield each line with its position. The rest of a line that passes the size limit is skipped."""
    while raw := stream.readline(MAX_ROW_BYTES + 1):
        yield RawRow(offset, line, raw)
        offset, line = offset + len(raw), line + 1
        while len(raw) > MAX_ROW_BYTES and not raw.endswith(b"\n"):
            raw = stream.readline(MAX_ROW_BYTES + 1)
            offset += len(raw)


def filled_lines(stream: IO[bytes], offset: int, line: int) -> Iterator[RawRow]:
    return (raw_row for raw_row in lines(stream, offset, line) if raw_row.raw.removeprefix(codecs.BOM_UTF8).strip())


def index_files(snapshot: FileSnapshot, make_reader: MakeReader, fingerprint: str) -> IndexedSource:
    """Index the rows for random access. The index is a cached file, so it takes no memory and is built only once."""
    files, paths = snapshot.files, [local_copy(file) for file in snapshot.files]
    readers = [make_reader(file, read_head(path, file)) for file, path in zip(files, paths, strict=True)]

    def write_index(index: IO[bytes]) -> None:
        for file, (path, reader) in enumerate(zip(paths, readers, strict=True)):
            for number, raw_row in enumerate(_raw_rows(path, reader, *reader.start), 1):
                entry = file, number, raw_row.line, raw_row.offset, len(raw_row.raw), raw_row.continues
                index.write(struct.pack(_ENTRY, *entry))
        snapshot.check(files)
        # A later run takes the index from the cache, and must still say what it leaves out.
        notes = json.dumps([list(each.notes.items()) for each in readers]).encode()
        index.write(notes + len(notes).to_bytes(_LENGTH_BYTES))

    index = cached(f"{_INDEX_VERSION} {fingerprint} {[each.settings for each in readers]}", ".index", write_index)
    end = os.fstat(_descriptor(index)).st_size - _LENGTH_BYTES
    size = end - int.from_bytes(os.pread(_descriptor(index), _LENGTH_BYTES, end))
    for reader, notes in zip(readers, json.loads(os.pread(_descriptor(index), end - size, size)), strict=True):
        for line, text in notes:
            reader.note(line, text)

    def record(row: int) -> Record:
        entry = os.pread(_descriptor(index), _ENTRY_BYTES, row * _ENTRY_BYTES)
        file, number, line, offset, length, continues = struct.unpack(_ENTRY, entry)

        def load() -> Row:
            with open(paths[file], "rb") as stream:
                stream.seek(offset)
                raw = stream.read(length)
            if paths[file] == files[file]:  # a copy in the cache does not change
                snapshot.check([files[file]])
            return _parse(readers[file], raw, continues)

        return Record(readers[file].origin(line, number), load, files[file])

    return IndexedSource(range(size // _ENTRY_BYTES), record, fingerprint)


class FileStream(Source):
    """Reads files in order, without an index. A cursor is `[file number, byte offset, lines before, rows before]`."""

    def __init__(self, snapshot: FileSnapshot, make_reader: MakeReader, fingerprint: str) -> None:
        self._snapshot, self._make_reader, self.fingerprint = snapshot, make_reader, fingerprint
        self._file_in_use = 0
        # The file stays open between windows: a compressed one can only be entered at its start.
        self._open: tuple[tuple[Cursor, Record], Iterator[tuple[Cursor, Record]]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_open": None}

    def window(self, cursor: Cursor, size: int) -> Window:
        first = self._file_in_use = cursor[0] if cursor else 0
        try:
            return self._read(cursor, size)
        finally:  # a changed file is also the likeliest cause of an error
            self._snapshot.check(self._snapshot.files[first : self._file_in_use + 1])

    def _read(self, cursor: Cursor, size: int) -> Window:
        opened, self._open = self._open, None
        ahead, rows = ([opened[0]], opened[1]) if opened and opened[0][0] == cursor else ([], self._rows(*cursor or ()))
        records = [record for _, record in itertools.islice(itertools.chain(ahead, rows), size)]
        if (following := next(rows, None)) is None:
            return Window.of(records, None)
        self._open = following, rows
        return Window.of(records, following[0])

    def _rows(self, first: int = 0, offset: int = 0, lines: int = 0, rows: int = 0) -> Iterator[tuple[Cursor, Record]]:
        for file_number, file in enumerate(self._snapshot.files[first:], first):
            self._file_in_use = file_number
            reader = self._make_reader(file, read_head(file, file))
            for number, raw_row in enumerate(_raw_rows(file, reader, *max(reader.start, (offset, lines + 1))), rows):
                load = functools.partial(_parse, reader, raw_row.raw, raw_row.continues)
                cursor = [file_number, raw_row.offset, raw_row.line - 1, number]
                yield cursor, Record(reader.origin(raw_row.line, number + 1), load, file)
            offset = lines = rows = 0


def _raw_rows(path: str, reader: Reader, offset: int, line: int) -> Iterator[RawRow]:
    with open_file(path, offset) as stream:
        yield from reader.split(stream, offset, line)


def _parse(reader: Reader, raw: bytes, continues: bool) -> Row:
    if len(raw) > MAX_ROW_BYTES:
        raise BadRow(TOO_LARGE)
    return reader.parse(decode(raw), continues)


@functools.cache
def _descriptor(file: str) -> int:
    return os.open(file, os.O_RDONLY)
