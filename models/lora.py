"""A model with adapters, seen as a plain one."""

import numpy as np

from models.architecture import Architecture
from models.parameters import LORA_A, LORA_B
from models.weights import Index, StoredArrays


class MergedWeights:
    """Each adapter is added to its kernel, in float32, as the kernel is read."""

    def __init__(self, stored: StoredArrays, architecture: Architecture) -> None:
        self._stored, self._architecture = stored, architecture
        self.outer_axes = stored.outer_axes
        self.types = {
            path: array.update(dtype=np.float32) if architecture.adapter_of(path) else array
            for path, array in stored.types.items()
            if architecture.parameters[path].role != "adapter"
        }

    def read(self, path: str, index: Index) -> np.ndarray:
        base, module = self._stored.read(path, index), path.removesuffix("kernel")
        if not (adapter := self._architecture.adapter_of(path)):
            return base
        *layers, inputs, outputs = index
        first = self._stored.read(module + LORA_A, (*layers, inputs, slice(None))).astype(np.float32)
        second = self._stored.read(module + LORA_B, (*layers, slice(None), outputs)).astype(np.float32)
        return base.astype(np.float32) + np.float32(adapter.scale) * (first @ second)
