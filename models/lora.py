"""A model with adapters, seen as a plain one, and its adapters as PEFT stores them."""

from typing import Any

import numpy as np

from models.architecture import Architecture
from models.parameters import LORA_A, LORA_B
from models.weights import Index, StoredArrays

PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


class MergedWeights:
    """Each adapter is added to its kernel, in float32, as the kernel is read."""

    def __init__(self, stored: StoredArrays, architecture: Architecture) -> None:
        self._stored, self._architecture = stored, architecture
        self.types = {
            path: array.update(dtype=np.float32) if self._has_adapter(path) else array
            for path, array in stored.types.items()
            if architecture.parameters[path].role != "adapter"
        }

    def read(self, path: str, index: Index) -> np.ndarray:
        base, module = self._stored.read(path, index), path.removesuffix("kernel")
        if not self._has_adapter(path):
            return base
        (layers, inputs, outputs), adapter = index, self._architecture.adapter(module.split("/")[-2])
        assert adapter is not None
        first = self._stored.read(module + LORA_A, (layers, inputs, slice(None))).astype(np.float32)
        second = self._stored.read(module + LORA_B, (layers, slice(None), outputs)).astype(np.float32)
        return base.astype(np.float32) + np.float32(adapter.scale) * (first @ second)

    def _has_adapter(self, path: str) -> bool:
        return (
            self._architecture.parameters[path].role == "projection"
            and path.removesuffix("kernel") + LORA_A in self._stored.types
        )


def peft_config(architecture: Architecture, base_model: str, revision: str | None) -> dict[str, Any]:
    first, adapters = architecture.adapters[0], architecture.adapters
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "revision": revision,
        "target_modules": [adapter.module for adapter in adapters],
        "r": first.rank,
        "lora_alpha": first.alpha,
        "rank_pattern": {adapter.module: adapter.rank for adapter in adapters if adapter.rank != first.rank},
        "alpha_pattern": {adapter.module: adapter.alpha for adapter in adapters if adapter.alpha != first.alpha},
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }
