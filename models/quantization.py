"""Blockwise int8 and NF4 quantisation of frozen kernels, for QLoRA.

A kernel `[…, in, out]` is cut along `in` into blocks. Each block has one float32 scale, and each weight a code.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from horizonlm_base.errors import UserError
from configs.schema.model import Quantization
from models.parameters import Table, sibling_path

KERNEL, CODES, SCALES = "kernel", "kernel_codes", "kernel_scales"
BLOCK, _SMALLEST_BLOCK = 64, 8
_LARGEST_INT8 = 127
_NF4_BELOW = (-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036)
_NF4_ABOVE = (0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0)
NF4_LEVELS = np.array([*_NF4_BELOW, 0, *_NF4_ABOVE], np.float32)
"""NF4's levels are quantiles of a normal distribution, scaled into [-1, 1] (Dettmers et al., 2023)."""


def quantized_table(table: Table, codec: Quantization) -> Table:
    """Replaces the kernel of each projection in the layers by its codes and scales."""
    result: Table = {}
    for path, spec in table.items():
        if spec.role != "projection" or not spec.is_stacked:
            result[path] = spec
            continue
        *leading, inputs, outputs = spec.shape
        if (block := math.gcd(inputs, BLOCK)) < _SMALLEST_BLOCK:
            raise UserError(
                f"model.quantize cuts a kernel's inputs into blocks, and the {inputs} of {path} are no multiple of "
                f"{_SMALLEST_BLOCK}. Leave model.quantize out."
            )
        codes = (inputs // 2, "uint8") if codec == "nf4" else (inputs, "int8")
        for name, (rows, dtype) in {CODES: codes, SCALES: (inputs // block, "float32")}.items():
            own = spec._replace(shape=(*leading, rows, outputs), role="quantized", dtype=dtype)
            result[sibling_path(path, name)] = own
    return result


def quantize(kernel: np.ndarray, codec: Quantization, block: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns codes and scales. In `nf4`, row `n` of the codes has row `2n` in its high bits and `2n + 1` below."""
    *leading, _, outputs = kernel.shape
    blocks = np.array(kernel, np.float32).reshape(*leading, -1, block, outputs)
    peaks = np.abs(blocks).max(axis=-2)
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
    else:
        values = _levels_of((codes[..., None, :] >> np.array([[4], [0]], np.uint8)) & 15)
    return (values.reshape(*leading, blocks, -1, outputs) * scales[..., None, :]).reshape(*leading, -1, outputs)


def _levels_of(indices: Any) -> Any:
    if isinstance(indices, np.ndarray):
        return NF4_LEVELS[indices]
    # One select for each bit is elementwise, so it fuses on every platform. A look-up would be a gather.
    choices: list[Any] = list(NF4_LEVELS)
    for bit in (1, 2, 4, 8):
        is_set = (indices & bit) > 0
        choices = [jnp.where(is_set, high, low) for low, high in zip(choices[::2], choices[1::2], strict=True)]
    return choices[0]
