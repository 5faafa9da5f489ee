"""Tables with a header. Every cell is text, and an empty one is null."""

import csv
import io
import re
from collections.abc import Iterator
from typing import IO

from collators.sources.base import MAX_ROW_BYTES, TOO_LARGE, BadRow, Row, blamed
from collators.sources.reader import Piece, Reader, decode, lines
from configs.errors import UserError

_DELIMITERS = ",;\t|"
_QUOTING = 'Put a cell in quotes if it holds a delimiter, a quote or a line break, and write its quotes as "".'


class CsvReader(Reader):
    def __init__(self, file: str, head: bytes) -> None:
        super().__init__(file, head)
        offset, line = self.start
        if hint := re.match(rb"sep=.\r?\n", head[offset:]):  # Excel's
            offset, line = offset + hint.end(), line + 1
        first = re.sub(r'"[^"]*"', "x", head[offset:].decode("latin-1")).lstrip().partition("\n")[0].strip()
        self._delimiter = max(_DELIMITERS, key=first.count)
        self._is_spaced = 0 < first.count(f"{self._delimiter} ") == first.count(self._delimiter)
        if (header := next(self.split(io.BytesIO(head[offset:]), offset, line), None)) is None:
            raise UserError(f"{file} is empty. Its first line must name the columns.")
        self.start = header.offset + len(header.raw), header.line + header.raw.count(b"\n")
        self._header_line = header.line
        with blamed(f"{file}, line {header.line}"):
            self._names = self._cells(decode(header.raw))
            named = [name.strip().lower() for name in self._names if name.strip()]
            if twice := [name for name in named if named.count(name) > 1]:
                raise BadRow(f"two columns are called `{twice[0][:40]}`. The first line must give each its own name.")

    def split(self, stream: IO[bytes], offset: int, line: int) -> Iterator[Piece]:
        taken: list[Piece] = []

        def feed() -> Iterator[str]:
            for piece in lines(stream, offset, line):
                taken.append(piece)
                if piece.offset + len(piece.raw) - taken[0].offset > MAX_ROW_BYTES:
                    raise UserError(f"{self.file}, line {taken[0].line}: a quote is not closed, or {TOO_LARGE}")
                yield piece.raw.decode("latin-1")

        try:
            for cells in self._rows(feed()):
                if any(map(str.strip, cells)):
                    yield Piece(taken[0].offset, taken[0].line, b"".join(piece.raw for piece in taken))
                taken.clear()
        except csv.Error as error:  # where the next row starts is unknown, so this one cannot be skipped
            raise UserError(f"{self.file}, line {taken[0].line}: not valid CSV ({error}). {_QUOTING}") from error

    def parse(self, text: str, continues: bool) -> Row:
        cells = self._cells(text)
        if any(cells[len(self._names) :]) or any(self._names[len(cells) :]):
            raise BadRow(
                f"the row has {len(cells)} cells, and the header in line {self._header_line} has {len(self._names)}. "
                f"The first line must name the columns. {_QUOTING}"
            )
        return {name: cell or None for name, cell in zip(self._names, cells, strict=False) if name.strip()}

    def _cells(self, text: str) -> list[str]:
        return next(self._rows(io.StringIO(text)))

    def _rows(self, source: Iterator[str]) -> Iterator[list[str]]:
        csv.field_size_limit(MAX_ROW_BYTES)  # global, so a worker process has to set it too
        return csv.reader(source, delimiter=self._delimiter, skipinitialspace=self._is_spaced, strict=True)
