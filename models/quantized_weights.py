"""Stored kernels seen as codes and scales, and the reverse. Both work on whole blocks, whatever slice is asked for."""

from typing import Any

import jax
import numpy as np

from horizonlm_base.parallel import in_parallel
from models.architecture import Architecture
from models.pieces import Box, box_of, shape_of
from models.quantization import CODES, KERNEL, SCALES, beside, quantize, widen
from models.weights import Index, StoredArrays

_WEIGHTS_AT_A_TIME = 2**18  # they stay in a core's cache


class QuantizedWeights:
    """One matrix at a time is read and quantised. What `stored` already holds as codes and scales passes through."""

    def __init__(self, stored: StoredArrays, architecture: Architecture) -> None:
        self._stored, self._architecture = stored, architecture
        kernels = [path for path in architecture.quantized_kernels if path in stored.types]
        new = {beside(path, name): path for path in kernels for name in (CODES, SCALES)}
        self.types = {path: array for path, array in stored.types.items() if path not in kernels} | {
            path: jax.ShapeDtypeStruct(spec.shape, spec.dtype)
            for path, spec in architecture.parameters.items()
            if path in new
        }
        axes = stored.outer_axes
        self.outer_axes = {**axes, **{path: axes[kernel] for path, kernel in new.items() if kernel in axes}}
        self._scales: dict[str, dict[Box, np.ndarray]] = {}
        """Those that came with the last kernel's codes. They are asked for next, and save reading it again."""

    def read(self, path: str, index: Index) -> np.ndarray:
        if path in self._stored.types:
            return self._stored.read(path, index)
        kernel, array = beside(path, KERNEL), self.types[path]
        *leading, rows, outputs = box = box_of(index, array.shape)
        blocks, within = _blocks_around(rows, array.shape[-2] // self.types[beside(path, SCALES)].shape[-2])
        known = self._scales.get(kernel, {})
        self._scales, result = {kernel: known}, np.empty(shape_of(box), array.dtype)
        for place in np.ndindex(*map(len, leading)):
            matrix = (*(axis[at : at + 1] for axis, at in zip(leading, place, strict=True)), blocks, outputs)
            if path.endswith(CODES):
                codes, known[matrix] = self._quantize(kernel, matrix)
                result[place] = codes[within]
            else:
                result[place] = known.pop(matrix) if matrix in known else self._quantize(kernel, matrix)[1]
        return result

    def _quantize(self, kernel: str, matrix: Box) -> tuple[np.ndarray, np.ndarray]:
        """`matrix` counts its inputs in blocks."""
        (*leading, blocks, outputs), codec = matrix, self._architecture.quantization
        assert codec is not None
        block = self._stored.types[kernel].shape[-2] // self.types[beside(kernel, SCALES)].shape[-2]
        index = *map(_slice, leading), _slice(blocks, block), _slice(outputs)
        weights = self._stored.read(kernel, index).reshape(-1, len(outputs))
        step = block * max(1, _WEIGHTS_AT_A_TIME // (block * len(outputs)))
        parts = in_parallel(lambda row: quantize(weights[row : row + step], codec, block), range(0, len(weights), step))
        codes, scales = map(np.concatenate, zip(*parts, strict=True))
        return codes, scales


class WidenedWeights:
    """The kernels that a quantised model multiplies by, where it computes in `dtype`."""

    def __init__(self, stored: StoredArrays, architecture: Architecture, dtype: Any) -> None:
        self._stored, self.outer_axes, specs = stored, stored.outer_axes, architecture.unquantized.parameters
        self.types = {path: array for path, array in stored.types.items() if path in specs} | {
            path: jax.ShapeDtypeStruct(specs[path].shape, dtype) for path in architecture.quantized_kernels
        }

    def read(self, path: str, index: Index) -> np.ndarray:
        if path in self._stored.types:
            return self._stored.read(path, index)
        array, count = self.types[path], self._stored.types[beside(path, SCALES)].shape[-2]
        *leading, inputs, outputs = box_of(index, array.shape)
        blocks, within = _blocks_around(inputs, array.shape[-2] // count)

        def part(name: str) -> np.ndarray:
            rows = _slice(blocks, self._stored.types[beside(path, name)].shape[-2] // count)
            return self._stored.read(beside(path, name), (*map(_slice, leading), rows, _slice(outputs)))

        return widen(part(CODES), part(SCALES))[..., within, :].astype(array.dtype, copy=False)


def _blocks_around(rows: range, size: int) -> tuple[range, slice]:
    """The blocks of `size` rows that hold `rows`, and where those are in them."""
    first = rows.start // size
    return range(first, -(-rows.stop // size)), slice(rows.start - first * size, rows.stop - first * size)


def _slice(axis: range, times: int = 1) -> slice:
    return slice(axis.start * times, axis.stop * times)
