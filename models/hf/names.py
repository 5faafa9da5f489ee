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
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.(weight|bias)")


class Naming(NamedTuple):
    """How one folder names its tensors."""

    decoder: str = "model."  # the prefix of the decoder's tensors
    head: str = ""  # the prefix of the head
    fuses_experts: bool = False
    """Whether a layer's experts are two tensors: `gate_up_proj`, `[experts, 2 * width, hidden]`, and `down_proj`."""


NAMINGS = (
    Naming(),
    Naming("model.language_model."),
    Naming("language_model.model.", "language_model."),
    Naming("model.text_model."),
)
"""The first naming is that of a text model, and the others are those of vision-language models."""


def module_naming(architecture: Architecture, has_towers: bool) -> Naming:
    """Returns how transformers names a loaded model's modules. The only Llama with a tower is SmolVLM."""
    if not has_towers:
        return NAMINGS[0]
    return NAMINGS[3] if architecture.model_type == "llama" else NAMINGS[1]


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


class Placement(NamedTuple):
    """Where one of our tensors lies among the outputs of a file's tensor: in runs of equal length, evenly apart."""

    part: Tensor
    expert: int
    starts: range
    run: int

    @property
    def outputs(self) -> np.ndarray:
        return np.add.outer(self.starts, np.arange(self.run)).ravel()


class FileTensor(NamedTuple):
    """A tensor as a family's files hold it: one of ours, or several joined along their outputs."""

    name: str
    parts: tuple[Tensor, ...]
    experts: int | None = None
    """If the tensor holds all of a layer's experts, their number, which is then the length of axis 0."""
    groups: int = 1
    """The outputs come in this many groups, each with an equal share of every part."""
    has_outputs_last: bool = False
    """Whether an expert's matrix is stored as `[in, out]`."""

    @property
    def usual_shape(self) -> tuple[int, ...]:
        """The shape with the outputs first, as most files have it: `[(experts,) out, …]`."""
        rows, rest = sum(part.shape[0] for part in self.parts), self.parts[0].shape[1:]
        return (self.experts, rows // self.experts, *rest) if self.experts else (rows, *rest)

    @property
    def shape(self) -> tuple[int, ...]:
        usual = self.usual_shape
        return (usual[0], usual[2], usual[1]) if self.has_outputs_last else usual

    def placements(self) -> Iterator[Placement]:
        outputs, each = self.usual_shape[bool(self.experts)], len(self.parts) // (self.experts or 1)
        for expert in range(self.experts or 1):
            first = 0
            for part in self.parts[expert * each : (expert + 1) * each]:
                run = part.shape[0] // self.groups
                yield Placement(part, expert, range(first, outputs, outputs // self.groups), run)
                first += run

    def read(self, weights: StoredArrays) -> np.ndarray:
        if len(self.parts) == 1 and not self.experts:
            return self.parts[0].read(weights)
        joined = np.empty(self.shape, np.result_type(*{weights.types[part.path].dtype for part in self.parts}))
        by_expert = (joined.mT if self.has_outputs_last else joined) if self.experts else joined[None]
        for place in self.placements():
            by_expert[place.expert, place.outputs] = place.part.read(weights)
        return joined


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
    family, by_name = architecture.family, dict[str, dict[tuple[int, ...], Tensor]]()
    naming = naming._replace(fuses_experts=naming.fuses_experts or family.fuses_experts)
    interleaved = family.interleaved(architecture)
    for tensor in list_tensors(architecture, naming=naming):
        name, place = _in_files(tensor.name, family, naming)
        by_name.setdefault(name, {})[place] = tensor

    def joined(name: str, by_place: dict[tuple[int, ...], Tensor]) -> FileTensor:
        (*expert, _), parts = max(by_place), tuple(by_place[place] for place in sorted(by_place))
        groups = next((count for module, count in interleaved.items() if f".{module}" in name), 1)
        has_outputs_last = bool(expert) and family.experts_have_outputs_last and parts[0].spec.is_matrix
        return FileTensor(name, parts, expert[0] + 1 if expert else None, groups, has_outputs_last)

    return [joined(name, by_place) for name, by_place in by_name.items()]


def _in_files(name: str, family: Family, naming: Naming) -> tuple[str, tuple[int, ...]]:
    """Returns the name of the file's tensor that holds ours, and our place in it: `([expert,] part)`."""
    place: tuple[int, ...] = (0,)
    if naming.fuses_experts and (own := _EXPERT.fullmatch(name)):
        name = f"{own[1]}.{'down' if own[3] == 'down' else 'gate_up'}_proj" + "_bias" * (own[4] == "bias")
        place = int(own[2]), own[3] == "up"
    for ours, theirs in () if naming.fuses_experts else family.separate_expert_modules.items():
        name = name.replace(f".{ours}.", f".{theirs}.")
    for ours, theirs in family.renamed.items():
        name = name.replace(ours, theirs)
    for stored, modules in family.stored_modules.items():
        for number, module in enumerate(modules):
            if f".{module}." in name:
                return name.replace(f".{module}.", f".{stored}."), (number,)
    return name, place


def _name(path: str, spec: ParameterSpec, naming: Naming, index: tuple[int, ...]) -> str:
    """`layers/mlp/up_proj/kernel` of layer 3 is `model.layers.3.mlp.up_proj.weight`."""
    *modules, leaf = path.split("/")
    if spec.is_stacked:
        modules.insert(1, str(spec.layers[index[0]]))
    if "expert" in spec.axes:
        modules.insert(-1, str(index[1]))
    return (naming.head if spec.role == "head" else naming.decoder) + ".".join([*modules, tensor_leaf(leaf)])


def tensor_leaf(leaf: str) -> str:
    """Returns the last part of a tensor's name, given that of our path."""
    return _LEAVES.get(leaf, leaf)
