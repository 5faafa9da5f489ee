"""NF4 and int8 as their definitions read, a block at a time, on Hugging Face's `[out, in]` tensors."""

import math
import shutil

import numpy as np
from safetensors.numpy import load_file, save_file
from scipy.stats import norm

# The paper's outermost quantile: halfway between those that 15 and 16 equal bins would have.
_EDGE = 1 - (1 / 30 + 1 / 32) / 2
_QUANTILES = np.array([*-norm.ppf(np.linspace(_EDGE, 0.5, 8)[:-1]), *norm.ppf(np.linspace(0.5, _EDGE, 9))])
LEVELS = {"nf4": _QUANTILES / _QUANTILES.max(), "int8": np.arange(-127, 128) / 127}


def nearest_levels(tensor, codec):
    """For each block of a row's inputs, the numbers of its weights' levels, and its largest magnitude."""
    blocks = tensor.astype(np.float64).reshape(-1, math.gcd(tensor.shape[-1], 64))
    peaks = np.abs(blocks).max(axis=1, keepdims=True)
    return np.abs((blocks / np.maximum(peaks, 1e-300))[..., None] - LEVELS[codec]).argmin(axis=-1), peaks


def rounded(tensor, codec):
    numbers, peaks = nearest_levels(tensor, codec)
    return (LEVELS[codec][numbers] * peaks).reshape(tensor.shape).astype(np.float32)


def write_widened_copy(model, folder, codec):
    """Every matrix in a layer is a projection."""
    tensors = load_file(shutil.copytree(model, folder) / "model.safetensors")
    kernels = {name: rounded(each, codec) for name, each in tensors.items() if ".layers." in name and each.ndim == 2}
    save_file(tensors | kernels, folder / "model.safetensors", {"format": "pt"})
    return folder
