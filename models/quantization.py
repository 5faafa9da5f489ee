"""Blockwise int8, NF4 and MXFP4 quantisation of frozen kernels, for QLoRA.

A kernel `[…, in, out]` is cut along `in` into blocks. Each block has one scale, and each weight a code. A scale is
a float32, of which MXFP4 keeps only the byte of the exponent.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from horizonlm_base.errors import UserError
from configs.schema.model import Quantization
from models.parameters import Table, sibling_path

KERNEL, CODES, SCALES = "kernel", "kernel_codes", "kernel_scales"
BLOCK, MX_BLOCK, _SMALLEST_BLOCK = 64, 32, 8
_LARGEST_INT8 = 127
_NF4_BELOW = (-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036)
_NF4_ABOVE = (0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0)
NF4_LEVELS = np.array([*_NF4_BELOW, 0, *_NF4_ABOVE], np.float32)
"""NF4's levels are quantiles of a normal distribution, scaled into [-1, 1] (Dettmers et al., 2023)."""
E2M1_LEVELS = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).astype(np.float32).ravel()
_MANTISSA_BITS = 23

Quantized = tuple[np.ndarray, np.ndarray]
"""Codes and scales."""


def quantized_table(table: Table, codec: Quantization) -> Table:
    """Replaces the kernel of each projection in the layers, or in `mxfp4` of each expert, by its codes and scales."""
    if codec == "mxfp4" and not any("expert" in spec.axes for spec in table.values()):
        raise UserError("model.quantize=mxfp4 is for experts, and this model has none. Take nf4 or int8.")
    result: Table = {}
    for path, spec in table.items():
        if spec.role != "projection" or not spec.is_stacked or (codec == "mxfp4" and "expert" not in spec.axes):
            result[path] = spec
            continue
        *leading, inputs, outputs = spec.shape
        if (block := math.gcd(inputs, MX_BLOCK if codec == "mxfp4" else BLOCK)) < _SMALLEST_BLOCK:
            raise UserError(
                f"model.quantize cuts a kernel's inputs into blocks, and the {inputs} of {path} are no multiple of "
                f"{_SMALLEST_BLOCK}. Leave model.quantize out."
            )
        codes = (inputs, "int8") if codec == "int8" else (inputs // 2, "uint8")
        for name, (rows, dtype) in {CODES: codes, SCALES: (inputs // block, scale_type(codec))}.items():
            own = spec._replace(shape=(*leading, rows, outputs), role="quantized", dtype=dtype)
            result[sibling_path(path, name)] = own
    return result


def scale_type(codec: str) -> str:
    return "uint8" if codec == "mxfp4" else "float32"


def exponents_of(values: np.ndarray) -> np.ndarray:
    return (values.view(np.uint32) >> _MANTISSA_BITS).astype(np.uint8)


def _powers_of(exponents: Any) -> Any:
    return (exponents.astype(np.uint32) << _MANTISSA_BITS).view(np.float32)


def quantize(kernel: np.ndarray, codec: Quantization, block: int) -> Quantized:
    """Row `n` of 4-bit codes has rows `2n` and `2n + 1`. As in files, the first is high in NF4 and low in MXFP4."""
    *leading, _, outputs = kernel.shape
    blocks = np.array(kernel, np.float32).reshape(*leading, -1, block, outputs)
    peaks = np.abs(blocks).max(axis=-2)
    if codec == "mxfp4":  # The largest level lies between 2 ** 2 and 2 ** 3.
        exponents = np.maximum(exponents_of(peaks / 4), 1)
        codes = (
            (blocks / _powers_of(exponents)[..., None, :])
            .reshape(kernel.shape)
            .astype(jnp.float4_e2m1fn)
            .view(np.uint8)
        )
        return codes[..., 1::2, :] << 4 | codes[..., ::2, :], exponents
    with np.errstate(invalid="ignore"):  # A weight that is not finite shows in its scale.
        ratios = (blocks / np.where(peaks > 0, peaks, 1)[..., None, :]).reshape(kernel.shape)
        if codec == "int8":
            return np.rint(ratios * _LARGEST_INT8).astype(np.int8), peaks / _LARGEST_INT8
    nearest = np.zeros(kernel.shape, np.uint8)
    for midpoint in (NF4_LEVELS[1:] + NF4_LEVELS[:-1]) / 2:  # This is several times as fast as a search.
        nearest += (ratios > midpoint).view(np.uint8)
    return nearest[..., ::2, :] << 4 | nearest[..., 1::2, :], peaks


def dequantize(codes: Any, scales: Any) -> Any:
    """Returns the float32 kernel, from NumPy or JAX arrays. Their types and shapes tell the codec and the block."""
    *leading, blocks, outputs = scales.shape
    if codes.dtype == np.int8:
        values = codes.astype(np.float32)
    elif scales.dtype == np.uint8:
        values, scales = _levels_of(codes, (0, 4), E2M1_LEVELS), _powers_of(scales)
    else:
        values = _levels_of(codes, (4, 0), NF4_LEVELS)
    return (values.reshape(*leading, blocks, -1, outputs) * scales[..., None, :]).reshape(*leading, -1, outputs)


def _levels_of(codes: Any, shifts: tuple[int, int], levels: np.ndarray) -> Any:
    indices = (codes[..., None, :] >> np.array(shifts, np.uint8)[:, None]) & 15
    if isinstance(indices, np.ndarray):
        return levels[indices]
    # One select for each bit is elementwise, so it fuses on every platform. A look-up would be a gather.
    choices: list[Any] = list(levels)
    for bit in (1, 2, 4, 8):
        is_set = (indices & bit) > 0
        choices = [jnp.where(is_set, high, low) for low, high in zip(choices[::2], choices[1::2], strict=True)]
    return choices[0]
