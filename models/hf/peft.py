"""Writing and reading LoRA adapters in PEFT's format. Neither direction changes what the model computes.

Where a family's files fuse projections, PEFT has one adapter for them. Ours are joined into it: the first factors are
stacked, and each second one fills the rows of its own outputs. In reading, each part gets a copy of the first factor.
PEFT also has one adapter for all of a layer's experts, with their ranks side by side, however the experts are stored.

Our adapters have one rank and one scale for a projection in all layers. So narrower and absent factors are padded with
zeros, which get no gradient, and a different scale is multiplied into the second factor.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, ValidationError

from horizonlm_base.errors import UserError
from horizonlm_base.limits import first_matching
from configs.schema.base import Regex
from models.architecture import Architecture
from models.hf.names import NAMINGS, FileTensor, Placement, list_file_tensors, list_tensors
from models.hf.safetensors_header import FLOATS, StoredTensor
from models.hf.weights import Entry
from models.parameters import LORA_A, LORA_B, REWARD_HEAD, Adapter, sibling_path
from models.pieces import box_of, shape_of
from models.weights import Index, StoredArrays

PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PEFT_PREFIX = "base_model.model."
T = TypeVar("T")
MERGE_IN_PEFT = "Merge it into its base with PEFT's merge_and_unload(), and give the folder that you save that to."
# These keys only choose the modules, which the tensors' names tell too, or do not affect a trained adapter.
_HARMLESS = re.compile(
    "peft_version|task_type|auto_mapping|inference_mode|(target|exclude)_modules|modules_to_save|"
    "layers_to_transform|layers_pattern|fan_in_fan_out|megatron_core|qalora_group_size|eva_config|runtime_config|ensure_weight_tying"
)
_PLAIN: dict[str, tuple] = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}
"""The supported values. Other initialisations, such as PiSSA, change the base too."""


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


def _adapter_name(kernel: FileTensor, wraps_both: bool) -> str:
    """PEFT wraps a layer's experts once for each of their tensors that is adapted, `gate_up_proj` innermost."""
    if not kernel.experts:
        return kernel.name.removesuffix(".weight")
    module, _, tensor = kernel.name.rpartition(".")
    return module + ".base_layer" * (wraps_both and tensor != "down_proj")


def peft_entries(arrays: StoredArrays, architecture: Architecture, dtype: Any, is_multimodal: bool) -> dict[str, Entry]:
    """Returns the tensors of the adapter's file. `is_multimodal` says that the base is a vision-language model."""
    entries, wraps_both = {}, architecture.adapter("down_proj") is not None
    for module in _modules(architecture, is_multimodal):
        name, (*experts, outputs, inputs) = _adapter_name(module.kernel, wraps_both), module.kernel.usual_shape
        first, rank = functools.partial(module.first_factor, arrays), math.prod(experts) * module.rank
        second = functools.partial(module.second_factor, arrays, _common_scale(architecture))
        entries[f"{name}.lora_A.weight"] = Entry(jax.ShapeDtypeStruct((rank, inputs), dtype), first)
        entries[f"{name}.lora_B.weight"] = Entry(jax.ShapeDtypeStruct((outputs, rank), dtype), second)
    if architecture.has_reward_head:  # PEFT keeps it whole
        (head,) = list_tensors(architecture, [REWARD_HEAD])
        entries[head.name] = Entry(jax.ShapeDtypeStruct(head.shape, dtype), functools.partial(head.read, arrays))
    return {_PEFT_PREFIX + name: entry for name, entry in entries.items()}


def peft_config(
    architecture: Architecture, base_model: str, revision: str | None, is_multimodal: bool
) -> dict[str, Any]:
    """Returns `adapter_config.json`. `r` is the largest rank: vLLM sizes its buffers and scales all by it."""
    ranks = {module.target: module.rank for module in _modules(architecture, is_multimodal)}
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
        # A vision tower has modules of the same names.
        "target_modules": rf"model\.language_model\..*\.({'|'.join(modules)})" if is_multimodal else modules,
        **({"target_parameters": of_experts} if of_experts else {}),
        "r": largest,
        "lora_alpha": scale * largest,
        "rank_pattern": narrower,
        "alpha_pattern": {name: scale * rank for name, rank in narrower.items()},
        "lora_dropout": 0.0 if of_experts else architecture.adapter_dropout,  # PEFT has none for experts
        "bias": "none",
        "inference_mode": True,
    }


def _modules(architecture: Architecture, is_multimodal: bool) -> list[_Module]:
    naming = NAMINGS[is_multimodal]._replace(fuses_experts=True)
    kernels = (each for each in list_file_tensors(architecture, naming) if each.parts[0].spec.role == "projection")
    modules = (_Module(each, [architecture.adapter_of(part.path) for part in each.parts]) for each in kernels)
    return [module for module in modules if module.rank]


def _common_scale(architecture: Architecture) -> float:
    return max(architecture.adapters, key=lambda adapter: adapter.rank).scale


def _factor(arrays: StoredArrays, kernel: Any, name: str) -> np.ndarray:
    factor = arrays.read(sibling_path(kernel.path, name), kernel.selection)
    return factor.reshape(factor.shape[-2:]).T


class PeftSettings(BaseModel):
    """The keys of `adapter_config.json` that matter here, with PEFT's defaults."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    peft_type: str
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: PositiveInt = 8
    lora_alpha: PositiveFloat = 8
    lora_dropout: float | None = None
    target_parameters: list[str] | None = None
    use_rslora: bool | None = None
    rank_pattern: dict[Regex, PositiveInt] | None = None
    alpha_pattern: dict[Regex, PositiveFloat] | None = None

    @classmethod
    def of(cls, config: Mapping[str, Any], label: str) -> "PeftSettings":
        """Validates a config. Each variant of LoRA has a key that is off by default, so set keys are refused."""
        try:
            settings = cls.model_validate(config)
        except ValidationError as error:
            first = error.errors()[0]
            cause = f"{first['loc'][0]} is not valid ({first['msg']})"
            raise UserError(f"In the {PEFT_CONFIG} of {label}, {cause}. Correct or restore the file.") from error
        others = (key for key in config if key not in cls.model_fields and not _HARMLESS.fullmatch(key))
        refused = [key for key in others if config[key] and config[key] not in _PLAIN.get(key, ())]
        for key in ["peft_type"] * (settings.peft_type != "LORA") + refused:
            raise UserError(
                f"{label} is a PEFT adapter with {key}={config[key]!r}, and only plain LoRA and rsLoRA can be read. "
                + MERGE_IN_PEFT
            )
        return settings

    def targets(self, parameter: str) -> bool:
        return any(f".{parameter}".endswith(f".{each}") for each in self.target_parameters or ())

    def rank_and_alpha(self, module: str) -> tuple[int, float]:
        """rsLoRA divides by the rank's root, which is the same as a larger alpha."""
        rank, alpha = _matched(self.rank_pattern, module, self.r), _matched(self.alpha_pattern, module, self.lora_alpha)
        return rank, alpha * rank**0.5 if self.use_rslora else float(alpha)


class _Source(NamedTuple):
    """The place in the file of one kernel's adapter, for one layer."""

    place: Placement
    adapter: Adapter
    first: StoredTensor
    second: StoredTensor

    def factor(self, name: str, common: Adapter, read: Callable[[StoredTensor], np.ndarray]) -> np.ndarray:
        """Returns `[in, rank]` or `[rank, out]`, converted to the rank and the scale of `common`."""
        rank, room = self.adapter.rank, (0, common.rank - self.adapter.rank)
        if name == LORA_A:
            return np.pad(read(self.first)[self.place.expert * rank :][:rank].T, ((0, 0), room))
        second = read(self.second).reshape(self.second.shape[0], rank, -1)[self.place.outputs, :, self.place.expert]
        return np.pad(second.T.astype(np.float32) * np.float32(self.adapter.scale / common.scale), (room, (0, 0)))


class PeftWeights:
    """A PEFT adapter as our stacked factors, with any reward head. `architecture` is `base` with these added."""

    def __init__(
        self, settings: PeftSettings, tensors: Mapping[str, StoredTensor], base: Architecture, label: str
    ) -> None:
        self._label, self._unused = label, {name.removeprefix(_PEFT_PREFIX): each for name, each in tensors.items()}
        namings = [naming._replace(fuses_experts=fuses) for naming in NAMINGS for fuses in (False, True)]
        kernels = (each for naming in namings for each in list_file_tensors(base, naming))
        self._sources = [source for kernel in kernels for source in self._find(kernel, settings)]
        self._head = None
        if base.family.reward_class:
            (head,) = list_tensors(dataclasses.replace(base, has_reward_head=True), [REWARD_HEAD])
            self._head = self._take(head.name, head.shape) if head.name in self._unused else None
        if self._unused or not self._sources:
            found = f"holds {min(self._unused)}" if self._unused else "is empty"
            raise UserError(
                f"The PEFT adapter {label} {found}, and only factors for the projections in the layers of its base, a "
                f"{base.model_type} model, can be read. Is that the right base? If so: {MERGE_IN_PEFT}"
            )
        widest: dict[str, Adapter] = {}
        for *_, own in sorted((-each.adapter.rank, number, each.adapter) for number, each in enumerate(self._sources)):
            widest.setdefault(own.module, own)
        self.architecture = dataclasses.replace(
            base, adapters=tuple(widest.values()), has_reward_head=base.has_reward_head or self._head is not None
        )
        self.outer_axes: dict[str, int] = {}
        self.types = {
            path: jax.ShapeDtypeStruct(spec.shape, np.float32)
            for path, spec in self.architecture.parameters.items()
            if spec.role == "adapter" or (path == REWARD_HEAD and self._head)
        }

    def read(self, path: str, index: Index) -> np.ndarray:
        if self._head and path == REWARD_HEAD:
            return self._head.read().T[index].astype(np.float32)
        box = box_of(index, self.types[path].shape)
        result, name = np.zeros(shape_of(box), np.float32), path.rpartition("/")[2]
        last: dict[int, np.ndarray] = {}

        def read(tensor: StoredTensor) -> np.ndarray:  # Consecutive experts share a tensor.
            if tensor.offset not in last:
                last.clear()
                last[tensor.offset] = tensor.read()
            return last[tensor.offset]

        for source in (each for each in self._sources if sibling_path(each.place.part.path, name) == path):
            places = [(part.start, axis) for part, axis in zip(source.place.part.selection, box[:-2], strict=False)]
            if all(at in axis for at, axis in places):
                common = self.architecture.adapter(source.adapter.module)
                assert common is not None
                factor = source.factor(name, common, read)[tuple(slice(axis.start, axis.stop) for axis in box[-2:])]
                result[tuple(axis.index(at) for at, axis in places)] = factor
        return result

    def _find(self, kernel: FileTensor, settings: PeftSettings) -> list[_Source]:
        wraps_both = f"{_adapter_name(kernel, True)}.lora_A.weight" in self._unused
        module, spec = _adapter_name(kernel, wraps_both), kernel.parts[0].spec
        if spec.role != "projection" or not spec.is_stacked or f"{module}.lora_A.weight" not in self._unused:
            return []
        if kernel.experts and not settings.targets(kernel.name):  # The adapter belongs to the experts' other tensor.
            return []
        (outputs, inputs), count = kernel.usual_shape[-2:], kernel.experts or 1
        rank, alpha = settings.rank_and_alpha(kernel.name.removesuffix(".weight"))
        first = self._take(f"{module}.lora_A.weight", (count * rank, inputs))
        second = self._take(f"{module}.lora_B.weight", (outputs, count * rank))
        return [
            _Source(place, Adapter(place.part.path.split("/")[-2], rank, alpha), first, second)
            for place in kernel.placements()
        ]

    def _take(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        if (found := self._unused.pop(name, None)) is None or found.shape != shape:
            raise UserError(
                f"By the {PEFT_CONFIG} of {self._label} and by its base, {name} should be {shape}, but it is "
                f"{found.shape if found else 'missing'}. Check that they belong together."
            )
        if found.code not in FLOATS:
            raise UserError(f"{name} in {self._label} is of type {found.code}. Use float32, bfloat16 or float16.")
        return found


def _matched(patterns: Mapping[str, T] | None, module: str, default: T) -> T:
    """Returns the value of the first pattern that matches the end of the module's name, from a dot on."""
    values = {rf"(^|\.)({pattern})$": value for pattern, value in (patterns or {}).items()}
    found = first_matching(list(values), module, f"A rank_pattern or alpha_pattern in {PEFT_CONFIG}")
    return default if found is None else values[found]
