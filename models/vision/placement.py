"""Where images lie among a row's tokens, and what the decoder gets to know of them. It runs on the host."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from horizonlm_base.pictures import Picture, find_tiles


class ImageInputs(NamedTuple):
    """The images in a batch of packed rows, as arrays `[batch, length, …]`."""

    embeddings: Any
    """What the projector gives for each image token, `[batch, length, hidden]`."""
    remaining: Any
    """How many of its tile's tokens begin with this one. It is 0 for text."""
    offsets: Any
    """What to add to a token's position for its time, row and column, `[batch, length, 3]`. Only Qwen uses them."""

    @classmethod
    def empty(cls, rows: int, length: int, hidden: int, dtype: Any) -> Self:
        shape = rows, length
        return cls(np.zeros((*shape, hidden), dtype), np.zeros(shape, np.int32), np.zeros((*shape, 3), np.int32))

    def write(
        self, row: int, span: slice, tokens: np.ndarray, pictures: Sequence[Picture], encoded: Mapping[str, np.ndarray]
    ) -> None:
        """Fills in one example, whose `tokens` lie at `span`. `encoded` has the embeddings by each picture's key."""
        embeddings, remaining, offsets = (field[row, span] for field in self)
        for picture, starts in zip(pictures, find_tiles(tokens, pictures), strict=True):
            embeddings[picture.places(starts)] = encoded[picture.key]
            for start, (rows, columns) in zip(starts, picture.grids, strict=True):
                numbers = np.arange(count := rows * columns)
                remaining[start : start + count] = count - numbers
                # A tile is one moment, and the text after it goes on from its highest coordinate.
                coordinates = np.stack([0 * numbers, *np.divmod(numbers, columns)], axis=-1)
                offsets[start : start + count] += coordinates - numbers[:, None]
                offsets[start + count :] += max(rows, columns) - count


def offset_after(pictures: Iterable[Picture]) -> int:
    """Returns the `ImageInputs.offsets` of the text that follows all these pictures."""
    return sum(max(rows, columns) - rows * columns for picture in pictures for rows, columns in picture.grids)
