"""Widening the quantised tensors of a model's files as they are read: FP8, MXFP4 and bitsandbytes' 4 bits.

Each weight is the level of its code times the scale of its block. A widened tensor acts as a file that holds those
products, so whatever reads a plain tensor by byte range reads it too.
"""

import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from pydantic import BaseModel, PositiveInt, ValidationError

from horizonlm_base.errors import UserError
from horizonlm_base.location import in_parallel
from models.hf.safetensors_header import FLOATS, FLOATS_BY_NAME, StoredTensor, code_of, raw_bytes
from models.hf.schemes import Scheme
from models.pieces import Piece
from models.quantization import E2M1_LEVELS, MX_BLOCK, NF4_LEVELS, exponents_of, scale_type

_WEIGHTS_AT_ONCE = 2**16  # Their float32 products fit in a core's cache.
_LARGEST_STATE = 2**12
_FP8_SCALES = "_scale_inv", "_scale"
_STATE = re.compile(r"(.+)\.quant_state\.bitsandbytes__(nf4|fp4)")
_ACTIVATION_SCALE = re.compile(r".*([._]activation|\.(input|output|q|k|v|kv|prob))_scale")
_WEIGHT_SCALE = re.compile(r".*((\.weight|_proj)_scale(_inv|s)?|\.(nested_)?(absmax|quant_map))")

_BYTES = np.arange(256, dtype=np.uint8)
_E8M0 = _BYTES.view(jnp.float8_e8m0fnu).astype(np.float32)
_FP4 = np.outer([1, -1], [0, 1 / 16, 8, 12, 4, 6, 2, 3]).astype(np.float32).ravel() / 12
_HIGH_FIRST = np.stack([_BYTES >> 4, _BYTES & 15], axis=1)
_LEVELS = {
    "e4m3": _BYTES[:, None].view(jnp.float8_e4m3fn).astype(np.float32),
    "mxfp4": E2M1_LEVELS[_HIGH_FIRST[:, ::-1]],
    "nf4": NF4_LEVELS[_HIGH_FIRST],
    "fp4": _FP4[_HIGH_FIRST],
}
"""For each codec, the levels of the one or two weights that each byte stands for."""


@dataclass(frozen=True)
class Widened:
    """The bytes of a quantised tensor's weights in `dtype`. They are widened in whole rows of `width` weights."""

    label: str
    codes: StoredTensor
    codec: str
    shape: tuple[int, ...]
    width: int
    block: int
    """This many weights in a row share a scale."""
    scales: Callable[[range], np.ndarray]
    """Reads the scales of some rows, as `[rows, blocks]` in float32."""
    dtype: Any
    first_dtype: Any = np.float32
    """The products are rounded to this type first."""

    def read_range(self, start: int, stop: int) -> memoryview:
        row_bytes = self.width * np.dtype(self.dtype).itemsize
        rows, levels = range(start // row_bytes, -(-stop // row_bytes)), _LEVELS[self.codec]
        codes, scales = self._read_codes(rows), self.read_scales(rows)
        weights, step = np.empty((len(rows), self.width), self.dtype), max(1, _WEIGHTS_AT_ONCE // self.width)
        for part in (slice(first, first + step) for first in range(0, len(rows), step)):
            values = levels.take(codes[part], axis=0).reshape(-1, self.width)
            values *= scales[part].repeat(min(self.block, self.width), axis=1)[:, : self.width]
            weights[part] = values.astype(self.first_dtype, copy=False)
        return raw_bytes(weights)[start - rows.start * row_bytes : stop - rows.start * row_bytes]

    def read_scales(self, rows: range) -> np.ndarray:
        if not np.isfinite(scales := self.scales(rows)).all():
            raise UserError(f"{self.label} has a scale that is not finite. Restore or download the model again.")
        return scales

    def _read_codes(self, rows: range) -> np.ndarray:
        each = _LEVELS[self.codec].shape[1]
        row_bytes, size = self.width // each, -(-math.prod(self.shape) // each)
        codes = _read(self.codes, rows.start * row_bytes, min(rows.stop * row_bytes, size), np.uint8)
        missing = len(rows) * row_bytes - len(codes)  # The last of bitsandbytes' blocks may be short.
        return (np.pad(codes, (0, missing)) if missing else codes).reshape(-1, row_bytes)


@dataclass(frozen=True)
class _FinerScales:
    """The bytes of a 4-bit tensor's scales as QLoRA holds them, repeated to give one for each `block` weights."""

    tensor: Widened
    block: int

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(scale_type(self.tensor.codec))

    def read_range(self, start: int, stop: int) -> memoryview:
        size = self.dtype.itemsize
        rows = np.arange(start // size, stop // size) // (self.tensor.block // self.block)
        scales = self.tensor.read_scales(range(rows[0], rows[-1] + 1))[rows - rows[0]]
        return raw_bytes(exponents_of(scales) if self.dtype == np.uint8 else scales)


def code_pieces(piece: Piece, codec: str, block: int) -> tuple[Piece, Piece] | None:
    """For a piece of a kernel that is stored in `codec`, returns the pieces of its codes and of its scales."""
    if not isinstance(tensor := piece.file, Widened) or tensor.codec != codec or tensor.block % block:
        return None
    *leading, inputs, outputs = piece.box

    def piece_of(file: Any, offset: int, weights: int, dtype: Any) -> Piece:
        """Each of the new piece's elements stands for `weights` inputs."""
        old, new = weights * np.dtype(piece.dtype).itemsize, np.dtype(dtype).itemsize
        box = *leading, range(len(inputs) // weights), outputs
        strides = *piece.strides[:-2], new, piece.strides[-1] // old * new
        return Piece(file, offset + piece.offset // old * new, box, strides, dtype)

    codes = piece_of(tensor.codes.file, tensor.codes.offset, 2, np.uint8)
    return codes, piece_of(scales := _FinerScales(tensor, block), 0, block, scales.dtype)


def widen(stored: dict[str, StoredTensor], scheme: Scheme, folder: object) -> dict[str, StoredTensor]:
    """Returns the tensors that plain files of the same model would hold. No code and no scale is left among them."""
    embeddings = (each.code for name, each in stored.items() if name.endswith("embed_tokens.weight"))
    files = _Files(dict(stored), folder, scheme.dtype or FLOATS.get(next(embeddings, ""), jnp.bfloat16))
    if scheme.name == "FP8":
        found = {name: _fp8(files, name, scheme) for name, each in stored.items() if each.code == "F8_E4M3"}
    elif scheme.name == "MXFP4":
        names = (name.removesuffix("_blocks") for name in stored if name.endswith("_proj_blocks"))
        found = {name: _mxfp4(files, name) for name in names}
    else:
        states = {state[1]: name for name in stored if (state := _STATE.fullmatch(name))}
        found = dict(
            zip(states, in_parallel(lambda name: _bitsandbytes(files, name, states[name]), states), strict=True)
        )
    plain = {name: each for name, each in files.left.items() if not _ACTIVATION_SCALE.fullmatch(name)}
    for name, each in plain.items():
        if each.code.startswith("F8") and not _WEIGHT_SCALE.fullmatch(name):
            raise files.damaged(f"{name} is of type {each.code}, which is not read with {scheme.name}")
    if stray := next(filter(_WEIGHT_SCALE.fullmatch, plain), None):
        raise files.damaged(f"{stray} belongs to no tensor in {scheme.name}")
    return plain | {name: StoredTensor(each, 0, each.shape, code_of(each.dtype)) for name, each in found.items()}


@dataclass(frozen=True)
class _Files:
    """A folder's tensors, from which each quantised one takes its parts."""

    left: dict[str, StoredTensor]
    folder: object
    dtype: Any

    def take(self, name: str, codes: Any, size: int | None = None) -> StoredTensor:
        if (found := self.left.pop(name, None)) is None:
            raise self.damaged(f"{name} is missing")
        if found.code not in codes:
            raise self.damaged(f"{name} is of type {found.code}, not {' or '.join(codes)}")
        if size not in (None, math.prod(found.shape)):
            raise self.damaged(f"{name} has {math.prod(found.shape):,} values, not {size:,}")
        return found

    def damaged(self, problem: str) -> UserError:
        return UserError(
            f"The quantised weights of {self.folder} cannot be widened: {problem}. Download them again, or take the "
            "model that they were made from."
        )


def _fp8(files: _Files, name: str, scheme: Scheme) -> Widened:
    """A byte for each weight, and a grid of scales over each matrix. The last blocks of a grid may be short."""
    scale_name = next((name + each for each in _FP8_SCALES if name + each in files.left), name + _FP8_SCALES[0])
    codes, scales = files.take(name, ["F8_E4M3"]), files.take(scale_name, [*FLOATS, "F8_E8M0", "U8"])
    if len(codes.shape) < 2 or not all(codes.shape):
        raise files.damaged(f"{name} is no matrix")
    *experts, outputs, inputs = codes.shape
    blocks = [*scheme.blocks, (1, inputs), (outputs, inputs), *[(-(-outputs // 2), inputs)] * len(experts)]
    grids = [(*experts, -(-outputs // tall), -(-inputs // wide)) for tall, wide in blocks]
    grid = (*scales.shape, 1, 1)[: len(codes.shape)] if len(scales.shape) < len(codes.shape) else scales.shape
    if grid not in grids:
        raise files.damaged(f"{scale_name} should be {grids[0]}, but it is {scales.shape}")
    (tall, wide), (down, across) = blocks[grids.index(grid)], grid[-2:]

    def read_scales(rows: range) -> np.ndarray:
        expert, row = np.divmod(np.arange(rows.start, rows.stop), outputs)
        own = expert * down + row // tall
        return _read_scales(scales, own[0] * across, (own[-1] + 1) * across).reshape(-1, across)[own - own[0]]

    return Widened(f"{name} in {files.folder}", codes, "e4m3", codes.shape, inputs, wide, read_scales, files.dtype)


def _mxfp4(files: _Files, name: str) -> Widened:
    """Each 32 inputs are 16 bytes of codes, and have a power of two as their scale."""
    codes, scales = files.take(f"{name}_blocks", ["U8"]), files.take(f"{name}_scales", ["U8", "F8_E8M0"])
    if not scales.shape or codes.shape != (*scales.shape, MX_BLOCK // 2):
        raise files.damaged(f"{name}_scales is {scales.shape}, which does not fit {name}_blocks, {codes.shape}")

    def read_scales(rows: range) -> np.ndarray:
        return _read_scales(scales, rows.start, rows.stop)[:, None]

    label, shape = f"{name} in {files.folder}", (*scales.shape[:-1], scales.shape[-1] * MX_BLOCK)
    return Widened(label, codes, "mxfp4", shape, MX_BLOCK, MX_BLOCK, read_scales, files.dtype)


class _State(BaseModel):
    """The JSON that bitsandbytes stores beside each tensor."""

    quant_type: Literal["nf4", "fp4"]
    blocksize: Literal[32, 64, 128, 256, 512, 1024, 2048, 4096]
    dtype: Literal["float32", "bfloat16", "float16"]
    shape: tuple[PositiveInt, ...]
    nested_blocksize: PositiveInt | None = None
    nested_offset: float = 0.0


def _bitsandbytes(files: _Files, name: str, state_name: str) -> Widened:
    """The flattened tensor is cut into blocks. Nested scales are 8-bit codes themselves, around a common offset."""
    text = files.take(state_name, ["U8"])
    try:
        state = _State.model_validate_json(_read(text, 0, min(math.prod(text.shape), _LARGEST_STATE), "u1").tobytes())
    except ValidationError as error:
        problem = error.errors()[0]
        raise files.damaged(
            f"{state_name} is damaged ({' '.join(map(str, (*problem['loc'], problem['msg'])))})"
        ) from error
    size, block, nested = math.prod(state.shape), state.blocksize, state.nested_blocksize
    codes, blocks = files.take(name, ["U8", "I8", *FLOATS]), -(-size // block)  # The codes' bytes may pose as floats.
    if (found := math.prod(codes.shape) * codes.type.dtype.itemsize) != -(-size // 2):
        raise files.damaged(f"{name} has {found:,} bytes, which are not the codes of {state.shape} weights")
    files.left.pop(f"{name}.quant_map", None)  # bitsandbytes too takes the levels from `quant_type`.
    scales = files.take(f"{name}.absmax", ["U8"] if nested else FLOATS, blocks)
    if nested:
        levels = functools.cache(files.take(f"{name}.nested_quant_map", ["F32"], 256).read)
        outer = functools.cache(files.take(f"{name}.nested_absmax", ["F32"], -(-blocks // nested)).read)

    def read_scales(rows: range) -> np.ndarray:
        if not nested:
            return _read_scales(scales, rows.start, rows.stop)[:, None]
        inner = levels().take(_read(scales, rows.start, rows.stop, np.uint8))
        return (inner * outer().take(np.arange(rows.start, rows.stop) // nested) + state.nested_offset)[:, None]

    label, first_dtype = f"{name} in {files.folder}", FLOATS_BY_NAME[state.dtype]
    return Widened(label, codes, state.quant_type, state.shape, block, block, read_scales, files.dtype, first_dtype)


def _read(tensor: StoredTensor, start: int, stop: int, dtype: Any) -> np.ndarray:
    """Reads the elements from `start` to `stop` of a flattened tensor, taking them to be of `dtype`."""
    size = np.dtype(dtype).itemsize
    return np.frombuffer(
        tensor.file.read_range(tensor.offset + int(start) * size, tensor.offset + int(stop) * size), dtype
    )


def _read_scales(tensor: StoredTensor, start: int, stop: int) -> np.ndarray:
    """A scale of one byte is a power of two."""
    if tensor.code in FLOATS:
        return _read(tensor, start, stop, FLOATS[tensor.code]).astype(np.float32)
    return _E8M0[_read(tensor, start, stop, np.uint8)]
