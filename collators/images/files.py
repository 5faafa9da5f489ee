"""An image that a row refers to: reading its file within the limits, and decoding it to upright RGB."""

import base64
import binascii
import contextlib
import functools
import hashlib
import io
import os
import re
import warnings
from collections.abc import Iterator
from typing import Any

import fsspec
import httpx2
import numpy as np
from PIL import ExifTags, Image, ImageOps

from horizonlm_base.errors import first_line
from horizonlm_base.limits import MIB
from horizonlm_base.location import filesystem
from collators.sources.base import BadRow

MOST_PIXELS, MOST_BYTES = 80_000_000, 128 * MIB
FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM"
"""Pillow reads further formats, some by running other programs."""
WEB_ADDRESS = re.compile("https?://", re.IGNORECASE)
_STREAMED_PATH = re.compile("hf://|zip://[^:]*::(hf://|/)[^:]*$")
_SIDEWAYS = 5, 6, 7, 8
_FETCH_SECONDS = 30
_PRIVATE_PARTS = re.compile(r"(?<=://)[^/]*@|[?#].*")


class ImageFile:
    """`reference` is a path, a URL, a file's bytes or a Pillow image. Nothing is read until it is needed."""

    def __init__(self, reference: str | bytes | Image.Image, may_fetch: bool = False) -> None:
        self.reference, self._may_fetch = reference, may_fetch

    def __str__(self) -> str:
        """Rows are compared by their texts, and an image's is the hash of its content."""
        return self.key

    @property
    def path(self) -> str | None:
        is_path = isinstance(self.reference, str) and not re.match("(?i)data:|https?://", self.reference)
        return str(self.reference) if is_path else None

    @property
    def name(self) -> str:
        if isinstance(self.reference, str) and WEB_ADDRESS.match(self.reference):
            return _PRIVATE_PARTS.sub("", self.reference)
        return self.path or "in the row"

    @functools.cached_property
    def key(self) -> str:
        if isinstance(image := self.reference, Image.Image):
            with self._opened():
                content = repr((image.mode, image.size, image.getpalette())).encode() + image.tobytes()
            return hashlib.sha256(content).hexdigest()[:32]
        return hashlib.sha256(self._content).hexdigest()[:32]

    @functools.cached_property
    def size(self) -> tuple[int, int]:
        """The width and height of the upright image. Pillow gives those of a TIFF file as they will be."""
        with self._opened() as image:
            is_turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS
            return (image.height, image.width) if is_turned else image.size

    def decode(self) -> Image.Image:
        """Return the image as a viewer shows it: upright, and on white where it is transparent."""
        with self._opened() as image:
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I;16"):  # Pillow's own conversion would clip nearly all of it to white.
                upright = Image.fromarray(np.round(np.asarray(upright) / 257).astype(np.uint8))
            if not upright.has_transparency_data:
                return upright.convert("RGB")
            white = Image.new("RGBA", upright.size, "white")
            return Image.alpha_composite(white, upright.convert("RGBA")).convert("RGB")

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        too_large = f"the image {self.name} has more than the limit of {MOST_PIXELS:,} pixels. Scale it down."
        try:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                given = self.reference
                image = (
                    given if isinstance(given, Image.Image) else Image.open(io.BytesIO(self._content), formats=FORMATS)
                )
            if image.width * image.height > MOST_PIXELS:
                raise BadRow(too_large)
            if image.mode in ("I", "F"):
                raise BadRow(f"the image {self.name} has 32 bits a pixel, so its white is unknown. Save it in 8 or 16.")
            yield image
        except Image.DecompressionBombError as error:
            raise BadRow(too_large) from error
        except Image.UnidentifiedImageError as error:
            raise BadRow(f"the image {self.name} is damaged, or none of {', '.join(FORMATS)}. Replace it.") from error
        except (OSError, SyntaxError, ValueError, EOFError) as error:
            raise BadRow(f"the image {self.name} is damaged ({first_line(error)}). Replace it.") from error

    @functools.cached_property
    def _content(self) -> bytes:
        content: Any = self.reference
        if self.path:
            with self.open() as file:
                content = file.read(MOST_BYTES + 1)
        elif isinstance(content, str):
            content = self._fetch(content) if WEB_ADDRESS.match(content) else _from_data_url(content)
        if len(content) > MOST_BYTES:
            raise BadRow(f"the image {self.name} is larger than the limit of {MOST_BYTES // MIB} MiB. Scale it down.")
        return content

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        """Open the file at `path`. `datasets` names those of a stream by their place on the Hub or in a zip."""
        assert self.path
        try:
            is_streamed = _STREAMED_PATH.match(self.path)
            system, path = fsspec.url_to_fs(self.path) if is_streamed else (filesystem(self.path), self.path)
            if not system.isfile(path):
                other = " If its column holds no images, list that in data.dataset.ignore_columns."
                is_odd = os.path.splitext(self.path)[1].lower() not in Image.registered_extensions()
                raise BadRow(f"the image {self.name} is missing. Restore it, or correct its path.{other * is_odd}")
            with system.open(path, "rb") as file:
                yield file
        except (PermissionError, FileNotFoundError, ValueError) as error:
            raise BadRow(f"the image {self.name} cannot be read ({first_line(error)}). Correct that.") from error

    def _fetch(self, url: str) -> bytes:
        if not self._may_fetch:
            raise BadRow(
                f"the image {self.name} is on the web. Download it, or let a run fetch it with "
                "data.collator.fetch_images=true."
            )
        content = bytearray()
        try:
            with httpx2.stream("GET", url, follow_redirects=True, timeout=_FETCH_SECONDS) as response:
                if not response.is_success:
                    raise BadRow(
                        f"the image {self.name} cannot be fetched (status {response.status_code}). Correct it."
                    )
                for part in response.iter_bytes():
                    content += part
                    if len(content) > MOST_BYTES:
                        break
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise BadRow(f"the image {self.name} cannot be fetched ({type(error).__name__}). Try again.") from None
        return bytes(content)


def _from_data_url(url: str) -> bytes:
    header, _, data = url.partition(",")
    with contextlib.suppress(binascii.Error, ValueError):
        if header.lower().endswith(";base64"):
            return base64.b64decode(data)
    raise BadRow("an image's data URL must have the form data:image/png;base64,… Correct the row.")
