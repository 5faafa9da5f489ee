"""The generated pictures of `builtin:shapes`, each with a caption that counts its shapes."""

import functools
import io
import itertools
import random

from PIL import Image, ImageDraw

from horizonlm_base.errors import UserError
from collators.sources.base import IndexedSource, Record, Row

SHAPES = "builtin:shapes"
_ROWS = {"train": 160, "test": 48}
_QUESTION = "Describe the picture like this: 2 red circles."
_COLOURS = "red", "green", "blue", "orange"
_CORNERS = {"circle": 64, "square": 4, "triangle": 3}
_MOST_SHAPES, _CELL = 4, 96


def generate_shapes(split: str) -> IndexedSource:
    if split not in _ROWS:
        raise UserError(f"{SHAPES} has no split {split!r}, only {', '.join(_ROWS)}.")

    def record(index: int) -> Record:
        return Record(f"{SHAPES}, row {index + 1}", functools.partial(_row, f"{split}/{index}"))

    return IndexedSource(range(_ROWS[split]), record, f"{SHAPES}/{split}/1")


def _row(seed: str) -> Row:
    image, caption = draw_shapes(random.Random(seed))
    image.save(file := io.BytesIO(), "PNG")
    return {"prompt": _QUESTION, "completion": caption, "image": file.getvalue()}


def draw_shapes(chance: random.Random) -> tuple[Image.Image, str]:
    """Draw up to four shapes of one kind and colour, each in its own cell of a grid of varied proportions."""
    count, colour, shape = chance.randint(1, _MOST_SHAPES), chance.choice(_COLOURS), chance.choice(list(_CORNERS))
    columns, rows = chance.choice([(3, 3), (4, 3), (3, 4)])
    image = Image.new("RGB", (columns * _CELL, rows * _CELL), "white")
    for cell in chance.sample(list(itertools.product(range(columns), range(rows))), count):
        x, y = ((index + 0.5) * _CELL + chance.randint(-8, 8) for index in cell)
        ImageDraw.Draw(image).regular_polygon((x, y, chance.randint(26, 38)), _CORNERS[shape], fill=colour)
    return image, f"{count} {colour} {shape}{'s' * (count > 1)}."
