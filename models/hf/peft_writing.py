"""Writing an adapter in PEFT's format, such that it computes the same there.

Where a family's files fuse projections, PEFT has one adapter for them. Ours are joined into it: the first factors are
stacked, and each second one fills the rows of its own outputs. PEFT also has one adapter for all of a layer's experts,
with their ranks side by side, however the experts are stored.

A module with a changed parameter is kept whole, under `modules_to_save`. PEFT puts no adapter into such a module, so
any that it has are merged.
"""

import functools
import math
import re
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import numpy as np

from horizonlm_base.errors import UserError
from models.architecture import Architecture
from models.dora import column_norms
from models.hf.names import NAMINGS, FileTensor, Naming, Tensor, list_file_tensors
from models.hf.peft import FIRST_FACTOR, MAGNITUDES, PEFT_PREFIX, SECOND_FACTOR, adapter_name
from models.hf.peft_modules import HEAD_MODULE
from models.hf.weights import Entry
from models.parameters import EMBEDDING, LORA_A, LORA_B, MAGNITUDE, REWARD_HEAD, Adapter, sibling_path
from models.weight_views import MergedWeights
from models.weights import StoredArrays

_EXPORT_MERGED = "Leave --adapter out, to get the merged model."


class _Module(NamedTuple):
    """A projection as the files hold it, with the adapter of each of its parts."""

    kernel: FileTensor
    adapters: list[Adapter | None]

    @property
    def target(self) -> str:
        """The module's name in `adapter_config.json`."""
        return ".".join(self.kernel.name.removesuffix(".weight").split(".")[-2 if self.kernel.experts else -1 :])

    @property
    def rank(self) -> int:
        """The rank of the joined adapter, or that of each expert."""
        return sum(adapter.rank for adapter in self.adapters if adapter) // (self.kernel.experts or 1)

    def first_factor(self, arrays: StoredArrays) -> np.ndarray:
        """Returns `lora_A`, `[experts * rank, in]`."""
        parts = (part for part, adapter in zip(self.kernel.parts, self.adapters, strict=True) if adapter)
        return np.concatenate([_factor(arrays, part, LORA_A) for part in parts])

    def second_factor(self, arrays: StoredArrays, scale: float) -> np.ndarray:
        """Returns `lora_B`, `[out, rank * experts]`, adjusted for each adapter's difference from `scale`."""
        factor, column = np.zeros((self.kernel.usual_shape[-2], self.rank, self.kernel.experts or 1), np.float32), 0
        for place, adapter in zip(self.kernel.placements(), self.adapters, strict=True):
            if adapter:
                own = _factor(arrays, place.part, LORA_B) * np.float32(adapter.scale / scale)
                factor[place.outputs, column : column + adapter.rank, place.expert] = own
                column = (column + adapter.rank) % self.rank
        return factor.reshape(len(factor), -1)

    def magnitudes(self, arrays: StoredArrays, merged: StoredArrays) -> np.ndarray:
        """An output without DoRA gets the norm of its weights, with which PEFT leaves it as it is."""
        joined = np.zeros(self.kernel.shape[0], np.float32)
        for place, adapter in zip(self.kernel.placements(), self.adapters, strict=True):
            path, index = place.part.path, place.part.selection
            own = arrays.read(sibling_path(path, MAGNITUDE), index[:-1]) if adapter else np.zeros(1)
            joined[place.outputs] = own if own.all() else np.where(own, own, column_norms(merged.read(path, index)))
        return joined


class PeftFiles:
    """The contents of an adapter's two files."""

    def __init__(self, architecture: Architecture, changed: Collection[str], naming: Naming) -> None:
        """`changed` are the paths that differ from the base, and `naming` is that of its modules."""
        self._architecture, self._naming = architecture, naming
        naming = naming._replace(fuses_experts=True)
        tensors, changed = list_file_tensors(architecture.with_adapters(None), naming), {*changed, REWARD_HEAD}
        owners = {each.name.rpartition(".")[0] for each in tensors if any(part.path in changed for part in each.parts)}
        self._whole = {each.name: each for each in tensors if _outermost(owners, each.name)}
        self._saved = list(dict.fromkeys(_outermost(owners, name) for name in self._whole))
        self._is_tied = architecture.head_path == EMBEDDING and EMBEDDING in changed
        if self._is_tied:  # With a copy for the head, a PEFT that cannot tie them computes the same.
            self._whole[f"{HEAD_MODULE}.weight"] = next(each for each in tensors if each.parts[0].path == EMBEDDING)
            self._saved.append(HEAD_MODULE)
        kernels = (each for each in tensors if each.name not in self._whole)
        modules = (_Module(each, [architecture.adapter_of(part.path) for part in each.parts]) for each in kernels)
        self._modules = [module for module in modules if module.rank]
        self._scale = max(architecture.adapters, key=lambda adapter: adapter.rank).scale
        if not self._modules:
            raise UserError(
                "model.lora.also_train matches a parameter in every module that has an adapter. PEFT keeps such "
                f"modules whole, so no adapter would be left. {_EXPORT_MERGED}"
            )
        if architecture.magnitudes and any(module.kernel.experts for module in self._modules):
            raise UserError(
                f"This run has DoRA on its experts, which PEFT cannot load. {_EXPORT_MERGED} For an adapter, train "
                "with 'model.lora.modules=[q_proj,k_proj,v_proj,o_proj]', or without model.lora.dora."
            )

    def entries(self, arrays: StoredArrays, dtype: Any) -> dict[str, Entry]:
        """Returns the tensors, which are read from the model's unmerged `arrays`."""
        entries, merged = {}, MergedWeights(arrays, self._architecture)
        wraps_both = self._architecture.adapter("down_proj") is not None

        def add(name: str, shape: tuple[int, ...], read: Any, *arguments: Any) -> None:
            entries[PEFT_PREFIX + name] = Entry(jax.ShapeDtypeStruct(shape, dtype), functools.partial(read, *arguments))

        for module in self._modules:
            name, (*experts, outputs, inputs) = adapter_name(module.kernel, wraps_both), module.kernel.usual_shape
            rank = math.prod(experts) * module.rank
            add(f"{name}.{FIRST_FACTOR}", (rank, inputs), module.first_factor, arrays)
            add(f"{name}.{SECOND_FACTOR}", (outputs, rank), module.second_factor, arrays, self._scale)
            if self._architecture.magnitudes:
                add(f"{name}.{MAGNITUDES}", (outputs,), module.magnitudes, arrays, merged)
        for name, tensor in self._whole.items():
            add(name, tensor.shape, tensor.read, merged)
        return entries

    def config(self, base_model: str, revision: str | None) -> dict[str, Any]:
        """Returns `adapter_config.json`. `r` is the largest rank: vLLM sizes its buffers and scales all by it."""
        architecture, ranks = self._architecture, {module.target: module.rank for module in self._modules}
        modules, of_experts = ([name for name in ranks if ("." in name) == dotted] for dotted in (False, True))
        largest = max(ranks.values())
        # PEFT would assume a rank for fused experts that has no entry.
        narrower = {name: rank for name, rank in ranks.items() if rank != largest or name in of_experts}
        # A vision tower has modules of the same names.
        targets = (
            modules if self._naming == NAMINGS[0] else rf"{re.escape(self._naming.decoder)}.*\.({'|'.join(modules)})"
        )
        only_if_set = {
            "modules_to_save": self._saved,
            "ensure_weight_tying": self._is_tied,
            "target_parameters": of_experts,
            "use_dora": bool(architecture.magnitudes),
        }
        return {
            "peft_type": "LORA",
            "task_type": "SEQ_CLS" if architecture.has_reward_head else "CAUSAL_LM",
            "base_model_name_or_path": base_model,
            "revision": revision,
            "target_modules": targets,
            **{key: value for key, value in only_if_set.items() if value},
            "r": largest,
            "lora_alpha": self._scale * largest,
            "rank_pattern": narrower,
            "alpha_pattern": {name: self._scale * rank for name, rank in narrower.items()},
            "lora_dropout": 0.0 if of_experts else architecture.adapter_dropout,  # PEFT has none for experts
            "bias": "none",
            "inference_mode": True,
        }


def _outermost(modules: Collection[str], tensor: str) -> str | None:
    """Returns the outermost of `modules` that the tensor of this name lies in."""
    return next((tensor[:end] for end, mark in enumerate(tensor) if mark == "." and tensor[:end] in modules), None)


def _factor(arrays: StoredArrays, kernel: Tensor, name: str) -> np.ndarray:
    factor = arrays.read(sibling_path(kernel.path, name), kernel.selection)
    return factor.reshape(factor.shape[-2:]).T
