"""How our stacked `[in, out]` parameters correspond to Hugging Face's per-layer `[out, in]` tensors."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from models.architecture import Architecture
from models.parameters import LORA_A, LORA_B, ParameterSpec
from models.weights import Index, StoredArrays

_LEAVES = {"bias": "bias", LORA_A: "lora_A.weight", LORA_B: "lora_B.weight"}


class Tensor(NamedTuple):
    """One layer's part of our parameter `path`, with Hugging Face's name and shape."""

    name: str
    shape: tuple[int, ...]
    path: str
    selection: Index
    spec: ParameterSpec

    def read(self, weights: StoredArrays) -> np.ndarray:
        array = weights.read(self.path, self.selection)
        return (array.mT if self.spec.is_transposed else array).reshape(self.shape)


class FileTensor(NamedTuple):
    """A tensor as a family's files hold it: one of ours, or several joined along axis 0."""

    name: str
    parts: tuple[Tensor, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(part.shape[0] for part in self.parts), *self.parts[0].shape[1:]

    def read(self, weights: StoredArrays) -> np.ndarray:
        arrays = [part.read(weights) for part in self.parts]
        return np.concatenate(arrays) if len(arrays) > 1 else arrays[0]


def list_tensors(architecture: Architecture, paths: Iterable[str] | None = None) -> Iterator[Tensor]:
    """Of `paths`, or of all parameters."""
    for path in architecture.parameters if paths is None else paths:
        spec = architecture.parameters[path]
        shape = spec.shape[spec.is_stacked :]
        whole, shape = (slice(None),) * len(shape), shape[::-1] if spec.is_transposed else shape
        if spec.is_stacked:
            for layer in range(spec.shape[0]):
                yield Tensor(_name(path, spec, layer), shape, path, (slice(layer, layer + 1), *whole), spec)
        else:
            yield Tensor(_name(path, spec), shape, path, whole, spec)


def list_file_tensors(architecture: Architecture) -> list[FileTensor]:
    groups: dict[str, dict[int, Tensor]] = {}
    for tensor in list_tensors(architecture):
        name, place = tensor.name, 0
        for stored, modules in architecture.family.stored_modules.items():
            for number, module in enumerate(modules):
                if f".{module}." in tensor.name:
                    name, place = tensor.name.replace(f".{module}.", f".{stored}."), number
        groups.setdefault(name, {})[place] = tensor
    return [FileTensor(name, tuple(parts[place] for place in sorted(parts))) for name, parts in groups.items()]


def _name(path: str, spec: ParameterSpec, layer: int | None = None) -> str:
    """`layers/mlp/up_proj/kernel` of layer 3 is `model.layers.3.mlp.up_proj.weight`."""
    *modules, leaf = path.split("/")
    if spec.is_stacked:
        modules.insert(1, str(layer))
    prefix = {"adapter": ["base_model", "model", "model"], "head": []}.get(spec.role, ["model"])  # the first is PEFT's
    return ".".join([*prefix, *modules, _LEAVES.get(leaf, "weight")])
