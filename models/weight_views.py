"""Views that convert stored weights as they are read: extended, with LoRA merged, quantised or dequantised."""

import functools
import zlib
from typing import Any

import jax
import numpy as np

from horizonlm_base.location import in_parallel
from models.architecture import Architecture
from models.dora import column_norms, gains
from models.parameters import EMBEDDING, HEAD, LORA_A, LORA_B, MAGNITUDE, NORMAL_DEVIATION, REWARD_HEAD, sibling_path
from models.pieces import Box, box_of, shape_of
from models.quantization import CODES, KERNEL, SCALES, dequantize, quantize
from models.weights import Index, StoredArrays, read_codes

_ROWS_PER_READ = 8192
_WEIGHTS_PER_TASK = 2**18  # This many fit in a core's cache.


class ExtendedWeights:
    """Stored weights with what `architecture` adds: a head, more tokens, adapters or quantisation.

    New values depend on the seed alone, whichever slices a host reads. The logits of the old tokens stay the same.
    New magnitudes are left out: the devices work them out, so that the kernels are read only once.
    """

    def __init__(self, stored: StoredArrays, architecture: Architecture, seed: int) -> None:
        stored = QuantizedWeights(stored, architecture) if architecture.quantization else stored
        self._stored, self._specs, self._seed = stored, architecture.parameters, seed
        self.outer_axes = stored.outer_axes
        self._mean_row = functools.cache(self._compute_mean_row)
        self.types = {
            path: jax.ShapeDtypeStruct(spec.shape, self._dtype(path))
            for path, spec in self._specs.items()
            if spec.role != "magnitude" or path in stored.types
        }

    def read(self, path: str, index: Index) -> np.ndarray:
        if path == HEAD:
            return self._read_rows(self._source(path), *index[::-1]).T
        if path == EMBEDDING:
            return self._read_rows(path, *index)
        if path in self._stored.types:
            return self._stored.read(path, index)
        if path == REWARD_HEAD:
            return self._rng(path).normal(0, NORMAL_DEVIATION, self.types[path].shape).astype(np.float32)[index]
        return np.stack(
            [self._new_adapter(path, layer)[index[1:]] for layer in range(self.types[path].shape[0])[index[0]]]
        )

    def _dtype(self, path: str) -> Any:
        is_kept = not self._specs[path].is_of_adapter and self._source(path) in self._stored.types
        return self._stored.types[self._source(path)].dtype if is_kept else np.float32

    def _source(self, path: str) -> str:
        return EMBEDDING if path == HEAD and HEAD not in self._stored.types else path

    def _read_rows(self, path: str, tokens: slice, features: slice) -> np.ndarray:
        """Reads `[tokens, features]` of the embedding or the head. New tokens get the mean row."""
        wanted, known = range(self.types[EMBEDDING].shape[0])[tokens], self._known_tokens
        parts = (
            [self._stored_rows(path, slice(wanted.start, min(wanted.stop, known)), features)]
            if wanted.start < known
            else []
        )
        if (new := wanted.stop - max(wanted.start, known)) > 0:
            parts.append(np.tile(self._mean_row(path)[features], (new, 1)))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    @property
    def _known_tokens(self) -> int:
        return self._stored.types[EMBEDDING].shape[self._specs[EMBEDDING].axes.index("vocabulary")]

    def _stored_rows(self, path: str, tokens: slice, features: slice) -> np.ndarray:
        return (
            self._stored.read(path, (features, tokens)).T
            if path == HEAD
            else self._stored.read(path, (tokens, features))
        )

    def _compute_mean_row(self, path: str) -> np.ndarray:
        known = self._known_tokens
        spans = (slice(first, min(first + _ROWS_PER_READ, known)) for first in range(0, known, _ROWS_PER_READ))
        sums = [self._stored_rows(path, span, slice(None)).astype(np.float64).sum(axis=0) for span in spans]
        return (np.sum(sums, axis=0) / known).astype(self._stored.types[path].dtype)

    def _new_adapter(self, path: str, layer: int) -> np.ndarray:
        """As in PEFT, the first factor is uniform within `1 / sqrt(inputs)`, and the second is zero."""
        shape = self.types[path].shape[1:]
        if self._specs[path].initializer == "zeros":
            return np.zeros(shape, np.float32)
        return (self._rng(path, layer).uniform(-1, 1, shape) * shape[-2] ** -0.5).astype(np.float32)

    def _rng(self, path: str, layer: int = 0) -> np.random.RandomState:
        return np.random.RandomState([self._seed, zlib.crc32(path.encode()), layer])


class MergedWeights:
    """Each adapter is added to its kernel, in float32, as the kernel is read."""

    def __init__(self, stored: StoredArrays, architecture: Architecture) -> None:
        self._stored, self._architecture = stored, architecture
        self.outer_axes = stored.outer_axes
        self.types = {
            path: array.update(dtype=np.float32) if architecture.adapter_of(path) else array
            for path, array in stored.types.items()
            if not architecture.parameters[path].is_of_adapter
        }

    def read(self, path: str, index: Index) -> np.ndarray:
        if not (adapter := self._architecture.adapter_of(path)):
            return self._stored.read(path, index)
        if not adapter.dora:
            return self._adapted(path, index, adapter.scale)
        *layers, inputs, outputs = index
        columns = self._adapted(path, (*layers, slice(None), outputs), adapter.scale)  # A norm takes all inputs.
        magnitudes = self._stored.read(sibling_path(path, MAGNITUDE), (*layers, outputs))
        return columns[..., inputs, :] * gains(magnitudes, column_norms(columns))[..., None, :]

    def _adapted(self, path: str, index: Index, scale: float) -> np.ndarray:
        (*layers, inputs, outputs), module = index, path.removesuffix("kernel")
        first = self._stored.read(module + LORA_A, (*layers, inputs, slice(None))).astype(np.float32)
        second = self._stored.read(module + LORA_B, (*layers, slice(None), outputs)).astype(np.float32)
        return self._stored.read(path, index).astype(np.float32) + np.float32(scale) * (first @ second)


class QuantizedWeights:
    """Quantises kernels one matrix at a time. What `stored` already holds as codes and scales passes through."""

    def __init__(self, stored: StoredArrays, architecture: Architecture) -> None:
        self._stored, self._architecture = stored, architecture
        kernels = [path for path in architecture.quantized_kernels if path in stored.types]
        new = {sibling_path(path, name): path for path in kernels for name in (CODES, SCALES)}
        self.types = {path: array for path, array in stored.types.items() if path not in kernels} | {
            path: jax.ShapeDtypeStruct(spec.shape, spec.dtype)
            for path, spec in architecture.parameters.items()
            if path in new
        }
        axes = stored.outer_axes
        self.outer_axes = {**axes, **{path: axes[kernel] for path, kernel in new.items() if kernel in axes}}
        self._scales: dict[str, dict[Box, np.ndarray]] = {}
        """The scales of the last kernel whose codes were read. They are asked for next."""

    def read(self, path: str, index: Index) -> np.ndarray:
        if path in self._stored.types:
            return self._stored.read(path, index)
        kernel, array = sibling_path(path, KERNEL), self.types[path]
        *leading, rows, outputs = box = box_of(index, array.shape)
        blocks, within = _blocks_around(rows, array.shape[-2] // self.types[sibling_path(path, SCALES)].shape[-2])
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
        """Quantises the part `matrix` of a kernel, whose input axis is counted in blocks."""
        (*leading, blocks, outputs), codec = matrix, self._architecture.quantization
        assert codec is not None
        block = self._stored.types[kernel].shape[-2] // self.types[sibling_path(kernel, SCALES)].shape[-2]
        index = *map(_slice, leading), _slice(blocks, block), _slice(outputs)
        if kept := read_codes(self._stored, kernel, index, codec, block):
            return kept[0].reshape(-1, len(outputs)), kept[1].reshape(-1, len(outputs))
        weights = self._stored.read(kernel, index).reshape(-1, len(outputs))
        step = block * max(1, _WEIGHTS_PER_TASK // (block * len(outputs)))
        parts = in_parallel(lambda row: quantize(weights[row : row + step], codec, block), range(0, len(weights), step))
        codes, scales = map(np.concatenate, zip(*parts, strict=True))
        return codes, scales


class DequantizedWeights:
    """The plain kernels that a quantised model multiplies by when it computes in `dtype`."""

    def __init__(self, stored: StoredArrays, architecture: Architecture, dtype: Any) -> None:
        self._stored, self.outer_axes, specs = stored, stored.outer_axes, architecture.unquantized.parameters
        self.types = {path: array for path, array in stored.types.items() if path in specs} | {
            path: jax.ShapeDtypeStruct(specs[path].shape, dtype) for path in architecture.quantized_kernels
        }

    def read(self, path: str, index: Index) -> np.ndarray:
        if path in self._stored.types:
            return self._stored.read(path, index)
        array, count = self.types[path], self._stored.types[sibling_path(path, SCALES)].shape[-2]
        *leading, inputs, outputs = box_of(index, array.shape)
        blocks, within = _blocks_around(inputs, array.shape[-2] // count)

        def part(name: str) -> np.ndarray:
            rows = _slice(blocks, self._stored.types[sibling_path(path, name)].shape[-2] // count)
            return self._stored.read(sibling_path(path, name), (*map(_slice, leading), rows, _slice(outputs)))

        return dequantize(part(CODES), part(SCALES))[..., within, :].astype(array.dtype, copy=False)


def _blocks_around(rows: range, size: int) -> tuple[range, slice]:
    """Returns the blocks of `size` rows that contain `rows`, and the place of `rows` within them."""
    first = rows.start // size
    return range(first, -(-rows.stop // size)), slice(rows.start - first * size, rows.stop - first * size)


def _slice(axis: range, times: int = 1) -> slice:
    return slice(axis.start * times, axis.stop * times)
