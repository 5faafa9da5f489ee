"""PEFT's format, and reading an adapter's factors and magnitudes from it without changing what the model computes.

Where a family's files fuse projections, PEFT has one adapter for them, and each of our parts gets a copy of its first
factor. PEFT also has one adapter for all of a layer's experts, with their ranks side by side.

Our adapters have one rank and one scale for a projection in all layers. So narrower and absent factors and magnitudes
are padded with zeros, which get no gradient, and a different scale is multiplied into the second factor.
"""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, ValidationError

from horizonlm_base.errors import UserError
from horizonlm_base.limits import first_matching
from configs.schema.base import Regex
from models.architecture import Architecture
from models.hf.names import NAMINGS, FileTensor, Placement, list_file_tensors
from models.hf.safetensors_header import FLOATS, StoredTensor
from models.parameters import LORA_A, MAGNITUDE, Adapter, sibling_path
from models.pieces import box_of, shape_of
from models.weights import Index

PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."
FIRST_FACTOR, SECOND_FACTOR, MAGNITUDES = "lora_A.weight", "lora_B.weight", "lora_magnitude_vector"
T = TypeVar("T")
MERGE_IN_PEFT = "Merge it into its base with PEFT's merge_and_unload(), and give the folder that you save that to."
# These keys only choose the modules, which the tensors' names tell too, or do not affect a trained adapter.
_HARMLESS = re.compile(
    "peft_version|task_type|auto_mapping|inference_mode|(target|exclude)_modules|layers_to_transform|layers_pattern|"
    "fan_in_fan_out|megatron_core|qalora_group_size|eva_config|runtime_config"
)
_PLAIN: dict[str, tuple] = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}
"""The supported values. Other initialisations, such as PiSSA, change the base too."""
_NEARLY_0 = np.float32(2**-100)
"""This stands in for a magnitude of 0, which silences its output in PEFT and means no DoRA here."""


def adapter_name(kernel: FileTensor, wraps_both: bool) -> str:
    """PEFT wraps a layer's experts once for each of their tensors that is adapted, `gate_up_proj` innermost."""
    if not kernel.experts:
        return kernel.name.removesuffix(".weight")
    module, _, tensor = kernel.name.rpartition(".")
    return module + ".base_layer" * (wraps_both and tensor != "down_proj")


def tensors_in_any_naming(architecture: Architecture) -> Iterator[FileTensor]:
    """An adapter has the names of the model that it was trained on, which depend on its class and on transformers."""
    for naming in NAMINGS:
        for fuses in (False, True):
            yield from list_file_tensors(architecture, naming._replace(fuses_experts=fuses))


def take(tensors: dict[str, StoredTensor], name: str, shape: tuple[int, ...], label: str) -> StoredTensor:
    """Removes a tensor from those of the adapter `label`, and checks its shape and type."""
    if (found := tensors.pop(name, None)) is None or found.shape != shape:
        raise UserError(
            f"By the {PEFT_CONFIG} of {label} and by its base, {name} should be {shape}, but it is "
            f"{found.shape if found else 'missing'}. Check that they belong together."
        )
    if found.code not in FLOATS:
        raise UserError(f"{name} in {label} is of type {found.code}. Use float32, bfloat16 or float16.")
    return found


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
    use_dora: bool | None = None
    modules_to_save: list[str] | None = None
    ensure_weight_tying: bool | None = None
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
                f"{label} is a PEFT adapter with {key}={config[key]!r}, and only LoRA, rsLoRA and DoRA can be read. "
                + MERGE_IN_PEFT
            )
        return settings

    def targets(self, parameter: str) -> bool:
        return _is_named(parameter, self.target_parameters)

    def saves(self, parameter: str) -> bool:
        return _is_named(parameter.rpartition(".")[0], self.modules_to_save)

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
    magnitudes: StoredTensor | None

    def array(self, name: str, common: Adapter, read: Callable[[StoredTensor], np.ndarray]) -> np.ndarray:
        """Returns `[in, rank]`, `[rank, out]` or `[out]`, converted to the rank and the scale of `common`."""
        if name == MAGNITUDE and self.magnitudes:
            own = np.atleast_2d(read(self.magnitudes))[self.place.expert, self.place.outputs].astype(np.float32)
            return np.where(own == 0, _NEARLY_0, own)
        rank, room = self.adapter.rank, (0, common.rank - self.adapter.rank)
        if name == LORA_A:
            return np.pad(read(self.first)[self.place.expert * rank :][:rank].T, ((0, 0), room))
        second = read(self.second).reshape(self.second.shape[0], rank, -1)[self.place.outputs, :, self.place.expert]
        return np.pad(second.T.astype(np.float32) * np.float32(self.adapter.scale / common.scale), (room, (0, 0)))


class PeftWeights:
    """A PEFT adapter as our stacked factors and magnitudes. `architecture` is `base` with these added."""

    def __init__(
        self, settings: PeftSettings, tensors: Mapping[str, StoredTensor], base: Architecture, label: str
    ) -> None:
        self._label, self._unused = label, dict(tensors)
        self._sources = [source for kernel in tensors_in_any_naming(base) for source in self._find(kernel, settings)]
        if self._unused or not self._sources:
            found = f"holds {min(self._unused)}" if self._unused else "is empty"
            raise UserError(
                f"The PEFT adapter {label} {found}, and only adapters on the projections in the layers of its base, a "
                f"{base.model_type} model, and whole modules of it can be read. Is that the right base? If so: "
                + MERGE_IN_PEFT
            )
        widest: dict[str, Adapter] = {}
        for *_, own in sorted((-each.adapter.rank, number, each.adapter) for number, each in enumerate(self._sources)):
            widest.setdefault(own.module, own)
        self.architecture = dataclasses.replace(base, adapters=tuple(widest.values()))
        self.outer_axes: dict[str, int] = {}
        self.types = {
            path: jax.ShapeDtypeStruct(spec.shape, np.float32)
            for path, spec in self.architecture.parameters.items()
            if spec.is_of_adapter
        }

    def read(self, path: str, index: Index) -> np.ndarray:
        box = box_of(index, self.types[path].shape)
        result, name = np.zeros(shape_of(box), np.float32), path.rpartition("/")[2]
        outer, last = self.architecture.parameters[path].stacking_axes, dict[int, np.ndarray]()

        def read(tensor: StoredTensor) -> np.ndarray:  # Consecutive experts share a tensor.
            if tensor.offset not in last:
                last.clear()
                last[tensor.offset] = tensor.read()
            return last[tensor.offset]

        for source in (each for each in self._sources if sibling_path(each.place.part.path, name) == path):
            places = [(part.start, axis) for part, axis in zip(source.place.part.selection, box[:outer], strict=False)]
            if all(at in axis for at, axis in places):
                common = self.architecture.adapter(source.adapter.module)
                assert common is not None
                own = source.array(name, common, read)[tuple(slice(axis.start, axis.stop) for axis in box[outer:])]
                result[tuple(axis.index(at) for at, axis in places)] = own
        return result

    def _find(self, kernel: FileTensor, settings: PeftSettings) -> list[_Source]:
        wraps_both = f"{adapter_name(kernel, True)}.{FIRST_FACTOR}" in self._unused
        module, spec = adapter_name(kernel, wraps_both), kernel.parts[0].spec
        if spec.role != "projection" or not spec.is_stacked or f"{module}.{FIRST_FACTOR}" not in self._unused:
            return []
        if kernel.experts and not settings.targets(kernel.name):  # The adapter belongs to the experts' other tensor.
            return []
        (outputs, inputs), count = kernel.usual_shape[-2:], kernel.experts or 1
        rank, alpha = settings.rank_and_alpha(kernel.name.removesuffix(".weight"))
        first = take(self._unused, f"{module}.{FIRST_FACTOR}", (count * rank, inputs), self._label)
        second = take(self._unused, f"{module}.{SECOND_FACTOR}", (outputs, count * rank), self._label)
        dora = MAGNITUDE if settings.use_dora else None
        magnitudes = (
            take(self._unused, f"{module}.{MAGNITUDES}", kernel.usual_shape[:-1], self._label) if dora else None
        )
        return [
            _Source(place, Adapter(place.part.path.split("/")[-2], rank, alpha, dora), first, second, magnitudes)
            for place in kernel.placements()
        ]


def _is_named(name: str, endings: list[str] | None) -> bool:
    return any(f".{name}".endswith(f".{each}") for each in endings or ())


def _matched(patterns: Mapping[str, T] | None, module: str, default: T) -> T:
    """Returns the value of the first pattern that matches the end of the module's name, from a dot on."""
    values = {rf"(^|\.)({pattern})$": value for pattern, value in (patterns or {}).items()}
    found = first_matching(list(values), module, f"A rank_pattern or alpha_pattern in {PEFT_CONFIG}")
    return default if found is None else values[found]
