"""Serialising a GGUF file as a stream of bytes, a few rows of a tensor at a time, so that memory stays bounded."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType, LlamaFileType

from horizonlm_base.errors import UserError
from models.gguf.families import Keys
from models.gguf.tensors import Tensor

TYPES = {
    "float32": (Type.F32, LlamaFileType.ALL_F32),
    "bfloat16": (Type.BF16, LlamaFileType.MOSTLY_BF16),
    "float16": (Type.F16, LlamaFileType.MOSTLY_F16),
    "q8_0": (Type.Q8_0, LlamaFileType.MOSTLY_Q8_0),
    "q4_0": (Type.Q4_0, LlamaFileType.MOSTLY_Q4_0),
}
QUANTISED = ("q8_0", "q4_0")


def file_content(architecture: str, keys: Keys, tensors: Sequence[Tensor], dtype: str) -> Iterator[bytes]:
    matrix_type, file_type = TYPES[dtype]
    types = [_type_of(tensor, matrix_type) for tensor in tensors]
    general = {"general.file_type": int(file_type), "general.quantization_version": gguf.GGML_QUANT_VERSION}
    yield (header := _header(architecture, general | keys, tensors, types))
    yield _padding(len(header))
    for tensor, stored_type in zip(tensors, types, strict=True):
        # The blocks of a quantised matrix have their scales in float16.
        largest = np.finfo(np.float32 if stored_type in (Type.F32, Type.BF16) else np.float16).max
        for block in tensor.blocks():
            if not np.abs(block).max() <= largest:
                raise UserError(f"{tensor.name} is not finite in {dtype}. Export an earlier step, or in float32.")
            yield gguf.quantize(block, stored_type).tobytes()
        yield _padding(_byte_size(tensor, stored_type))


def _type_of(tensor: Tensor, matrix_type: Type) -> Type:
    if tensor.role == "constant":
        return Type.F32
    if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[matrix_type][0]:  # Its rows are not whole quantisation blocks.
        return Type.F16
    # The embedding may be the head too, which loses most from 4 bits.
    return Type.Q8_0 if matrix_type == Type.Q4_0 and tensor.role in ("embedding", "head") else matrix_type


def _header(architecture: str, keys: Keys, tensors: Sequence[Tensor], types: Sequence[Type]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:  # The library writes only to a local file.
        writer = gguf.GGUFWriter(file := Path(folder, "header"), architecture)
        for key, value in keys.items():
            writer.add_key_value(
                key, value, GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
            )
        for tensor, stored_type in zip(tensors, types, strict=True):
            writer.add_tensor_info(
                tensor.name, tensor.shape, np.dtype(np.float32), _byte_size(tensor, stored_type), stored_type
            )
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        finally:
            writer.close()
        return file.read_bytes()


def _byte_size(tensor: Tensor, stored_type: Type) -> int:
    return math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, stored_type))


def _padding(size: int) -> bytes:
    return bytes(-size % gguf.GGUF_DEFAULT_ALIGNMENT)
