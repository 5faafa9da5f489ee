"""JSON Lines, a JSON list of objects, and indented objects one after another."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import IO

from horizonlm_base.errors import UserError, first_line
from collators.sources.base import MAX_ROW_BYTES, TOO_DEEP, TOO_LARGE, BadRow, Row, load_json
from collators.sources.files import BLOCK, suffix_of
from collators.sources.reader import Piece, Reader, filled_lines

_BETWEEN_VALUES = re.compile(r"[ \t\r\n,]*")
_RENAME = "If the file is one JSON list of rows, rename it to .json."


def json_reader(file: str, head: bytes) -> Reader:
    start = head.removeprefix(codecs.BOM_UTF8).lstrip()
    if suffix_of(file) == ".json" and start.startswith(b"["):
        return JsonValues(file, head, is_list=True)
    return JsonValues(file, head, is_list=False) if re.match(rb"\{\s*\n", start) else JsonLines(file, head)


class JsonLines(Reader):
    advice = "Each line must hold one whole JSON object."

    def split(self, stream: IO[bytes], offset: int, line: int) -> Iterator[Piece]:
        return filled_lines(stream, offset, line)

    def parse(self, text: str, continues: bool) -> Row:
        try:
            value = load_json(text)
        except json.JSONDecodeError as error:
            advice = _RENAME if text.lstrip().startswith("[") else self.advice
            raise BadRow(f"not valid JSON ({error.msg}, at column {error.colno}). {advice}") from error
        except (RecursionError, ValueError) as error:
            raise BadRow(_beyond_python(error)) from error
        if not isinstance(value, dict):
            kind = f"a list. {_RENAME}" if isinstance(value, list) else f"{text.strip():.40}."
            raise BadRow(f'a row must be a JSON object, such as {{"messages": […]}}, not {kind}')
        return value


class JsonValues(JsonLines):
    """Rows that span lines. Only the parser can tell where one ends, so there is no going on after a syntax error."""

    advice = "Correct the file."

    def __init__(self, file: str, head: bytes, is_list: bool) -> None:
        super().__init__(file, head)
        self._is_list = is_list
        if is_list:
            self.start = head.index(b"[") + 1, head.partition(b"[")[0].count(b"\n") + 1

    def origin(self, line: int, number: int) -> str:
        return f"{self.file}, line {line} (item {number})"

    def split(self, stream: IO[bytes], offset: int, line: int) -> Iterator[Piece]:
        # Read as Latin-1, a character is a byte. `offset` is that of `text[0]`, and `line` that of `text[done]`.
        decoder, text, done = json.JSONDecoder(strict=False), "", 0

        def fault(at: int, cause: str) -> UserError:
            number = line + text.count("\n", done, at)
            return UserError(f"{self.file}, line {number}: {cause}")

        while True:
            start = match.end() if (match := _BETWEEN_VALUES.match(text, done)) else done
            if self._is_list and text.startswith("]", start):
                if text[start + 1 :].strip() or stream.read(BLOCK).strip():
                    raise fault(start, "more follows the end of the JSON list. Put all rows into one list.")
                return
            try:
                end = decoder.raw_decode(text, start)[1]
            except json.JSONDecodeError as error:
                held = len(text) - done
                if held <= MAX_ROW_BYTES and (more := stream.read(max(BLOCK, held))):
                    offset, text, done = offset + done, text[done:] + more.decode("latin-1"), 0
                    continue
                if held > MAX_ROW_BYTES and (error.pos > MAX_ROW_BYTES or error.msg.startswith("Unterminated")):
                    raise fault(start, TOO_LARGE) from error
                if start == len(text) and not self._is_list:
                    return
                cause = "the file ends too early" if error.pos == len(text) else error.msg
                raise fault(error.pos, f"not valid JSON ({cause}). {self.advice}") from error
            except (RecursionError, ValueError) as error:
                raise fault(start, _beyond_python(error)) from error
            yield Piece(offset + start, line + text.count("\n", done, start), text[start:end].encode("latin-1"))
            line, done = line + text.count("\n", done, end), end


def _beyond_python(error: Exception) -> str:
    return TOO_DEEP if isinstance(error, RecursionError) else f"a number is too long ({first_line(error)})."
