"""Which host writes which shard into which file. Every host works this out alike, from the shapes alone."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from models.hf.safetensors_header import byte_size, encode_header
from models.hf.writer import fill_files
from models.pieces import Box, box_of, shape_of
from trainers.storage.checkpoints.arrays import STATE

FILE_BYTES = 2 * 10**9


class Shard(NamedTuple):
    """The elements `box` of the array at `path`, all of which `device` holds."""

    path: str
    box: Box
    dtype: Any
    device: Any

    @property
    def name(self) -> str:
        return f"{self.path}[{','.join(f'{axis.start}:{axis.stop}' for axis in self.box)}]"

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape_of(self.box), self.dtype)


class ShardFile(NamedTuple):
    host: int
    shards: list[Shard]

    def header(self) -> bytes:
        return encode_header({shard.name: shard.type for shard in self.shards})

    def places(self) -> list[dict[str, Any]]:
        """Its shards as the index lists them."""
        places, offset = [], len(self.header())
        for shard in self.shards:
            places.append({"path": shard.path, "bounds": [[a.start, a.stop] for a in shard.box], "offset": offset})
            offset += byte_size(shard.type)
        return places


def plan_files(item: str, arrays: Mapping[str, Any]) -> dict[str, ShardFile]:
    """By name within the checkpoint. Of the hosts that hold a shard, the one with the least to write takes it."""
    by_host, load = dict[int, list[Shard]](), Counter[int]()
    for path, array in arrays.items():
        holders: dict[Box, list[Any]] = {}
        for device, index in array.sharding.devices_indices_map(array.shape).items():
            holders.setdefault(box_of(index, array.shape), []).append(device)
        for box, devices in holders.items() if array.size else ():
            for shard in _cut(Shard(path, box, array.dtype, None)):
                device = min(devices, key=lambda device: (load[device.process_index], device.id))
                by_host.setdefault(device.process_index, []).append(shard._replace(device=device))
                load[device.process_index] += byte_size(shard.type)
    return {
        f"{STATE}/{item}-{host:05d}-{number}.safetensors": ShardFile(host, group)
        for host, shards in sorted(by_host.items())
        for number, group in enumerate(fill_files(shards, lambda shard: byte_size(shard.type), FILE_BYTES))
    }


def _cut(shard: Shard) -> list[Shard]:
    """Along its first axis, if it is larger than a file."""
    if (size := byte_size(shard.type)) <= FILE_BYTES:
        return [shard]
    rows, *rest = shard.box
    count = max(1, FILE_BYTES * len(rows) // size)
    return [shard._replace(box=(rows[first : first + count], *rest)) for first in range(0, len(rows), count)]
