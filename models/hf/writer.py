"""Our parameters as sharded safetensors files, written a tensor at a time."""

import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from models.architecture import Architecture
from models.hf.names import FileTensor, list_file_tensors
from models.hf.reader import DTYPES, INDEX_FILE, SINGLE_FILE
from models.weights import StoredArrays

MAX_FILE_BYTES = 5 * 10**9
WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def write_safetensors(
    weights: StoredArrays, architecture: Architecture, folder: Path, dtype: Any, max_file_bytes: int = MAX_FILE_BYTES
) -> None:
    shards: list[list[FileTensor]] = []
    room = 0
    for tensor in list_file_tensors(architecture):
        if _size(tensor, dtype) > room:
            shards.append([])
            room = max_file_bytes
        shards[-1].append(tensor)
        room -= _size(tensor, dtype)
    if len(shards) == 1:
        write_file(folder / SINGLE_FILE, shards[0], weights, dtype)
        return
    files = {f"model-{number:05d}-of-{len(shards):05d}.safetensors": shard for number, shard in enumerate(shards, 1)}
    for name, shard in files.items():
        write_file(folder / name, shard, weights, dtype)
    index = {
        "metadata": {"total_size": sum(_size(tensor, dtype) for shard in shards for tensor in shard)},
        "weight_map": {tensor.name: name for name, shard in files.items() for tensor in shard},
    }
    (folder / INDEX_FILE).write_text(json.dumps(index, indent=2))


def _size(tensor: FileTensor, dtype: Any) -> int:
    return math.prod(tensor.shape) * np.dtype(dtype).itemsize


def write_file(file: Path, tensors: list[FileTensor], weights: StoredArrays, dtype: Any) -> None:
    # The library's writer needs all of a file's tensors in memory. The format is a length, a JSON header, the bytes.
    code = next(code for code, known in DTYPES.items() if np.dtype(known) == np.dtype(dtype))
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for tensor in tensors:
        start, end = end, end + _size(tensor, dtype)
        header[tensor.name] = {"dtype": code, "shape": tensor.shape, "data_offsets": [start, end]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with file.open("wb") as stream:
        stream.write(len(encoded).to_bytes(8, "little") + encoded)
        for tensor in tensors:
            stream.write(np.ascontiguousarray(tensor.read(weights), dtype).tobytes())
