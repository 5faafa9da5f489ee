"""A checkpoint's arrays: written by Orbax, and read back a slice at a time on any mesh."""

import functools
import itertools
import logging
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from flax.traverse_util import unflatten_dict

from configs.errors import UserError, first_line
from models.architecture import is_stacked
from models.weights import Index
from sharding import hosts

_CHUNK_BYTES = 64 * 2**20
_SECONDS_TO_SAVE = 24 * 3600  # Orbax would give up after 20 minutes; a hang is for the watchdog
CHUNK_FILE = re.compile(r"state/[^/]+/\d+(\.\d+)*")
"""In plain Zarr. Orbax's default format, OCDBT, has no such names."""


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


def by_path(tree: Any) -> dict[str, Any]:
    """A pytree's leaves, in its order, under slash-separated paths."""
    return {
        jax.tree_util.keystr(keys, simple=True, separator="/"): leaf for keys, leaf in jax.tree.leaves_with_path(tree)
    }


class ArrayWriter:
    """With several hosts, each writes its own shards to a folder of its own, as plain Zarr with a file a chunk.

    The union of those folders is the checkpoint. Orbax's joint save would need a file system that it can write to.
    """

    def __init__(self, name: str) -> None:
        _silence_echoes_of_failures()
        # Weights hardly compress, and compressing them would take cores from the data pipeline.
        if hosts.count() == 1:
            self._orbax = ocp.AsyncCheckpointer(
                ocp.PyTreeCheckpointHandler(use_compression=False), timeout_secs=_SECONDS_TO_SAVE
            )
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
        # Orbax signals a folder made in the background under a key that all hosts share. One host would take
        # another's signal for its own, or delete the signal that another is waiting for.
        options = ocp.options.AsyncOptions(timeout_secs=_SECONDS_TO_SAVE, create_directories_asynchronously=False)
        self._orbax = ocp.AsyncCheckpointer(handler, async_options=options, multiprocessing_options=alone)

    def start(self, folder: Path, items: Mapping[str, Any]) -> None:
        """Copy the arrays off the devices, and go on writing them in the background."""
        arrays = {path: array for path, array in by_path(items).items() if array.size}
        options = {path: _chunking(path, array) for path, array in arrays.items()}
        self._orbax.save(folder, args=ocp.args.PyTreeSave(unflatten_dict(arrays, "/"), unflatten_dict(options, "/")))

    def finish(self) -> None:
        self._orbax.wait_until_finished()


def _chunking(path: str, array: jax.Array) -> ocp.SaveArgs:
    """A stack is stored a layer a chunk, so that an export can read one layer without the others."""
    if is_stacked(path.partition("/")[2]):
        return ocp.SaveArgs(chunk_byte_size=max(2**20, min(_CHUNK_BYTES, array.nbytes // len(array))), shard_axes=(0,))
    return ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES)


class OrbaxArrays:
    """One item (`params`, `optimizer` or `reference`) of an Orbax folder.

    Read through TensorStore, Orbax's storage layer: Orbax itself restores only whole arrays.
    `fetch` gets the chunk files that a read is about to need.
    """

    def __init__(self, folder: Path, item: str, fetch: Callable[[list[str]], object] | None = None) -> None:
        self._folder, self._item, self._fetch = folder, item, fetch
        try:
            tree = ocp.PyTreeCheckpointHandler().metadata(folder)
            stored = {path: leaf for path, leaf in by_path(tree.tree).items() if path.startswith(f"{item}/")}
            self._stores = {
                path.removeprefix(f"{item}/"): self._open(leaf.name, tree.use_zarr3) for path, leaf in stored.items()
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

    def _chunk_files(self, path: str, index: Index) -> Iterator[str]:
        part, name = self._stores[path][index], f"{self._item}/{path}".replace("/", ".")
        bounds = zip(
            part.domain.inclusive_min, part.domain.exclusive_max, part.chunk_layout.read_chunk.shape or (), strict=True
        )
        for cell in itertools.product(*(range(first // size, -(-end // size)) for first, end, size in bounds)):
            yield f"state/{name}/{'.'.join(map(str, cell)) or 0}"

    def _open(self, name: str, zarr3: bool) -> Any:
        store: dict[str, Any] = {"driver": "file", "path": f"{self._folder}/{name}/"}
        if (self._folder / "manifest.ocdbt").exists():
            store = {"driver": "ocdbt", "base": store | {"path": f"{self._folder}/"}, "path": f"{name}/"}
        spec = {"driver": "zarr3" if zarr3 else "zarr", "kvstore": store, "fill_missing_data_reads": False}
        return tensorstore.open(spec, read=True).result()

    def _damaged(self, error: Exception) -> UserError:
        return UserError(f"Cannot read the arrays in {self._folder}: {first_line(error)}. Choose another step.")
