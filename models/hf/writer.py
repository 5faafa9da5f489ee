"""Our parameters as sharded safetensors files, produced a tensor at a time."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import jax

from models.architecture import Architecture
from models.hf.names import FileTensor, list_file_tensors
from models.hf.reader import INDEX_FILE, SINGLE_FILE
from models.hf.safetensors_header import byte_size, encode_header, raw_bytes
from models.weights import StoredArrays

MAX_FILE_BYTES = 5 * 10**9
WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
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


def safetensors_files(
    weights: StoredArrays, architecture: Architecture, dtype: Any, max_file_bytes: int = MAX_FILE_BYTES
) -> dict[str, Content]:
    """By name. Nothing is read until a file's content is asked for."""

    def size(tensor: FileTensor) -> int:
        return byte_size(jax.ShapeDtypeStruct(tensor.shape, dtype))

    shards = fill_files(tensors := list_file_tensors(architecture), size, max_file_bytes)
    if len(shards) == 1:
        return {SINGLE_FILE: file_content(shards[0], weights, dtype)}
    files = {f"model-{number:05d}-of-{len(shards):05d}.safetensors": shard for number, shard in enumerate(shards, 1)}
    index = {
        "metadata": {"total_size": sum(map(size, tensors))},
        "weight_map": {tensor.name: name for name, shard in files.items() for tensor in shard},
    }
    contents = {name: file_content(shard, weights, dtype) for name, shard in files.items()}
    return contents | {INDEX_FILE: iter([json.dumps(index, indent=2).encode()])}


def file_content(tensors: list[FileTensor], weights: StoredArrays, dtype: Any) -> Content:
    yield encode_header({tensor.name: jax.ShapeDtypeStruct(tensor.shape, dtype) for tensor in tensors})
    for tensor in tensors:
        yield raw_bytes(tensor.read(weights).astype(dtype, order="C", copy=False))
