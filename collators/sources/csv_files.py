"""Tables with a header. Every cell is text, and an empty one is null."""

import collections
import csv
import io
import re
from collections.abc import Iterator
from typing import IO, Any

from horizonlm_base.errors import UserError
from collators.sources.base import MAX_ROW_BYTES, TOO_LARGE, BadRow, Cells, Row, blamed
from collators.sources.files import suffix_of
from collators.sources.reader import Piece, Reader, decode, lines

_DELIMITERS = ",;\t|"
_QUOTING = 'Put a cell in quotes if it holds a delimiter, a quote or a line break, and write its quotes as "".'


class CsvReader(Reader):
    """`quoted` is `data.dataset.quoted`."""

    def __init__(self, file: str, head: bytes, quoted: bool | None = None) -> None:
        super().__init__(file, head)
        offset, line = self.start
        if hint := re.match(rb"sep=.\r?\n", head[offset:]):  # Excel's
            offset, line = offset + hint.end(), line + 1
        first = re.sub(r'"[^"]*"', "x", head[offset:].decode("latin-1")).lstrip().partition("\n")[0].strip()
        is_one_tsv_column = suffix_of(file) == ".tsv" and not set(first) & set(_DELIMITERS)
        self._delimiter = "\t" if is_one_tsv_column else max(_DELIMITERS, key=first.count)
        self._is_spaced = 0 < first.count(f"{self._delimiter} ") == first.count(self._delimiter)
        self._quoted, self._names = quoted, list[str]()
        # Some programs quote the cells between tabs, and others write them as they are.
        self._may_be_bare = quoted is None and self._delimiter == "\t"
        if (header := next(self.split(io.BytesIO(head[offset:]), offset, line), None)) is None:
            raise UserError(f"{file} is empty. Its first line must name the columns.")
        self.start = header.offset + len(header.raw), header.line + header.raw.count(b"\n")
        self._header_line = header.line
        with blamed(f"{file}, line {header.line}"):
            self._names = self._cells(decode(header.raw))
            named = [name.strip().lower() for name in self._names if name.strip()]
            if twice := [name for name in named if named.count(name) > 1]:
                raise BadRow(f"two columns are called `{twice[0][:40]}`. The first line must give each its own name.")

    @property
    def settings(self) -> str:
        return f"{super().settings} {self._delimiter!r} {self._quoted}"

    def split(self, stream: IO[bytes], offset: int, line: int) -> Iterator[Piece]:
        source, given_back, taken = lines(stream, offset, line), collections.deque[Piece](), list[Piece]()

        def feed() -> Iterator[str]:
            while piece := given_back.popleft() if given_back else next(source, None):
                taken.append(piece)
                if piece.offset + len(piece.raw) - taken[0].offset > MAX_ROW_BYTES:
                    raise csv.Error(f"a quote is not closed, or {TOO_LARGE.removesuffix('.')}")
                yield piece.raw.decode("latin-1")

        while True:
            try:
                for cells in self._rows(feed()):
                    if any(map(str.strip, cells)) and not self._is_header_of_a_joined_file(taken[0].raw):
                        yield Piece(taken[0].offset, taken[0].line, b"".join(piece.raw for piece in taken))
                    taken.clear()
                return
            except csv.Error as error:
                if not self._may_be_bare or len(taken[0].raw) > MAX_ROW_BYTES:
                    # Where the next row starts is unknown, so this one cannot be skipped.
                    cause = f"not valid CSV ({error}). {_QUOTING}"
                    raise UserError(f"{self.file}, line {taken[0].line}: {cause}") from error
            yield taken[0]
            given_back.extendleft(reversed(taken[1:]))
            taken.clear()

    def parse(self, text: str, continues: bool) -> Row:
        cells, names = self._cells(text), self._names
        if any(cells[len(names) :]) or any(names[len(cells) :]):
            raise BadRow(
                f"the row has {len(cells)} cells, and the header in line {self._header_line} has {len(names)}. "
                f"The first line must name the columns. {_QUOTING}"
            )
        filled = (
            (n, name, cell) for n, (name, cell) in enumerate(zip(names, cells, strict=False)) if name.strip() or cell
        )
        if doubt := self._doubt(text, cells):
            raise BadRow(doubt)
        return Cells({name if name.strip() else f"unnamed: {n}": cell or None for n, name, cell in filled})

    def _doubt(self, text: str, cells: list[str]) -> str | None:
        if self._is_header(cells):
            return "the row repeats the header. Remove it."
        bare = [line.split("\t") for line in text.split("\n") if line]
        are_rows = all(len(line) == len(self._names) and line[0].strip() for line in bare)
        if self._may_be_bare and len(bare) > 1 and are_rows and not (len(self._names) == 1 and '""' in text):
            return (
                f"a quote opens a cell that ends {len(bare) - 1} lines on, though each of those lines is a whole row. "
                "If quotes are plain text in this file, set data.dataset.quoted=false; if not, true."
            )
        return None

    def _is_header_of_a_joined_file(self, line: bytes) -> bool:
        if len(self._names) < 2 or len(line) > 4 * sum(map(len, self._names)) + 64:
            return False
        cells = line.decode("utf-8-sig", "replace").split(self._delimiter)
        return self._is_header([cell.strip().strip('"') for cell in cells])

    def _is_header(self, cells: list[str]) -> bool:
        return [cell.strip() for cell in cells] == [name.strip() for name in self._names]

    def _cells(self, text: str) -> list[str]:
        try:
            return next(self._rows(io.StringIO(text)))
        except csv.Error:  # `split` lets such a row through only where cells may be bare
            return text.removesuffix("\n").split("\t")

    def _rows(self, source: Iterator[str]) -> Iterator[list[str]]:
        csv.field_size_limit(MAX_ROW_BYTES)  # global, so a worker process has to set it too
        quoting: Any = csv.QUOTE_NONE if self._quoted is False else csv.QUOTE_MINIMAL
        return csv.reader(
            source, delimiter=self._delimiter, skipinitialspace=self._is_spaced, strict=True, quoting=quoting
        )
