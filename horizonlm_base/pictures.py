"""`Picture`: an image as a model takes it, which travels beside a text's tokens from the data to the devices.

The text has an image token for each token of each tile. Its first image tokens belong to its pictures, in order. Any
later one, such as a model may write, is ordinary text.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

Grid = tuple[int, int]
"""The rows and columns of a tile's tokens."""


class Pixels(NamedTuple):
    tiles: list[np.ndarray]  # uint8 [height, width, 3]
    normalization: np.ndarray
    """The model sees `pixels * normalization[0] + normalization[1]`. The devices do that, so pixels travel as bytes."""


@dataclass(frozen=True)
class Picture:
    key: str
    """A hash of the image's file."""
    token: int
    """The id of the image token."""
    grids: tuple[Grid, ...]
    name: str = field(compare=False)
    size: tuple[int, int] = field(compare=False)
    """The width and height of the file's image, once it is upright."""
    source: Pixels | Callable[[], Pixels] = field(compare=False, repr=False)
    """All else follows from the file's header, so a picture is decoded only when it is needed."""

    @property
    def token_count(self) -> int:
        return sum(rows * columns for rows, columns in self.grids)

    def pixels(self) -> Pixels:
        return self.source() if callable(self.source) else self.source

    def decoded(self) -> "Picture":
        return replace(self, source=self.pixels())

    def places(self, starts: Sequence[int]) -> np.ndarray:
        """Return the indices of its tokens, given the first of each tile."""
        tiles = zip(starts, self.grids, strict=True)
        return np.concatenate([start + np.arange(rows * columns) for start, (rows, columns) in tiles])


def find_tiles(tokens: Sequence[int] | np.ndarray, pictures: Sequence[Picture]) -> Iterator[list[int]]:
    """For each picture, yield the index of each tile's first token."""
    places, done = np.flatnonzero(np.asarray(tokens) == pictures[0].token if pictures else False), 0
    for picture in pictures:
        ends = done + np.cumsum([rows * columns for rows, columns in picture.grids])
        yield [int(places[first]) for first in (done, *ends[:-1])]
        done = int(ends[-1])


def pictures_within(tokens: np.ndarray, pictures: Sequence[Picture], part: slice) -> tuple[Picture, ...] | None:
    """Return the pictures that `tokens[part]` holds, or `None` if that would cut into one or lose an earlier one."""
    first, end, _ = part.indices(len(tokens))
    count = np.count_nonzero(tokens[:end] == pictures[0].token) if pictures else 0
    totals = np.cumsum([0, *(picture.token_count for picture in pictures)])
    is_cut = (count and first) or (count < totals[-1] and count not in totals)
    return None if is_cut else tuple(pictures[: int(np.searchsorted(totals, count))])
