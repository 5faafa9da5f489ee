"""Reading the arrays of an Orbax checkpoint a slice at a time, so that any mesh can load them with little memory.

Orbax's own `restore` holds a whole shard on the host twice. So slices are read through its storage layer, TensorStore.
"""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator

import jax
import numpy as np
import tensorstore

from horizonlm_base.limits import parse_json
from horizonlm_base.location import Location
from horizonlm_store.checkpoints.orbax_adapter import OrbaxFolder
from models.pieces import box_of
from models.weights import Index

_CHUNKS_AT_A_TIME = 8
_DAMAGE = re.compile(r"^(DATA_LOSS|NOT_FOUND|OUT_OF_RANGE|FAILED_PRECONDITION|INVALID_ARGUMENT)|Error decoding")
"""Matches TensorStore's errors for stored bytes that are wrong or missing, and not those for storage out of reach."""


class OrbaxArrays:
    """The arrays under the key `item` of an Orbax tree, by their slash-separated paths.

    `listing` is the content of the tree's `_METADATA`, and `damaged` makes the error for a finding.
    """

    def __init__(self, folder: Location, listing: bytes, item: str, damaged: Callable[[str], Exception]) -> None:
        self._folder, self._item, self._damaged = OrbaxFolder(folder), item, damaged
        try:
            tree = parse_json(listing, folder / "_METADATA")
            leaves = [leaf for leaf in tree["tree_metadata"].values() if not leaf["value_metadata"]["skip_deserialize"]]
            paths = sorted([str(key["key"]) for key in leaf["key_metadata"]] for leaf in leaves)
        except (ValueError, KeyError) as error:
            raise damaged("its _METADATA does not list arrays") from error
        layout = tree.get("use_zarr3", False), "manifest.ocdbt" in folder.children()
        names = {"/".join(keys[1:]): ".".join(keys) for keys in paths if keys[0] == item}
        with self._reading(item):
            opening = {path: self._folder.open_array(name, *layout) for path, name in names.items()}
            self._stores = {path: future.result() for path, future in opening.items()}
        self.types = {path: jax.ShapeDtypeStruct(s.shape, s.dtype.numpy_dtype) for path, s in self._stores.items()}
        self.outer_axes: dict[str, int] = {}

    def read(self, path: str, index: Index) -> np.ndarray:
        return self._read_together(path, [index])[0]

    def verify(self, share: slice) -> None:
        """Read this host's `share` of each array's chunks, which checks their checksums."""
        for path in self._stores:
            own = list(self.chunks(path, ()).values())[share]
            for first in range(0, len(own), _CHUNKS_AT_A_TIME):
                self._read_together(path, own[first : first + _CHUNKS_AT_A_TIME])

    def chunks(self, path: str, index: Index) -> dict[tuple[int, ...], Index]:
        """Find the stored chunks that a slice touches, by their position in the array's grid of chunks."""
        store = self._stores[path]
        domain, shape = self._slice(path, index).domain, store.chunk_layout.read_chunk.shape or ()
        bounds = zip(domain.inclusive_min, domain.exclusive_max, shape, strict=True)
        return {
            cell: tuple(
                slice(n * size, min((n + 1) * size, end)) for n, size, end in zip(cell, shape, store.shape, strict=True)
            )
            for cell in itertools.product(*(range(first // size, -(-end // size)) for first, end, size in bounds))
        }

    def _read_together(self, path: str, indexes: list[Index]) -> list[np.ndarray]:
        parts = [self._slice(path, index)[tensorstore.d[:].translate_to[0]] for index in indexes]
        # Memory that TensorStore's threads allocate stays with them when it is freed, so the results are made here.
        results = [np.empty(part.shape, self.types[path].dtype) for part in parts]
        with self._reading(f"{self._item}/{path}"):
            copies = [
                tensorstore.array(each, copy=False).write(part) for each, part in zip(results, parts, strict=True)
            ]
            for copy in copies:
                copy.result()
        return results

    def _slice(self, path: str, index: Index) -> tensorstore.TensorStore:
        """Index as NumPy does. TensorStore would take a negative bound for a coordinate."""
        store = self._stores[path]
        return store[tuple(slice(axis.start, axis.stop) for axis in box_of(index, store.shape))]

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        with self._folder.errors():
            try:
                yield
            except ValueError as error:
                if not _DAMAGE.search(str(error)) or "http_response_code" in str(error):
                    raise
                raise self._damaged(f"{name} is incomplete or does not match its checksum") from error
