"""Our parameters as sharded safetensors files, produced a tensor at a time."""

import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from models.architecture import Architecture
from models.hf.names import NAMINGS, FileTensor, Naming, list_file_tensors
from models.hf.reader import INDEX_FILE, SINGLE_FILE
from models.hf.safetensors_header import byte_size, encode_header, raw_bytes
from models.weights import StoredArrays

MAX_FILE_BYTES = 5 * 10**9
Content = Iterator[bytes | memoryview]
T = TypeVar("T")


def fill_files(tensors: Iterable[T], size: Callable[[T], int], max_file_bytes: int) -> list[list[T]]:
    """In their order. A tensor over the limit gets a file of its own."""
    files, room = list[list[T]](), 0
    for tensor in tensors:
        if size(tensor) > room:
            files.append([])
            room = max_file_bytes
        files[-1].append(tensor)
        room -= size(tensor)
    return files


class Entry(NamedTuple):
    """A tensor to write."""

    type: jax.ShapeDtypeStruct
    read: Callable[[], np.ndarray]


def entries_of(
    weights: StoredArrays, architecture: Architecture, dtype: Any, naming: Naming = NAMINGS[0]
) -> dict[str, Entry]:
    """By the names that the family's files have."""

    def entry(tensor: FileTensor) -> Entry:
        first = tensor.parts[0]
        own = jnp.promote_types(dtype, weights.types[first.path].dtype) if first.spec.is_precise else dtype
        return Entry(jax.ShapeDtypeStruct(tensor.shape, own), functools.partial(tensor.read, weights))

    return {tensor.name: entry(tensor) for tensor in list_file_tensors(architecture, naming)}


def safetensors_files(entries: Mapping[str, Entry], max_file_bytes: int = MAX_FILE_BYTES) -> dict[str, Content]:
    """By name. Nothing is read until a file's content is asked for."""

    def size(name: str) -> int:
        return byte_size(entries[name].type)

    shards = fill_files(entries, size, max_file_bytes)
    if len(shards) == 1:
        return {SINGLE_FILE: file_content(entries)}
    files = {f"model-{number:05d}-of-{len(shards):05d}.safetensors": shard for number, shard in enumerate(shards, 1)}
    index = {
        "metadata": {"total_size": sum(map(size, entries))},
        "weight_map": {tensor: name for name, shard in files.items() for tensor in shard},
    }
    contents = {name: file_content({tensor: entries[tensor] for tensor in shard}) for name, shard in files.items()}
    return contents | {INDEX_FILE: iter([json.dumps(index, indent=2).encode()])}


def file_content(entries: Mapping[str, Entry]) -> Content:
    yield encode_header({name: entry.type for name, entry in entries.items()})
    for entry in entries.values():
        yield raw_bytes(entry.read().astype(entry.type.dtype, order="C", copy=False))
