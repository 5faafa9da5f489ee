"""What the readers of JSON, CSV and text files have in common: they cut bytes into rows, and parse one on demand.

Arrow could read these too, but would not name a bad row's line, and would guess one type for each column.
"""

import abc
import codecs
from collections.abc import Iterator
from typing import IO, NamedTuple

from horizonlm_base.errors import UserError
from collators.sources.base import MAX_ROW_BYTES, BadRow, Row
from collators.sources.files import open_file

_HEAD_BYTES = 2**16


class Piece(NamedTuple):
    """A row's bytes and where they start. Of a row over the limit, only enough to show that it is."""

    offset: int
    line: int
    raw: bytes
    continues: bool = False
    """The row is part of a text that goes on."""


class Reader(abc.ABC):
    """For one file."""

    def __init__(self, file: str, head: bytes) -> None:
        self.file = file
        self.start = len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8), 1
        """The offset and the line from which to look for the first row."""

    @property
    def settings(self) -> str:
        """What decides how a file is cut into rows, beside its source's fingerprint."""
        return type(self).__name__

    @abc.abstractmethod
    def split(self, stream: IO[bytes], offset: int, line: int) -> Iterator[Piece]:
        """The rows of a stream that stands at `start`, or at a row's start."""

    @abc.abstractmethod
    def parse(self, text: str, continues: bool) -> Row: ...

    def origin(self, line: int, number: int) -> str:
        return f"{self.file}, line {line}"


def read_head(path: str, file: str) -> bytes:
    """The first bytes of `file`, read from its copy at `path`."""
    with open_file(path) as stream:
        head = stream.read(_HEAD_BYTES)
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in head[:4]:
        raise UserError(f"{file} is encoded as UTF-16, or is not text. Save it as UTF-8.")
    if b"\r" in head.rstrip() and b"\n" not in head:
        raise UserError(f"The lines of {file} end in a carriage return alone. Save it with LF or CRLF line ends.")
    return head


def decode(raw: bytes) -> str:
    try:
        return raw.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise BadRow("the text is not UTF-8. Save the file as UTF-8.") from error


def lines(stream: IO[bytes], offset: int, line: int) -> Iterator[Piece]:
    while raw := stream.readline(MAX_ROW_BYTES + 1):
        yield Piece(offset, line, raw)
        offset, line = offset + len(raw), line + 1
        while len(raw) > MAX_ROW_BYTES and not raw.endswith(b"\n"):
            raw = stream.readline(MAX_ROW_BYTES + 1)
            offset += len(raw)


def filled_lines(stream: IO[bytes], offset: int, line: int) -> Iterator[Piece]:
    return (piece for piece in lines(stream, offset, line) if piece.raw.removeprefix(codecs.BOM_UTF8).strip())
