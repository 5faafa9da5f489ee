"""The header of a safetensors file: a length, then JSON that says where each tensor's bytes are.

The `safetensors` library is not used, since it reads only local files and writes only what is all in memory.
"""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from horizonlm_base.errors import UserError, first_line
from horizonlm_base.limits import check_json_values, check_size, parse_json
from horizonlm_base.location import in_parallel
from models.pieces import RangedFile
from models.weights import byte_size

FLOATS: dict[str, Any] = {"F32": jnp.float32, "BF16": jnp.bfloat16, "F16": jnp.float16}
FLOATS_BY_NAME = {np.dtype(dtype).name: dtype for dtype in FLOATS.values()}
_INTEGERS = {f"{sign[0].upper()}{bits}": f"{sign}{bits}" for sign in ("int", "uint") for bits in (8, 16, 32, 64)}
_CODES = {np.dtype(dtype): code for code, dtype in (FLOATS | _INTEGERS | {"F64": "float64", "BOOL": "bool"}).items()}
_ITEM_BYTES = {code: dtype.itemsize for dtype, code in _CODES.items()} | {"F8_E4M3": 1, "F8_E8M0": 1}
_MOST_AXES = 32


class SizedFile(RangedFile, Protocol):
    def size(self) -> int: ...


class StoredTensor(NamedTuple):
    file: RangedFile
    offset: int
    shape: tuple[int, ...]
    code: str

    def read(self) -> np.ndarray:
        """Reads the whole tensor, in its stored type."""
        array = self.type
        content = self.file.read_range(self.offset, self.offset + byte_size(array)) if array.size else b""
        return np.frombuffer(content, array.dtype).reshape(self.shape)

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        if (dtype := next((dtype for dtype, code in _CODES.items() if code == self.code), None)) is None:
            raise UserError(f"{self.file} has a tensor of type {self.code}. Use weights that are not quantised.")
        return jax.ShapeDtypeStruct(self.shape, dtype)


def code_of(dtype: Any) -> str:
    return _CODES[np.dtype(dtype)]


def encode_header(tensors: Mapping[str, jax.ShapeDtypeStruct]) -> bytes:
    """Returns the header of a file in which the tensors' bytes follow in this order."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + byte_size(tensor)
        header[name] = {"dtype": code_of(tensor.dtype), "shape": tensor.shape, "data_offsets": [start, end]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    return len(encoded).to_bytes(8, "little") + encoded


def raw_bytes(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def read_header(file: SizedFile) -> dict[str, StoredTensor]:
    return read_headers([file])


def read_headers(files: Sequence[SizedFile]) -> dict[str, StoredTensor]:
    """Lists the tensors of all of a model's files. The size limits hold for their headers together."""
    extents = dict(zip(files, in_parallel(_extent, files), strict=True))
    subject = f"The header of {files[0]}" + ", with those of the other files," * (len(files) > 1) if files else ""
    check_size(sum(body for body, _ in extents.values()), subject)
    headers = in_parallel(lambda file: bytes(file.read_range(8, extents[file][0])), files)
    check_json_values(b"".join(headers), subject)
    tensors: dict[str, StoredTensor] = {}
    for file, header in zip(files, headers, strict=True):
        try:
            tensors |= _tensors(file, parse_json(header, f"The header of {file}"), *extents[file])
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise _damaged(file, first_line(error)) from error
    return tensors


def _extent(file: SizedFile) -> tuple[int, int]:
    """Returns the offsets at which the file's tensor data begins and ends."""
    size = file.size()
    if size < 8 or (body := 8 + int.from_bytes(file.read_range(0, 8), "little")) > size:
        raise _damaged(file, "it does not begin like a safetensors file")
    return body, size


def _tensors(file: RangedFile, header: dict[str, Any], body: int, size: int) -> dict[str, StoredTensor]:
    header.pop("__metadata__", None)
    tensors, end = {}, 0
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        (start, stop), each, shape = entry["data_offsets"], _ITEM_BYTES.get(entry["dtype"]), tuple(entry["shape"])
        if len(shape) > _MOST_AXES or not all(type(axis) is int and 0 <= axis < 2**63 for axis in shape):
            raise ValueError(f"the shape of {name} is not a list of sizes, within the limit of {_MOST_AXES} axes")
        if start != end or (each and stop - start != math.prod(shape) * each):
            raise ValueError(f"the bytes of {name} do not fit its shape")
        tensors[name], end = StoredTensor(file, body + start, shape, entry["dtype"]), stop
    if body + end != size:
        raise ValueError(f"it has {size:,} bytes, not {body + end:,}")
    return tensors


def _damaged(file: RangedFile, problem: str) -> UserError:
    return UserError(f"{file} is damaged ({problem}). Restore or download it again.")
