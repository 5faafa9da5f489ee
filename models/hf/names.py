"""How our stacked `[in, out]` parameters correspond to Hugging Face's per-layer `[out, in]` tensors."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from models.architecture import Architecture
from models.families import Family
from models.parameters import LORA_A, LORA_B, ParameterSpec
from models.weights import Index, StoredArrays

_LEAVES = dict.fromkeys(("kernel", "scale", "embedding"), "weight") | {LORA_A: "lora_A.weight", LORA_B: "lora_B.weight"}
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


class Naming(NamedTuple):
    """How one folder names its tensors."""

    decoder: str = "model."  # the prefix of the decoder's tensors
    head: str = ""  # the prefix of the head
    fuses_experts: bool = False
    """Whether a layer's experts are two tensors: `gate_up_proj`, `[experts, 2 * width, hidden]`, and `down_proj`."""


NAMINGS = Naming(), Naming("model.language_model."), Naming("language_model.model.", "language_model.")
"""The first naming is that of a text model, and the others are those of vision-language models."""


class Tensor(NamedTuple):
    """One layer's or one expert's part of our parameter `path`, with Hugging Face's name and shape."""

    name: str
    shape: tuple[int, ...]
    path: str
    selection: Index
    spec: ParameterSpec

    @property
    def layer(self) -> int | None:
        return self.spec.layers[self.selection[0].start] if self.spec.is_stacked else None

    def read(self, weights: StoredArrays) -> np.ndarray:
        array = weights.read(self.path, self.selection)
        return (array.mT if self.spec.is_transposed else array).reshape(self.shape)


class FileTensor(NamedTuple):
    """A tensor as a family's files hold it: one of ours, or several joined along axis 0."""

    name: str
    parts: tuple[Tensor, ...]
    experts: int | None = None
    """If the tensor holds all of a layer's experts, their number, by which axis 0 is then split."""

    @property
    def shape(self) -> tuple[int, ...]:
        rows, rest = sum(part.shape[0] for part in self.parts), self.parts[0].shape[1:]
        return (self.experts, rows // self.experts, *rest) if self.experts else (rows, *rest)

    def read(self, weights: StoredArrays) -> np.ndarray:
        arrays = [part.read(weights) for part in self.parts]
        return (np.concatenate(arrays) if len(arrays) > 1 else arrays[0]).reshape(self.shape)


def list_tensors(
    architecture: Architecture, paths: Iterable[str] | None = None, naming: Naming = NAMINGS[0]
) -> Iterator[Tensor]:
    """Yields a tensor for each layer and expert of `paths`, by default of all parameters."""
    for path in architecture.parameters if paths is None else paths:
        spec = architecture.parameters[path]
        shape = spec.shape[spec.stacking_axes :]
        whole, shape = (slice(None),) * len(shape), shape[::-1] if spec.is_transposed else shape
        for index in np.ndindex(spec.shape[: spec.stacking_axes]):
            selection = *(slice(row, row + 1) for row in index), *whole
            yield Tensor(_name(path, spec, naming, index), shape, path, selection, spec)


def list_file_tensors(architecture: Architecture, naming: Naming = NAMINGS[0]) -> list[FileTensor]:
    groups: dict[str, dict[tuple[int, ...], Tensor]] = {}
    for tensor in list_tensors(architecture, naming=naming):
        name, place = _in_files(tensor.name, architecture.family, naming)
        groups.setdefault(name, {})[place] = tensor

    def joined(name: str, parts: dict[tuple[int, ...], Tensor]) -> FileTensor:
        *expert, _ = max(parts)
        return FileTensor(name, tuple(parts[place] for place in sorted(parts)), expert[0] + 1 if expert else None)

    return [joined(name, parts) for name, parts in groups.items()]


def _in_files(name: str, family: Family, naming: Naming) -> tuple[str, tuple[int, ...]]:
    """Returns the name of the file's tensor that holds ours, and our place in it: `([expert,] part)`."""
    if naming.fuses_experts and (own := _EXPERT.fullmatch(name)):
        return f"{own[1]}.{'down' if own[3] == 'down' else 'gate_up'}_proj", (int(own[2]), own[3] == "up")
    for ours, theirs in () if naming.fuses_experts else family.separate_expert_modules.items():
        name = name.replace(f".{ours}.", f".{theirs}.")
    for stored, modules in family.stored_modules.items():
        for number, module in enumerate(modules):
            if f".{module}." in name:
                return name.replace(f".{module}.", f".{stored}."), (number,)
    return name, (0,)


def _name(path: str, spec: ParameterSpec, naming: Naming, index: tuple[int, ...]) -> str:
    """`layers/mlp/up_proj/kernel` of layer 3 is `model.layers.3.mlp.up_proj.weight`."""
    *modules, leaf = path.split("/")
    if spec.is_stacked:
        modules.insert(1, str(spec.layers[index[0]]))
    if "expert" in spec.axes:
        modules.insert(-1, str(index[1]))
    return (naming.head if spec.role == "head" else naming.decoder) + ".".join([*modules, _LEAVES.get(leaf, leaf)])
