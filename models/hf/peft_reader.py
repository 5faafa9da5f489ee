"""A PEFT adapter, seen as our stacked factors.

Ours have one rank and one scale for a projection in all layers. Narrower and absent factors are filled up with zeros,
which get no gradient, and another scale is multiplied into the second factor. The parts of a fused projection each get
a copy of its first factor. None of that changes what the model computes.
"""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, ValidationError

from horizonlm_base.errors import UserError
from horizonlm_base.limits import first_matching
from configs.schema.base import Regex
from models.architecture import Adapter, Architecture
from models.hf.names import NAMINGS, FileTensor, Tensor, list_file_tensors, list_tensors
from models.hf.peft import PEFT_CONFIG, WRAPPED, adapter_name
from models.hf.safetensors_header import FLOATS, StoredTensor
from models.parameters import LORA_A, REWARD_HEAD
from models.pieces import box_of, shape_of
from models.quantization import beside
from models.weights import Index

T = TypeVar("T")
MERGE_IN_PEFT = "Merge it into its base with PEFT's merge_and_unload(), and give the folder that you save that to."
# They choose the modules, which the tensors' names tell too, or do not bear on a trained adapter.
_HARMLESS = re.compile(
    "peft_version|task_type|auto_mapping|inference_mode|(target|exclude)_modules|modules_to_save|"
    "layers_to_transform|layers_pattern|fan_in_fan_out|megatron_core|qalora_group_size|eva_config|runtime_config|ensure_weight_tying"
)
_PLAIN: dict[str, tuple] = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}
"""Other initialisations, such as PiSSA, change the base too."""


class PeftSettings(BaseModel):
    """What counts in `adapter_config.json`, with PEFT's defaults."""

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
        """PEFT's variants each have a key that is off by default, so any other key that is set is refused."""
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
    """Where the file has the adapter of one of our kernels in one layer."""

    kernel: Tensor
    adapter: Adapter
    first: StoredTensor
    second: StoredTensor
    outputs: slice
    """The kernel's rows of `second`."""
    expert: int = 0
    """Its place, where the factors are those of all of a layer's experts."""

    def factor(self, name: str, common: Adapter, read: Callable[[StoredTensor], np.ndarray]) -> np.ndarray:
        """`[in, rank]` or `[rank, out]`, at the rank and for the scale of `common`."""
        rank, room = self.adapter.rank, (0, common.rank - self.adapter.rank)
        if name == LORA_A:
            return np.pad(read(self.first)[self.expert * rank :][:rank].T, ((0, 0), room))
        second = read(self.second).reshape(self.second.shape[0], rank, -1)[self.outputs, :, self.expert]
        return np.pad(second.T.astype(np.float32) * np.float32(self.adapter.scale / common.scale), (room, (0, 0)))


class PeftWeights:
    """The factors, and a classifier's head. `architecture` is that of the `base` with them."""

    def __init__(
        self, settings: PeftSettings, tensors: Mapping[str, StoredTensor], base: Architecture, label: str
    ) -> None:
        self._label, self._unused = label, {name.removeprefix(WRAPPED): each for name, each in tensors.items()}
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

        def read(tensor: StoredTensor) -> np.ndarray:  # experts in a row share theirs
            if tensor.offset not in last:
                last.clear()
                last[tensor.offset] = tensor.read()
            return last[tensor.offset]

        for source in (each for each in self._sources if beside(each.kernel.path, name) == path):
            places = [(part.start, axis) for part, axis in zip(source.kernel.selection, box[:-2], strict=False)]
            if all(at in axis for at, axis in places):
                common = self.architecture.adapter(source.adapter.module)
                assert common is not None
                factor = source.factor(name, common, read)[tuple(slice(axis.start, axis.stop) for axis in box[-2:])]
                result[tuple(axis.index(at) for at, axis in places)] = factor
        return result

    def _find(self, kernel: FileTensor, settings: PeftSettings) -> list[_Source]:
        wraps_both = f"{adapter_name(kernel, True)}.lora_A.weight" in self._unused
        module, spec = adapter_name(kernel, wraps_both), kernel.parts[0].spec
        if spec.role != "projection" or not spec.is_stacked or f"{module}.lora_A.weight" not in self._unused:
            return []
        if kernel.experts and not settings.targets(kernel.name):  # it is that of the experts' other tensor
            return []
        (outputs, inputs), count = kernel.shape[-2:], kernel.experts or 1
        rank, alpha = settings.rank_and_alpha(kernel.name.removesuffix(".weight"))
        first = self._take(f"{module}.lora_A.weight", (count * rank, inputs))
        second = self._take(f"{module}.lora_B.weight", (outputs, count * rank))
        sources, start = [], 0
        for part in kernel.parts:
            (expert, row), adapter = divmod(start, outputs), Adapter(part.path.split("/")[-2], rank, alpha)
            sources.append(_Source(part, adapter, first, second, slice(row, row + part.shape[0]), expert))
            start += part.shape[0]
        return sources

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
    """The first pattern that matches the end of the module's name, from a dot on."""
    values = {rf"(^|\.)({pattern})$": value for pattern, value in (patterns or {}).items()}
    found = first_matching(list(values), module, f"A rank_pattern or alpha_pattern in {PEFT_CONFIG}")
    return default if found is None else values[found]
