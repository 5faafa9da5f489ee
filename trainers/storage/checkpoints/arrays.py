"""A checkpoint's arrays, read a slice at a time on any mesh.

An item (`params`, `optimizer` or a companion) is some safetensors files of shards, and an index that places them.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from models.pieces import Piece, read_pieces, row_major_strides, shape_of
from models.weights import Index
from trainers.storage.location import Location

STATE = "state"
CHECKED_BYTES = 2**20
_DIGITS = 8


def index_name(item: str) -> str:
    return f"{STATE}/{item}.json"


@dataclass
class Checksums:
    """A file's CRC-32 as it stands after each block, so that a range can be checked without the rest."""

    bytes: int = 0
    crc32: int = 0
    _full_blocks: list[int] = field(default_factory=list)

    def passing(self, content: Iterable[Any]) -> Iterator[Any]:
        """Give the content on, and count it."""
        for part in content:
            rest = memoryview(part)
            while rest:
                room = CHECKED_BYTES - self.bytes % CHECKED_BYTES
                block, rest = rest[:room], rest[room:]
                self.bytes, self.crc32 = self.bytes + len(block), zlib.crc32(block, self.crc32)
                self._full_blocks += [self.crc32] * (len(block) == room)
            yield part

    def as_text(self) -> str:
        running = self._full_blocks + [self.crc32] * bool(self.bytes % CHECKED_BYTES)
        return "".join(f"{value:0{_DIGITS}x}" for value in running)


@dataclass(frozen=True)
class _CheckedFile:
    file: Location
    size: int
    checksums: str
    damaged: Callable[[str], Exception]

    def read_range(self, start: int, stop: int) -> memoryview:
        first, end = start // CHECKED_BYTES, -(-stop // CHECKED_BYTES)
        offset = first * CHECKED_BYTES
        content = self.file.read_range(offset, min(end * CHECKED_BYTES, self.size))
        if zlib.crc32(content, self._after(first)) != self._after(end):
            raise self.damaged(f"{STATE}/{self.file.name} does not match its checksum")
        return memoryview(content)[start - offset : stop - offset]

    def _after(self, blocks: int) -> int:
        return int(self.checksums[(blocks - 1) * _DIGITS : blocks * _DIGITS], 16) if blocks else 0


class ShardedArrays:
    """One item. Every byte that is read is checked."""

    def __init__(self, folder: Location, index: dict[str, Any], damaged: Callable[[str], Exception]) -> None:
        self.types = {
            path: jax.ShapeDtypeStruct(tuple(array["shape"]), jnp.dtype(array["dtype"]))
            for path, array in sorted(index.get("arrays", {}).items())
        }
        self.outer_axes: dict[str, int] = {}
        self._pieces: dict[str, list[Piece]] = {path: [] for path in self.types}
        for name, entry in index.get("files", {}).items():
            file = _CheckedFile(folder / name, entry["bytes"], entry["checksums"], damaged)
            for shard in entry["shards"]:
                box, dtype = tuple(range(*axis) for axis in shard["bounds"]), self.types[shard["path"]].dtype
                piece = Piece(file, shard["offset"], box, row_major_strides(shape_of(box), dtype), dtype)
                self._pieces[shard["path"]].append(piece)

    def read(self, path: str, index: Index) -> np.ndarray:
        return read_pieces(self._pieces[path], self.types[path], index)
