"""Reading the arrays of checkpoints that earlier releases wrote. CHANGELOG.md describes their formats."""

import functools
import os
import re
import shlex
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from horizonlm_base.errors import log
from horizonlm_base.limits import read_file
from horizonlm_base.location import Location, locate
from horizonlm_store.checkpoints.reading import OrbaxArrays
from models.pieces import Piece, read_pieces, row_major_strides, shape_of
from models.weights import Index

CHUNK_FILE = re.compile(r"state/[^/]+/\d+(\.\d+)*")
"""The name of a chunk in plain Zarr. Orbax's default layout, OCDBT, has no such files."""
_FIRST_PROCESS = "ocdbt.process_0"
_BLOCK_BYTES, _CRC_DIGITS = 2**20, 8


class Format1Arrays(OrbaxArrays):
    """An Orbax tree on a local disk. It has no checksums of its own, so `fetch` gets and checks its chunk files."""

    def __init__(
        self, state: Path, item: str, damaged: Callable[[str], Exception], fetch: Callable[[list[str]], None] | None
    ) -> None:
        if not (state / "_METADATA").is_file():
            raise damaged("state/_METADATA is missing")
        super().__init__(locate(_find_arrays(state)), read_file(state / "_METADATA"), item, damaged)
        self._fetch = fetch

    def read(self, path: str, index: Index) -> np.ndarray:
        if self._fetch:
            name = f"{self._item}/{path}".replace("/", ".")
            self._fetch([f"state/{name}/{'.'.join(map(str, cell)) or 0}" for cell in self.chunks(path, index)])
        return super().read(path, index)


def _find_arrays(state: Path) -> Path:
    """Under a path with brackets Orbax left the arrays unmerged, and under one with a backslash in another folder."""
    if (state / "manifest.ocdbt").exists():
        return state
    if (state / _FIRST_PROCESS).exists():
        return state / _FIRST_PROCESS
    astray = Path(os.path.normpath(state).replace("\\", "/") + ".orbax-checkpoint-tmp", _FIRST_PROCESS)
    if "\\" in str(state) and astray.exists():
        _warn_of_stray_arrays(astray, state)
        return astray
    return state


@functools.cache
def _warn_of_stray_arrays(astray: Path, state: Path) -> None:
    command = shlex.join(["mv", str(astray), str(state)])
    log.warning(f"The arrays of {state.parent} lie outside it, and are read there. To make it whole: {command}")


class Format2Arrays:
    """Shards in safetensors files, with an `index` that says where each lies. Every byte that is read is checked."""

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


@dataclass(frozen=True)
class _CheckedFile:
    """A file with its running CRC-32 after each block, so that a range can be checked without the rest."""

    file: Location
    size: int
    checksums: str
    damaged: Callable[[str], Exception]

    def read_range(self, start: int, stop: int) -> memoryview:
        first, end = start // _BLOCK_BYTES, -(-stop // _BLOCK_BYTES)
        offset = first * _BLOCK_BYTES
        content = self.file.read_range(offset, min(end * _BLOCK_BYTES, self.size))
        if zlib.crc32(content, self._crc_after(first)) != self._crc_after(end):
            raise self.damaged(f"state/{self.file.name} does not match its checksum")
        return memoryview(content)[start - offset : stop - offset]

    def _crc_after(self, blocks: int) -> int:
        return int(self.checksums[(blocks - 1) * _CRC_DIGITS : blocks * _CRC_DIGITS], 16) if blocks else 0
