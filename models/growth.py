"""Stored weights, seen as those of a model that has more: another head, more tokens, adapters, or quantised kernels."""

import functools
import zlib
from typing import Any

import jax
import numpy as np

from models.architecture import Architecture
from models.parameters import EMBEDDING, HEAD, NORMAL_DEVIATION, REWARD_HEAD
from models.quantized_weights import QuantizedWeights
from models.weights import Index, StoredArrays

_ROWS_AT_A_TIME = 8192


class GrownWeights:
    """What is new depends on the seed alone, whichever slices a host reads. The logits of old tokens stay the same."""

    def __init__(self, stored: StoredArrays, architecture: Architecture, seed: int) -> None:
        stored = QuantizedWeights(stored, architecture) if architecture.quantization else stored
        self._stored, self._specs, self._seed = stored, architecture.parameters, seed
        self.outer_axes = stored.outer_axes
        self._mean_row = functools.cache(self._compute_mean_row)
        self.types = {path: jax.ShapeDtypeStruct(spec.shape, self._dtype(path)) for path, spec in self._specs.items()}

    def read(self, path: str, index: Index) -> np.ndarray:
        if path == HEAD:
            return self._read_rows(self._source(path), *index[::-1]).T
        if path == EMBEDDING:
            return self._read_rows(path, *index)
        if path in self._stored.types:
            return self._stored.read(path, index)
        if path == REWARD_HEAD:
            return self._chance(path).normal(0, NORMAL_DEVIATION, self.types[path].shape).astype(np.float32)[index]
        return np.stack(
            [self._new_adapter(path, layer)[index[1:]] for layer in range(self.types[path].shape[0])[index[0]]]
        )

    def _dtype(self, path: str) -> Any:
        is_kept = self._specs[path].role != "adapter" and self._source(path) in self._stored.types
        return self._stored.types[self._source(path)].dtype if is_kept else np.float32

    def _source(self, path: str) -> str:
        return EMBEDDING if path == HEAD and HEAD not in self._stored.types else path

    def _read_rows(self, path: str, tokens: slice, features: slice) -> np.ndarray:
        """`[tokens, features]` of the embedding or the head."""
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
        spans = (slice(first, min(first + _ROWS_AT_A_TIME, known)) for first in range(0, known, _ROWS_AT_A_TIME))
        sums = [self._stored_rows(path, span, slice(None)).astype(np.float64).sum(axis=0) for span in spans]
        return (np.sum(sums, axis=0) / known).astype(self._stored.types[path].dtype)

    def _new_adapter(self, path: str, layer: int) -> np.ndarray:
        """As in PEFT: the first factor is uniform within one over the root of its inputs, and the second is zero."""
        shape = self.types[path].shape[1:]
        if self._specs[path].initializer == "zeros":
            return np.zeros(shape, np.float32)
        return (self._chance(path, layer).uniform(-1, 1, shape) * shape[-2] ** -0.5).astype(np.float32)

    def _chance(self, path: str, layer: int = 0) -> np.random.RandomState:
        return np.random.RandomState([self._seed, zlib.crc32(path.encode()), layer])
