"""Showing people where a text's images lie, and what they are."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from horizonlm_base.pictures import Picture, find_tiles

_THUMBNAIL_SIDE = 192


def image_spans(tokens: Sequence[int] | np.ndarray, pictures: Sequence[Picture]) -> list[slice]:
    """Return the span from each picture's first token to its last, which includes the marks between its tiles."""
    places = (picture.places(starts) for picture, starts in zip(pictures, find_tiles(tokens, pictures), strict=True))
    return [slice(int(own[0]), int(own[-1]) + 1) for own in places]


def describe_picture(picture: Picture) -> str:
    tiles = f" in {len(picture.grids)} tiles" * (len(picture.grids) > 1)
    return f"image {picture.name}, {picture.size[0]} x {picture.size[1]}, {picture.token_count:,} tokens{tiles}"


def text_with_images(tokenizer: Any, tokens: Sequence[int], pictures: Sequence[Picture]) -> str:
    """Decode a text, with a few words in place of each picture's many tokens."""
    text, done = "", 0
    for picture, span in zip(pictures, image_spans(tokens, pictures), strict=True):
        text, done = f"{text}{tokenizer.decode(tokens[done : span.start])}⟦{describe_picture(picture)}⟧", span.stop
    return text + tokenizer.decode(tokens[done:])


def thumbnails(pictures: Sequence[Picture]) -> dict[str, list[str]]:
    """Return the entry `images` of a sample's record, with small JPEGs as data URLs, or no entry for a text."""
    return {"images": list(map(_thumbnail, pictures))} if pictures else {}


def _thumbnail(picture: Picture) -> str:
    shrink, file = min(1, _THUMBNAIL_SIDE / max(picture.size)), io.BytesIO()
    width, height = (max(1, round(side * shrink)) for side in picture.size)
    Image.fromarray(picture.pixels().tiles[-1]).resize((width, height)).save(file, "JPEG")  # It shows all of the image.
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
