"""The arrays of a checkpoint of format 1 or older, which Orbax wrote."""

import functools
import itertools
import os
import re
import shlex
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from horizonlm_base.errors import UserError, first_line, log
from horizonlm_base.limits import parse_json, read_file
from models.weights import Index
from trainers.storage.scratch import Scratch

_PLAIN_PATH = re.compile(r"(/[\w-][\w.-]*)+", re.ASCII)
_MANIFEST, _FIRST_PROCESS = "manifest.ocdbt", "ocdbt.process_0"
CHUNK_FILE = re.compile(r"state/[^/]+/\d+(\.\d+)*")
"""In plain Zarr. Orbax's default format, OCDBT, has no such names."""


class _PlainPath:
    """A folder under a name that TensorStore can take: it reads a backslash as a slash, and refuses some names."""

    def __init__(self, folder: Path) -> None:
        self.path = folder
        if not _PLAIN_PATH.fullmatch(str(folder)):
            self._scratch = Scratch(None if _PLAIN_PATH.fullmatch(tempfile.gettempdir()) else Path("/tmp"))
            self.path = self._scratch.path / "link"
            self.path.symlink_to(folder.absolute())


class OrbaxArrays:
    """One item (`params`, `optimizer` or a companion) of an Orbax folder.

    Read through TensorStore, Orbax's storage layer: Orbax itself restores only whole arrays.
    `fetch` gets the chunk files that a read is about to need.
    """

    def __init__(self, folder: Path, item: str, fetch: Callable[[list[str]], object] | None = None) -> None:
        self._folder, self._item, self._fetch = folder, item, fetch
        try:
            self._plain = _PlainPath(_folder_of_arrays(folder))
            listing = parse_json(read_file(folder / "_METADATA"), folder / "_METADATA")
            leaves = (
                leaf for leaf in listing["tree_metadata"].values() if not leaf["value_metadata"]["skip_deserialize"]
            )
            paths = [[str(key["key"]) for key in leaf["key_metadata"]] for leaf in leaves]
            self._stores = {
                "/".join(keys[1:]): self._open(".".join(keys), listing.get("use_zarr3", False))
                for keys in sorted(paths)
                if keys[0] == item
            }
        except (OSError, ValueError, KeyError) as error:
            raise self._damaged(error) from error
        self.types = {path: jax.ShapeDtypeStruct(s.shape, s.dtype.numpy_dtype) for path, s in self._stores.items()}
        self.outer_axes: dict[str, int] = {}

    def read(self, path: str, index: Index) -> np.ndarray:
        if self._fetch:
            self._fetch(list(self._chunk_files(path, index)))
        try:
            return self._stores[path][index].read().result()
        except ValueError as error:
            raise self._damaged(error) from error

    @property
    def _is_ocdbt(self) -> bool:
        return (self._plain.path / _MANIFEST).exists()

    def _chunk_files(self, path: str, index: Index) -> Iterator[str]:
        part, name = self._stores[path][index], f"{self._item}/{path}".replace("/", ".")
        bounds = zip(
            part.domain.inclusive_min, part.domain.exclusive_max, part.chunk_layout.read_chunk.shape or (), strict=True
        )
        for cell in itertools.product(*(range(first // size, -(-end // size)) for first, end, size in bounds)):
            yield f"state/{name}/{'.'.join(map(str, cell)) or 0}"

    def _open(self, name: str, zarr3: bool) -> Any:
        import tensorstore

        store: dict[str, Any] = {"driver": "file", "path": f"{self._plain.path}/{name}/"}
        if self._is_ocdbt:
            store = {"driver": "ocdbt", "base": store | {"path": f"{self._plain.path}/"}, "path": f"{name}/"}
        spec = {"driver": "zarr3" if zarr3 else "zarr", "kvstore": store, "fill_missing_data_reads": False}
        return tensorstore.open(spec, read=True).result()

    def _damaged(self, error: Exception) -> UserError:
        return UserError(f"Cannot read the arrays in {self._folder}: {first_line(error)}. Choose another step.")


def _folder_of_arrays(state: Path) -> Path:
    """Given a path that is not plain, as version 0.1 did, Orbax leaves the arrays unmerged or in another place."""
    if (state / _MANIFEST).exists():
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
