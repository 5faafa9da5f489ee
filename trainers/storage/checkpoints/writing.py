"""Writing a checkpoint: each host streams its shards from memory to their place, and the leader commits.

It happens beside training, where no collective may run, so the hosts report to the leader through the folder itself.
"""

import itertools
import json
import time
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from horizonlm_base.parallel import in_parallel
from models.hf.safetensors_header import raw_bytes
from models.pieces import box_of, index_within
from models.weights import by_path
from sharding import hosts
from trainers.storage.checkpoints.arrays import Checksums, index_name
from trainers.storage.checkpoints.checkpoint import Checkpoint, Manifest
from trainers.storage.checkpoints.shards import plan_files
from trainers.storage.location import Location, locate

_LONGEST_PAUSE = 2.0
_Written = dict[str, dict[str, Any]]
"""Each file's `bytes`, `crc32` and `checksums`."""


class Snapshot:
    """This host's shards of one item, off the devices, so that training can go on."""

    def __init__(self, item: str, tree: Any) -> None:
        arrays = by_path(tree)
        self.item, self._files = item, plan_files(item, arrays)
        self.own_files = [name for name, file in self._files.items() if file.host == hosts.index()]
        self._types = {path: {"shape": a.shape, "dtype": a.dtype.name} for path, a in arrays.items() if a.size}
        self._written: dict[str, tuple[Location, dict[str, Any]]] = {}
        needed = {(shard.path, shard.device) for name in self.own_files for shard in self._files[name].shards}
        copies = {
            (path, shard.device): (box_of(shard.index, array.shape), _start_copy(shard.data))
            for path, array in arrays.items()
            for shard in array.addressable_shards
            if (path, shard.device) in needed
        }
        self._on_host = {key: (box, np.asarray(data)) for key, (box, data) in copies.items()}

    def store(self, name: str, folder: Location) -> dict[str, Any]:
        """Write one of this host's files. For a second checkpoint, the storage copies that of the first."""
        if name in self._written:
            self._written[name][0].link_to(folder / name)
            return self._written[name][1]
        file, checksums = self._files[name], Checksums()

        def content(shard: Any) -> memoryview:
            box, array = self._on_host[shard.path, shard.device]
            return raw_bytes(array[index_within(shard.box, box)])

        (folder / name).write_stream(checksums.passing(itertools.chain([file.header()], map(content, file.shards))))
        entry = {"bytes": checksums.bytes, "crc32": checksums.crc32, "checksums": checksums.as_text()}
        self._written[name] = folder / name, entry
        return entry

    def index(self, written: _Written) -> bytes:
        files = {
            name: {"bytes": written[name]["bytes"], "checksums": written[name]["checksums"], "shards": file.places()}
            for name, file in self._files.items()
        }
        return json.dumps({"arrays": self._types, "files": files}).encode()


def _start_copy(shard: jax.Array) -> jax.Array:
    # JAX keeps a host copy as long as its array, which for frozen weights is the whole run. This alias is short-lived.
    alias = jax.make_array_from_single_device_arrays(shard.shape, shard.sharding, [shard])
    alias.copy_to_host_async()
    return alias


def write_checkpoint(
    checkpoint: Checkpoint, snapshots: list[Snapshot], tokenizer_files: Path, metadata: dict[str, Any]
) -> None:
    """All hosts call this. Only the leader waits until the checkpoint is complete."""
    folder = checkpoint.location
    owners = {name: snapshot for snapshot in snapshots for name in snapshot.own_files}
    written = dict(in_parallel(lambda name: (name, owners[name].store(name, folder)), owners))
    if not hosts.is_leader():
        (folder / "parts" / str(hosts.index())).write(json.dumps(written).encode())
        return
    written |= _wait_for_reports(folder / "parts")
    small = {f"tokenizer/{name}": (tokenizer_files / name).read_bytes() for name in locate(tokenizer_files).files()}
    small |= {index_name(snapshot.item): snapshot.index(written) for snapshot in snapshots}
    in_parallel(lambda name: (folder / name).write(small[name]), small)
    checkpoint.commit(_manifest(written, small), metadata)


def _wait_for_reports(reports: Location) -> _Written:
    if not (others := set(map(str, range(1, hosts.count())))):
        return {}
    pause = 0.02
    while not others <= set(reports.children()):  # a dead host ends this process, and a stuck one the watchdog
        time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
    parts = in_parallel(lambda host: json.loads((reports / host).read() or b""), others)
    reports.remove()
    return {name: entry for part in parts for name, entry in part.items()}


def _manifest(written: _Written, small: Mapping[str, bytes]) -> Manifest:
    files = {name: {"bytes": entry["bytes"], "crc32": entry["crc32"]} for name, entry in written.items()}
    files |= {name: {"bytes": len(content), "crc32": zlib.crc32(content)} for name, content in small.items()}
    return dict(sorted(files.items()))
