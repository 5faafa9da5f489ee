"""Adapters as PEFT stores them.

Where a family's files fuse projections, PEFT has one adapter for them. Ours are joined into that exactly: the first
factors are stacked, and the second ones make the blocks of a diagonal. It also has one for all of a layer's experts,
with their ranks side by side.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from models.architecture import Adapter, Architecture
from models.hf.names import NAMINGS, FileTensor, list_file_tensors, list_tensors
from models.hf.writer import Entry
from models.parameters import LORA_A, LORA_B, REWARD_HEAD
from models.quantization import beside
from models.weights import StoredArrays

PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
WRAPPED = "base_model.model."


class _Module(NamedTuple):
    """A projection as the files hold it, with the adapter of each of its parts."""

    kernel: FileTensor
    adapters: list[Adapter | None]

    @property
    def target(self) -> str:
        """How the config names it."""
        return ".".join(self.kernel.name.removesuffix(".weight").split(".")[-2 if self.kernel.experts else -1 :])

    @property
    def rank(self) -> int:
        """Of each expert, where it has those."""
        return sum(adapter.rank for adapter in self.adapters if adapter) // (self.kernel.experts or 1)

    def first_factor(self, arrays: StoredArrays) -> np.ndarray:
        """`[experts * rank, in]`"""
        parts = (part for part, adapter in zip(self.kernel.parts, self.adapters, strict=True) if adapter)
        return np.concatenate([_factor(arrays, part, LORA_A) for part in parts])

    def second_factor(self, arrays: StoredArrays, scale: float) -> np.ndarray:
        """`[out, rank * experts]`. Each adapter's difference from the common `scale` is moved into it."""
        outputs, row, column = self.kernel.shape[-2], 0, 0
        factor = np.zeros((math.prod(self.kernel.shape[:-1]), self.rank), np.float32)
        for part, adapter in zip(self.kernel.parts, self.adapters, strict=True):
            if adapter:
                own = _factor(arrays, part, LORA_B) * np.float32(adapter.scale / scale)
                factor[row : row + len(own), column : column + adapter.rank] = own
                column = (column + adapter.rank) % self.rank
            row += part.shape[0]
        return factor.reshape(-1, outputs, self.rank).transpose(1, 2, 0).reshape(outputs, -1)


def adapter_name(kernel: FileTensor, wraps_both: bool) -> str:
    """PEFT wraps a layer's experts once for each of their tensors that is adapted, `gate_up_proj` innermost."""
    if not kernel.experts:
        return kernel.name.removesuffix(".weight")
    module, _, tensor = kernel.name.rpartition(".")
    return module + ".base_layer" * (wraps_both and tensor != "down_proj")


def peft_entries(arrays: StoredArrays, architecture: Architecture, dtype: Any, is_inside: bool) -> dict[str, Entry]:
    """`is_inside` says that the base is a vision-language model."""
    entries, wraps_both = {}, architecture.adapter("down_proj") is not None
    for module in _modules(architecture, is_inside):
        name, (*experts, outputs, inputs) = adapter_name(module.kernel, wraps_both), module.kernel.shape
        first, rank = functools.partial(module.first_factor, arrays), math.prod(experts) * module.rank
        second = functools.partial(module.second_factor, arrays, _common_scale(architecture))
        entries[f"{name}.lora_A.weight"] = Entry(jax.ShapeDtypeStruct((rank, inputs), dtype), first)
        entries[f"{name}.lora_B.weight"] = Entry(jax.ShapeDtypeStruct((outputs, rank), dtype), second)
    if architecture.has_reward_head:  # PEFT keeps it whole
        (head,) = list_tensors(architecture, [REWARD_HEAD])
        entries[head.name] = Entry(jax.ShapeDtypeStruct(head.shape, dtype), functools.partial(head.read, arrays))
    return {WRAPPED + name: entry for name, entry in entries.items()}


def peft_config(architecture: Architecture, base_model: str, revision: str | None, is_inside: bool) -> dict[str, Any]:
    """Servers size their buffers by `r`, so that is the largest rank. vLLM scales all by `lora_alpha / r`."""
    ranks = {module.target: module.rank for module in _modules(architecture, is_inside)}
    modules, of_experts = ([name for name in ranks if ("." in name) == dotted] for dotted in (False, True))
    largest, scale = max(ranks.values()), _common_scale(architecture)
    # PEFT would assume a rank for fused experts that has no entry.
    narrower = {name: rank for name, rank in ranks.items() if rank != largest or name in of_experts}
    return {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if architecture.has_reward_head else "CAUSAL_LM",
        **({"modules_to_save": [REWARD_HEAD.partition("/")[0]]} if architecture.has_reward_head else {}),
        "base_model_name_or_path": base_model,
        "revision": revision,
        # A tower has modules of the same names.
        "target_modules": rf"model\.language_model\..*\.({'|'.join(modules)})" if is_inside else modules,
        **({"target_parameters": of_experts} if of_experts else {}),
        "r": largest,
        "lora_alpha": scale * largest,
        "rank_pattern": narrower,
        "alpha_pattern": {name: scale * rank for name, rank in narrower.items()},
        "lora_dropout": 0.0 if of_experts else architecture.adapter_dropout,  # PEFT has none for experts
        "bias": "none",
        "inference_mode": True,
    }


def _modules(architecture: Architecture, is_inside: bool) -> list[_Module]:
    naming = NAMINGS[is_inside]._replace(fuses_experts=True)
    kernels = (each for each in list_file_tensors(architecture, naming) if each.parts[0].spec.role == "projection")
    modules = (_Module(each, [architecture.adapter_of(part.path) for part in each.parts]) for each in kernels)
    return [module for module in modules if module.rank]


def _common_scale(architecture: Architecture) -> float:
    return max(architecture.adapters, key=lambda adapter: adapter.rank).scale


def _factor(arrays: StoredArrays, kernel: Any, name: str) -> np.ndarray:
    factor = arrays.read(beside(kernel.path, name), kernel.selection)
    return factor.reshape(factor.shape[-2:]).T
