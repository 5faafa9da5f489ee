"""A model with adapters, seen as a plain one, and its adapters as PEFT stores them."""

from typing import Any

import numpy as np

from models.architecture import Adapter, Architecture
from models.parameters import LORA_A, LORA_B, REWARD_HEAD
from models.weights import Index, StoredArrays

PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


class MergedWeights:
    """Each adapter is added to its kernel, in float32, as the kernel is read."""

    def __init__(self, stored: StoredArrays, architecture: Architecture) -> None:
        self._stored, self._architecture = stored, architecture
        self.outer_axes = stored.outer_axes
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


class AtOneScale:
    """Adapters as `peft_config` describes them: each difference from the common scale is moved into `lora_B`.

    vLLM scales all by `lora_alpha / r`, and ignores PEFT's patterns.
    """

    def __init__(self, stored: StoredArrays, architecture: Architecture) -> None:
        self._stored, self._architecture = stored, architecture
        self.types, self.outer_axes = stored.types, stored.outer_axes

    def read(self, path: str, index: Index) -> np.ndarray:
        adapter = self._architecture.adapter(path.split("/")[-2]) if path.endswith(LORA_B) else None
        factor = adapter.scale / _widest(self._architecture).scale if adapter else 1
        return self._stored.read(path, index) * np.float32(factor)


def _widest(architecture: Architecture) -> Adapter:
    """Servers size their buffers by `r`, so that is the largest rank."""
    return max(architecture.adapters, key=lambda adapter: adapter.rank)


def peft_config(architecture: Architecture, base_model: str, revision: str | None) -> dict[str, Any]:
    widest = _widest(architecture)
    narrower = [adapter for adapter in architecture.adapters if adapter.rank != widest.rank]
    return {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if architecture.has_reward_head else "CAUSAL_LM",
        **({"modules_to_save": [REWARD_HEAD.partition("/")[0]]} if architecture.has_reward_head else {}),
        "base_model_name_or_path": base_model,
        "revision": revision,
        "target_modules": [adapter.module for adapter in architecture.adapters],
        "r": widest.rank,
        "lora_alpha": widest.alpha,
        "rank_pattern": {adapter.module: adapter.rank for adapter in narrower},
        "alpha_pattern": {adapter.module: widest.scale * adapter.rank for adapter in narrower},
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }
