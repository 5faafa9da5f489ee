"""Cutting tiles into a batch of patches, in one of a few shapes. It runs on the host."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from horizonlm_base.pictures import Picture
from models.vision.tower import Patches, Tower

_FINEST_STEP = 32


class Tile(NamedTuple):
    picture: Picture
    number: int

    @property
    def tokens(self) -> int:
        return math.prod(self.picture.grids[self.number])

    def part(self, by_token: np.ndarray) -> np.ndarray:
        """Selects this tile's rows from an array that has one for each of the picture's tokens."""
        first = sum(map(math.prod, self.picture.grids[: self.number]))
        return by_token[first : first + self.tokens]


def lane_tokens(tower: Tower, tokens: int) -> int:
    """Rounds a tile's tokens up to one of four sizes an octave, since each is compiled."""
    if tower.tile_side:
        return tower.tile_side**2
    return tokens + -tokens % max(_FINEST_STEP, (1 << (tokens - 1).bit_length()) // 8)


def patches_of(tower: Tower, tiles: Sequence[Tile], lanes: int, tokens: int) -> Patches:
    """Puts each tile into a lane that has room for so many tokens."""
    merge, side, length = tower.merge, tower.patch_size, tokens * tower.merge**2
    patches = Patches(
        np.zeros((lanes, length, side * side * 3), np.uint8),
        np.zeros((lanes, length, 2), np.int32),
        np.zeros((lanes, 2), np.int32),
        np.zeros((lanes, 2, 3), np.float32),
    )
    for lane, (picture, number) in enumerate(tiles):
        (rows, columns), pixels = picture.grids[number], picture.pixels()

        def by_token(array: np.ndarray, side: int, rows: int = rows, columns: int = columns) -> np.ndarray:
            squares = array[: rows * merge * side, : columns * merge * side].reshape(
                rows, merge, side, columns, merge, -1
            )
            return squares.transpose(0, 3, 1, 4, 2, 5).reshape(rows * columns * merge**2, -1)

        grid, count = (rows * merge, columns * merge), rows * columns * merge**2
        patches.pixels[lane, :count] = by_token(pixels.tiles[number], side)
        patches.places[lane, :count] = by_token(np.indices(grid).transpose(1, 2, 0), 1)
        patches.grids[lane], patches.normalization[lane] = grid, pixels.normalization
    return patches
