"""Reading any slice of an array that is stored in pieces in files, by byte range."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from horizonlm_base.location import in_parallel
from models.weights import Index

_REQUEST_BYTES = 8 * 2**20
_LARGEST_GAP = 2**20  # Reading across such a gap takes no longer than another request.

Box = tuple[range, ...]


class RangedFile(Protocol):
    def read_range(self, start: int, stop: int) -> bytes | memoryview: ...


class Piece(NamedTuple):
    """The part `box` of an array, whose first element is at byte `offset` of `file`."""

    file: RangedFile
    offset: int
    box: Box
    strides: tuple[int, ...]  # in bytes
    dtype: Any
    overhead: int = 1
    """Reading takes up to this many times the memory of the bytes asked for, so requests are that much smaller."""

    def span(self, box: Box) -> int:
        """Counts the bytes from the first element of `box` to the end of its last."""
        last = sum((len(axis) - 1) * stride for axis, stride in zip(box, self.strides, strict=True))
        return last + np.dtype(self.dtype).itemsize

    def read(self, box: Box) -> np.ndarray:
        start = self.offset + sum(
            (part.start - own.start) * stride for part, own, stride in zip(box, self.box, self.strides, strict=True)
        )
        content = self.file.read_range(start, start + self.span(box))
        return np.ndarray(shape_of(box), self.dtype, content, strides=self.strides)


def box_of(index: Index, shape: Sequence[int]) -> Box:
    """Turns slices into a range for each axis. Axes that `index` leaves out are taken whole."""
    return tuple(range(size)[index[axis] if axis < len(index) else slice(None)] for axis, size in enumerate(shape))


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def overlap(first: Box, second: Box) -> Box:
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True))


def index_within(part: Box, whole: Box) -> Index:
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(part, whole, strict=True))


def row_major_strides(shape: Sequence[int], dtype: Any) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) * np.dtype(dtype).itemsize for axis in range(len(shape)))


def read_pieces(pieces: Sequence[Piece], array: jax.ShapeDtypeStruct, index: Index) -> np.ndarray:
    """Assembles the slice `index`. Beside the result, only the requests under way take memory."""
    wanted = box_of(index, array.shape)
    result, requests = np.empty(shape_of(wanted), array.dtype), list[tuple[Piece, Box]]()
    for piece in pieces:
        shared = overlap(wanted, piece.box)
        requests += [(piece, box) for box in _requests(piece, shared)] if all(shared) else []
    if sum(math.prod(shape_of(box)) for _, box in requests) != result.size:
        raise ValueError(f"the stored pieces do not make up an array of {array.shape}")

    def fill(request: tuple[Piece, Box]) -> None:
        piece, box = request
        result[index_within(box, wanted)] = piece.read(box)

    in_parallel(fill, requests)
    return result


def _requests(piece: Piece, box: Box) -> Iterator[Box]:
    """Cuts `box` along its outermost axis, until each part is small and spans no large gap."""
    if not (axes := [axis for axis, part in enumerate(box) if len(part) > 1]):
        yield box
        return
    axis = max(axes, key=piece.strides.__getitem__)

    def rows(first: int, count: int) -> Box:
        return (*box[:axis], box[axis][first : first + count], *box[axis + 1 :])

    stride = piece.strides[axis]
    count = 1 if stride - piece.span(rows(0, 1)) > _LARGEST_GAP else max(1, _REQUEST_BYTES // piece.overhead // stride)
    for first in range(0, len(box[axis]), count):
        yield from [rows(first, count)] if count > 1 else _requests(piece, rows(first, 1))
