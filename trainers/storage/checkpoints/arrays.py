"""A checkpoint's arrays: written by Orbax, and read back a slice at a time on any mesh."""

import functools
import itertools
import json
import logging
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tensorstore
from flax.traverse_util import unflatten_dict

from horizonlm_base.errors import UserError, first_line, log
from models.weights import Index, by_path
from sharding import hosts
from trainers.storage.scratch import Scratch

_CHUNK_BYTES = 64 * 2**20
_SECONDS_TO_SAVE = 100 * 365 * 86400  # Orbax times a save by the wall clock, which may jump; a hang is for the watchdog
_PLAIN_PATH = re.compile(r"(/[\w-][\w.-]*)+", re.ASCII)
_MANIFEST, _FIRST_PROCESS = "manifest.ocdbt", "ocdbt.process_0"
CHUNK_FILE = re.compile(r"state/[^/]+/\d+(\.\d+)*")
"""In plain Zarr. Orbax's default format, OCDBT, has no such names."""


def _orbax() -> Any:
    """Importing it gives the root logger a handler, so that waits until it is needed."""
    import orbax.checkpoint

    return orbax.checkpoint


class _PlainPath:
    """A folder under a name that Orbax can take: it reads brackets and stars as a glob, and a backslash as a slash."""

    def __init__(self, folder: Path) -> None:
        self.path = folder
        if not _PLAIN_PATH.fullmatch(str(folder)):
            self._scratch = Scratch(None if _PLAIN_PATH.fullmatch(tempfile.gettempdir()) else Path("/tmp"))
            self.path = self._scratch.path / "link"
            self.path.symlink_to(folder.absolute())


@functools.cache
def _silence_echoes_of_failures() -> None:
    """Orbax raises a failed save, and we report that. It also logs it, and each unfinished write prints a traceback."""
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    logging.getLogger("asyncio").addFilter(lambda record: not _is_from_orbax(record))
    report = sys.unraisablehook
    sys.unraisablehook = lambda event: None if str(event.exc_value) == "Event loop is closed" else report(event)


def _is_from_orbax(record: logging.LogRecord) -> bool:
    # A task's message names its code. That of a gathering of tasks does not, but its traceback does.
    return "/orbax/" in logging.Formatter().format(record)


class ArrayWriter:
    """With several hosts, each writes its own shards to a folder of its own, as plain Zarr with a file a chunk.

    The union of those folders is the checkpoint. Orbax's joint save would need a file system that it can write to.
    """

    def __init__(self, name: str) -> None:
        _silence_echoes_of_failures()
        ocp = _orbax()
        # Orbax signals a folder made in the background under a key that all hosts share. One host would take
        # another's signal for its own, or delete the signal that another is waiting for.
        options = ocp.options.AsyncOptions(timeout_secs=_SECONDS_TO_SAVE, create_directories_asynchronously=False)
        # Weights hardly compress, and compressing them would take cores from the data pipeline.
        if hosts.count() == 1:
            handler = ocp.PyTreeCheckpointHandler(use_compression=False)
            self._orbax = ocp.AsyncCheckpointer(handler, async_options=options)
            return
        alone = ocp.options.MultiprocessingOptions(hosts.index(), {hosts.index()}, f"{name}-{hosts.index()}")
        shards = ocp.type_handlers.ArrayHandler(
            primary_host=None, use_replica_parallel=False, array_metadata_store=None
        )
        handler = ocp.PyTreeCheckpointHandler(
            use_ocdbt=False,
            use_compression=False,
            multiprocessing_options=alone,
            type_handler_registry=ocp.type_handlers.create_type_handler_registry((jax.Array, shards)),
        )
        self._orbax = ocp.AsyncCheckpointer(handler, async_options=options, multiprocessing_options=alone)

    def start(self, folder: Path, items: Mapping[str, Any], stacks: Collection[str]) -> None:
        """Copy the arrays off the devices, and go on writing them to `folder/state` in the background."""
        arrays = {path: array for path, array in by_path(items).items() if array.size}
        options = {path: _chunking(array, path.partition("/")[2] in stacks) for path, array in arrays.items()}
        self._types = {path: jax.ShapeDtypeStruct(array.shape, array.dtype) for path, array in arrays.items()}
        self._folder, self._plain = folder, _PlainPath(folder)
        arguments = _orbax().args.PyTreeSave(unflatten_dict(arrays, "/"), unflatten_dict(options, "/"))
        self._orbax.save(self._plain.path / "state", args=arguments)

    def finish(self) -> None:
        self._orbax.wait_until_finished()

    def check_readable(self, files: Collection[str]) -> None:
        """Open what was written as a later run will. `files` are those of all hosts."""
        found: dict[str, jax.ShapeDtypeStruct] = {}
        for item in {path.partition("/")[0] for path in self._types}:
            arrays = OrbaxArrays(self._folder / "state", item)
            found |= {f"{item}/{path}": each for path, each in arrays.types.items() if arrays.is_whole(path, files)}
        if lost := [path for path, expected in self._types.items() if found.get(path) != expected]:
            raise ValueError(f"{lost[0]} does not read back whole")


def _chunking(array: jax.Array, is_stack: bool) -> Any:
    """A stack is stored a layer a chunk, so that an export can read one layer without the others."""
    ocp = _orbax()
    if is_stack:
        return ocp.SaveArgs(chunk_byte_size=max(2**20, min(_CHUNK_BYTES, array.nbytes // len(array))), shard_axes=(0,))
    return ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES)


class OrbaxArrays:
    """One item (`params`, `optimizer` or a companion) of an Orbax folder.

    Read through TensorStore, Orbax's storage layer: Orbax itself restores only whole arrays.
    `fetch` gets the chunk files that a read is about to need.
    """

    def __init__(self, folder: Path, item: str, fetch: Callable[[list[str]], object] | None = None) -> None:
        self._folder, self._item, self._fetch = folder, item, fetch
        try:
            self._plain = _PlainPath(_folder_of_arrays(folder))
            listing = json.loads((folder / "_METADATA").read_bytes())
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

    def read(self, path: str, index: Index) -> np.ndarray:
        if self._fetch:
            self._fetch(list(self._chunk_files(path, index)))
        try:
            return self._stores[path][index].read().result()
        except ValueError as error:
            raise self._damaged(error) from error

    def is_whole(self, path: str, files: Collection[str]) -> bool:
        if self._is_ocdbt:
            return bool(self._stores[path].storage_statistics(query_fully_stored=True).result().fully_stored)
        return all(name in files for name in self._chunk_files(path, ()))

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
