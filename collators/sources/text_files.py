"""Plain text, as rows with the column `text`."""

import itertools
import re
from collections.abc import Iterator
from typing import IO

from collators.sources.base import MAX_ROW_BYTES, Row
from collators.sources.reader import Piece, Reader, filled_lines, lines

CONTINUES = "text_continues"
"""The column that marks a passage whose document goes on in the next row."""

_LAST_CHARACTER = re.compile(rb"[^\x80-\xbf][\x80-\xbf]{0,3}\Z")


class TextReader(Reader):
    def __init__(self, file: str, head: bytes, unit: str, passage_bytes: int) -> None:
        super().__init__(file, head)
        self._unit, self._passage_bytes = unit, passage_bytes

    def split(self, stream: IO[bytes], offset: int, line: int) -> Iterator[Piece]:
        if self._unit == "line":
            return filled_lines(stream, offset, line)
        if self._unit == "paragraph":
            return _paragraphs(lines(stream, offset, line))
        if self._unit == "file":
            return iter([Piece(offset, line, stream.read(MAX_ROW_BYTES + 1))])
        return _passages(stream, offset, line, self._passage_bytes)

    def parse(self, text: str, continues: bool) -> Row:
        if self._unit in ("line", "paragraph"):
            return {"text": text.removesuffix("\n")}
        return {"text": text, CONTINUES: True} if continues else {"text": text}


def _paragraphs(pieces: Iterator[Piece]) -> Iterator[Piece]:
    for is_blank, group in itertools.groupby(pieces, lambda piece: piece.raw.isspace()):
        if not is_blank:
            first = next(group)
            rest = [piece.raw for piece in group if piece.offset - first.offset <= MAX_ROW_BYTES]
            yield first._replace(raw=b"".join([first.raw, *rest]))


def _passages(stream: IO[bytes], offset: int, line: int, size: int) -> Iterator[Piece]:
    """Whole lines up to `size` bytes. CRLF counts as one, so that it gives the passages that LF does."""
    held, length = bytearray(), 0
    for part in _short_lines(stream, size):
        own_length = len(part) - part.endswith(b"\r\n")
        if held and length + own_length > size:
            yield Piece(offset, line, bytes(held), continues=True)
            offset, line, held, length = offset + len(held), line + held.count(b"\n"), bytearray(), 0
        held += part
        length += own_length
    if held:
        yield Piece(offset, line, bytes(held))


def _short_lines(stream: IO[bytes], size: int) -> Iterator[bytes]:
    """A line of more than `size` bytes is cut before a space, or else before a character."""
    rest = b""
    while part := rest + stream.readline(size + 1 - len(rest)):
        cut = len(part)
        if cut > size and not part.endswith(b"\n"):
            last = _LAST_CHARACTER.search(part, size - 3)
            cut = space if (space := part.rfind(b" ")) > 0 else last.start() if last else size
            if part.endswith(b"\r"):  # the line ends here, as it would with LF
                part += stream.read(1)
                cut = len(part) if part.endswith(b"\n") else cut
        yield part[:cut]
        rest = part[cut:]
