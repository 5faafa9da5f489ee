"""JSON, CSV and text files as a source: indexed for reading in any order, or streamed."""

import functools
import itertools
import os
import struct
from collections.abc import Callable, Iterator
from typing import IO, Any

from collators.sources.base import (
    MAX_ROW_BYTES,
    TOO_LARGE,
    BadRow,
    Cursor,
    IndexedSource,
    Record,
    Row,
    Source,
    Window,
)
from collators.sources.files import cached, local_copy, open_file
from collators.sources.pins import Pins
from collators.sources.reader import Piece, Reader, decode, read_head

MakeReader = Callable[[str, bytes], Reader]

_ENTRY = "<IQQQI?"
"""A row in the index: its file, its number there, its line, offset and length, and whether it continues."""
_ENTRY_BYTES = struct.calcsize(_ENTRY)
_INDEX_VERSION = 1
"""To be raised when a reader cuts the same bytes into other rows."""


def index_files(pins: Pins, make_reader: MakeReader, fingerprint: str) -> IndexedSource:
    """The index is kept in the cache, so it takes no memory and the next start finds it."""
    files, paths = pins.files, [local_copy(file) for file in pins.files]
    readers = [make_reader(file, read_head(path, file)) for file, path in zip(files, paths, strict=True)]

    def write_index(index: IO[bytes]) -> None:
        for file, (path, reader) in enumerate(zip(paths, readers, strict=True)):
            for number, piece in enumerate(_pieces(path, reader, *reader.start), 1):
                entry = file, number, piece.line, piece.offset, len(piece.raw), piece.continues
                index.write(struct.pack(_ENTRY, *entry))
        pins.check(files)

    index = cached(f"{_INDEX_VERSION} {fingerprint} {[each.settings for each in readers]}", ".index", write_index)

    def record(row: int) -> Record:
        entry = os.pread(_descriptor(index), _ENTRY_BYTES, row * _ENTRY_BYTES)
        file, number, line, offset, length, continues = struct.unpack(_ENTRY, entry)

        def load() -> Row:
            with open(paths[file], "rb") as stream:
                stream.seek(offset)
                raw = stream.read(length)
            if paths[file] == files[file]:  # a copy in the cache does not change
                pins.check([files[file]])
            return _parse(readers[file], raw, continues)

        return Record(readers[file].origin(line, number), load)

    return IndexedSource(range(os.fstat(_descriptor(index)).st_size // _ENTRY_BYTES), record, fingerprint)


class FileStream(Source):
    """A cursor is `[file number, byte offset, lines before it, rows before it]`, so resuming is one seek."""

    def __init__(self, pins: Pins, make_reader: MakeReader, fingerprint: str) -> None:
        self._pins, self._make_reader, self.fingerprint = pins, make_reader, fingerprint
        self._file_in_use = 0
        # The file stays open between windows: a compressed one can only be entered at its start.
        self._open: tuple[tuple[Cursor, Record], Iterator[tuple[Cursor, Record]]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_open": None}

    def window(self, cursor: Cursor, size: int) -> Window:
        first = self._file_in_use = cursor[0] if cursor else 0
        try:
            return self._read(cursor, size)
        finally:  # a change is also the likeliest cause of an error
            self._pins.check(self._pins.files[first : self._file_in_use + 1])

    def _read(self, cursor: Cursor, size: int) -> Window:
        opened, self._open = self._open, None
        ahead, rows = ([opened[0]], opened[1]) if opened and opened[0][0] == cursor else ([], self._rows(*cursor or ()))
        records = [record for _, record in itertools.islice(itertools.chain(ahead, rows), size)]
        if (following := next(rows, None)) is None:
            return Window.of(records, None)
        self._open = following, rows
        return Window.of(records, following[0])

    def _rows(self, first: int = 0, offset: int = 0, lines: int = 0, rows: int = 0) -> Iterator[tuple[Cursor, Record]]:
        for file_number, file in enumerate(self._pins.files[first:], first):
            self._file_in_use = file_number
            reader = self._make_reader(file, read_head(file, file))
            for number, piece in enumerate(_pieces(file, reader, *max(reader.start, (offset, lines + 1))), rows):
                load = functools.partial(_parse, reader, piece.raw, piece.continues)
                cursor = [file_number, piece.offset, piece.line - 1, number]
                yield cursor, Record(reader.origin(piece.line, number + 1), load)
            offset = lines = rows = 0


def _pieces(path: str, reader: Reader, offset: int, line: int) -> Iterator[Piece]:
    with open_file(path, offset) as stream:
        yield from reader.split(stream, offset, line)


def _parse(reader: Reader, raw: bytes, continues: bool) -> Row:
    if len(raw) > MAX_ROW_BYTES:
        raise BadRow(TOO_LARGE)
    return reader.parse(decode(raw), continues)


@functools.cache
def _descriptor(file: str) -> int:
    return os.open(file, os.O_RDONLY)
