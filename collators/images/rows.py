"""Bringing the images of TRL's, LLaMA-Factory's and OpenAI's rows into one form, and taking their fingerprint.

In that form the text has `<image>` in each image's place, and the column `IMAGES` lists their files in order.
"""

import hashlib
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from horizonlm_base.activity import doing
from horizonlm_base.errors import UserError
from horizonlm_base.location import in_parallel
from collators.images.files import ImageFile
from collators.rows import IMAGE_MARK, IMAGES, MESSAGE_LISTS, literal, lower_keys
from collators.sources.base import BadRow, Cursor, Record, Row, Source, TableRow, Window, errors_at

_PART_TYPES = "image", "image_url", "input_image"
_PAYLOADS = "image", "image_url", "url", "path"
_TEXT_COLUMNS = {*MESSAGE_LISTS, "prompt", "question", "completion", "input", "chosen", "rejected", "rejected_messages"}
_ROWS_PROBED = 1000
_FILES_HASHED_WHOLE, _TAIL_BYTES = 20_000, 4096


def with_images(row: Row, folder: str = "", may_fetch: bool = False) -> Row:
    """Return a row in the common form. Relative paths start from `folder`."""
    changed, by_column = {}, []
    for name, value in row.items():
        if (own := name.strip().lower()) in _TEXT_COLUMNS:
            is_spelt_out = isinstance(value, str) and (own in MESSAGE_LISTS or isinstance(row, TableRow))
            parts: list[Row] = []
            marked = _marked(literal(value, value) if is_spelt_out and "image" in value else value, parts)
            if parts:
                changed[name] = marked
                by_column.append(parts)
    parts, *others = by_column or [[]]
    if any(each != parts for each in others):  # Both conversations of a pair may repeat the prompt.
        raise BadRow("the row's texts have different images. All must be in the prompt, which its answers share.")
    if not (references := _in_order(parts, _listed(row))):
        return row
    return type(row)(row | changed | {IMAGES: [_file(each, folder, may_fetch) for each in references]})


def _marked(value: Any, parts: list[Row]) -> Any:
    """Replace each content part that is an image by a text part, and add it to `parts`."""
    if isinstance(value, list):
        return [_marked(item, parts) for item in value]
    if not isinstance(value, dict):
        return value
    if (part := lower_keys(value)).get("type") in _PART_TYPES:
        parts.append(part)
        return {"type": "text", "text": IMAGE_MARK}
    return {
        name: _marked(item, parts) if name.lower() in ("content", "value", "messages") else item
        for name, item in value.items()
    }


def _listed(row: Row) -> list[Any]:
    columns, found = lower_keys(row), []
    for value in (columns[name] for name in ("image", "images") if name in columns):
        value = literal(value, value) if isinstance(value, str) and value.lstrip().startswith("[") else value
        items = value if isinstance(value, list) else [value]
        # pandas writes NaN for an empty cell.
        found.append([each for each in items if each is not None and not isinstance(each, float) and each != ""])
    if len(found := list(filter(None, found))) > 1:
        raise BadRow("the row has both `image` and `images`. Keep one, as with data.dataset.ignore_columns.")
    return found[0] if found else []


def _in_order(parts: list[Row], listed: list[Any]) -> list[Any]:
    """A part holds its image, or names one of the listed ones by its `index`, or else takes the next of those."""
    given = [next((part[name] for name in _PAYLOADS if name in part), None) for part in parts]
    if not parts:
        return listed
    if (needed := sum(each is None for each in given)) != len(listed):
        raise BadRow(
            f"the messages have places for {needed} of the row's images, and `image` or `images` has {len(listed)}. "
            "Correct the row."
        )
    numbers: list[Any] = [part.get("index") for part, own in zip(parts, given, strict=True) if own is None]
    is_numbered = all(isinstance(each, int) for each in numbers) and sorted(numbers) == list(range(needed))
    rest = iter([listed[number] for number in numbers] if is_numbered else listed)
    return [next(rest) if each is None else each for each in given]


def _file(value: Any, folder: str, may_fetch: bool) -> ImageFile:
    if isinstance(value, dict):  # This is an image of `datasets`, or OpenAI's `image_url`.
        value = value.get("bytes") or value.get("path") or value.get("url")
    if not isinstance(value, str | bytes | Image.Image):
        raise BadRow(f"an image must be a path, a data URL, bytes or a Pillow image, not {value!r:.60}.")
    if not isinstance(value, str):
        return ImageFile(value)
    if re.match(r"(?i)data:|(?!file:)\w+://", value := value.strip()):
        return ImageFile(value, may_fetch)
    path = os.path.expanduser(value.removeprefix("file://").replace("\\", "/"))  # Windows writes backslashes.
    return ImageFile(os.path.join(folder, path))


@dataclass
class ImageRows:
    """Puts a run's sources into the common form."""

    may_fetch: bool = False
    refusal: str | None = None
    """If the run takes no images, this says why."""
    sources: list[Source] = field(default_factory=list)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"sources": []}

    def wrap(self, source: Source, path: str) -> Source:
        """`path` is that of the data set. It locates the images of a row that does not know its own file."""
        path = os.path.expanduser(path)
        folder = path if os.path.isdir(path) else os.path.dirname(path) if os.path.isfile(path) else ""
        self.sources.append(_SourceWithImages(source, self, folder))
        return self.sources[-1]

    def has_any(self) -> bool:
        """Look for an image in each source's first rows, and in as many that are spread over the rest."""
        return any(True for source in self.sources for _ in files_in(_probed(source)))

    def fingerprint(self, source_count: int) -> str:
        """Hash the image files of the first sources. Images within the rows are in the data's own fingerprint."""
        files: dict[str, ImageFile] = {}
        with doing("checking the images", "files") as checking:
            for source in self.sources[:source_count]:
                found = list(files_in(_probed(source), only_paths=True))
                if source.num_rows and (found or not any(files_in(_probed(source)))):
                    found = list(files_in(source, only_paths=True))
                files |= {str(each.path): each for each in found}

            def identify(file: ImageFile) -> str:
                checking.done += 1
                return _identity(file, is_whole=len(files) <= _FILES_HASHED_WHOLE)

            identities = " ".join(in_parallel(identify, files.values()))
        return f"sha256:{hashlib.sha256(identities.encode()).hexdigest()[:32]}"


def _identity(file: ImageFile, is_whole: bool) -> str:
    """The end of a compressed file depends on all that lies before it."""
    try:
        if is_whole:
            return ImageFile(file.reference).key  # A new one, so that the content is not kept.
        with file.open() as stream:
            stream.seek(max(0, (size := stream.seek(0, os.SEEK_END)) - _TAIL_BYTES))
            return f"{size}:{hashlib.sha256(stream.read()).hexdigest()}"
    except BadRow:  # The collator reports it with its row.
        return "unreadable"


def _probed(source: Source) -> Iterator[Record]:
    yield from itertools.islice(source, _ROWS_PROBED)
    if (count := source.num_rows or 0) > _ROWS_PROBED:
        yield from map(source.window(None, count).record, range(count - 1, _ROWS_PROBED - 1, -(count // _ROWS_PROBED)))


def files_in(records: Iterable[Record], only_paths: bool = False) -> Iterator[ImageFile]:
    for record in records:
        with errors_at(record.origin):
            try:
                files = record.load().get(IMAGES, ())
            except BadRow:  # The collator reports or counts it.
                continue
        yield from (each for each in files if each.path or not only_paths)


class _SourceWithImages(Source):
    def __init__(self, source: Source, rows: ImageRows, folder: str) -> None:
        self._source, self._rows, self._folder = source, rows, folder
        self.fingerprint, self.num_rows = source.fingerprint, source.num_rows

    def window(self, cursor: Cursor, size: int) -> Window:
        window = self._source.window(cursor, size)

        def record(index: int) -> Record:
            plain = window.record(index)
            return plain._replace(load=lambda: self._load(plain))

        return window._replace(record=record)

    def _load(self, record: Record) -> Row:
        folder = os.path.dirname(record.file) if record.file else self._folder
        row = with_images(record.load(), folder, self._rows.may_fetch)
        if IMAGES in row and self._rows.refusal:
            raise UserError(f"{record.origin} has an image. {self._rows.refusal}")
        return row
