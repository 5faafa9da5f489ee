"""Reading a vision tower from a `config.json` and from the tensors beside a decoder's, and writing it back."""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import ValidationError

from horizonlm_base.errors import UserError
from horizonlm_base.limits import check_model_sizes
from models.hf.config import TEXT_CONFIG, VISION_CONFIG
from models.hf.names import tensor_leaf
from models.hf.safetensors_header import FLOATS, StoredTensor
from models.hf.weights import Entry
from models.parameters import ParameterSpec, Table
from models.vision.gemma4 import Gemma4Tower
from models.vision.qwen3_5 import QwenTower
from models.vision.siglip import Gemma3Tower, Idefics3Tower
from models.vision.tower import Tower
from models.weights import Index, StoredArrays

TOWERS: dict[str, type[Tower]] = {
    "idefics3": Idefics3Tower,
    "qwen3_5": QwenTower,
    "qwen3_5_moe": QwenTower,
    "gemma3": Gemma3Tower,
    "gemma4": Gemma4Tower,
}
"""The towers by the `model_type` of their whole model."""

_OUTER_KEYS = re.compile(r"\w+_token_(id|index)|mm_tokens_per_image|scale_factor")
_WRAPPERS = re.compile(r"^model\.|(?<=vision_tower\.)vision_model\.")
"""Versions of transformers differ in whether a tensor's name has these."""


def tower_from_hf(config: Mapping[str, Any], origin: str) -> Tower:
    vision, text = config[VISION_CONFIG], config.get(TEXT_CONFIG) or {}
    values = (
        vision
        | (vision.get("rope_parameters") or {})
        | {key: config[key] for key in filter(_OUTER_KEYS.fullmatch, config)}
    )
    values |= {"type": config["model_type"], "use_bidirectional_attention": text.get("use_bidirectional_attention")}
    return tower_from_values(values, origin)


def tower_from_values(values: Mapping[str, Any], origin: str) -> Tower:
    """Builds a tower from its fields, as a checkpoint stores them."""
    try:
        tower = TOWERS[values["type"]].model_validate(values, by_name=True)
        check_model_sizes(dict(tower))
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{first['loc'][0]} is {first['input']!r:.60}" if first["loc"] else first["msg"]
        raise UserError(f"HorizonLM does not support the vision tower of {origin}: {problem}.") from error
    except ValueError as error:
        raise UserError(f"The vision tower of {origin} is too large: {error}. Correct its config.json.") from error
    return tower


def _file_names(tower: Tower, path: str, spec: ParameterSpec) -> Iterator[str]:
    """Yields the name of the file's tensor for each of a parameter's layers, or its only one."""
    *modules, leaf = path.split("/")
    for layer in np.ndindex(spec.shape[: spec.stacking_axes]):
        name = ".".join([*modules[:2], *map(str, layer), *modules[2:], tensor_leaf(leaf)])
        yield functools.reduce(lambda text, pair: text.replace(*pair), tower.renamed.items(), name)


class TowerWeights:
    """A tower's parameters, from the tensors that a folder holds beside its decoder's."""

    outer_axes: Mapping[str, int] = {}

    def __init__(self, tower: Tower, table: Table, tensors: Mapping[str, StoredTensor], origin: str) -> None:
        stored = {_WRAPPERS.sub("", name): tensor for name, tensor in tensors.items()}

        def find(name: str, spec: ParameterSpec) -> StoredTensor:
            shape = spec.shape[spec.stacking_axes :][:: -1 if spec.is_transposed else 1]
            if (found := stored.get(name)) is None or found.shape != shape or found.code not in FLOATS:
                instead = f"{found.code} {found.shape}" if found else "missing"
                raise UserError(f"By the config.json of {origin}, {name} should be {shape}, but it is {instead}.")
            return found

        self._table = table
        self._tensors = {
            path: [find(name, spec) for name in _file_names(tower, path, spec)] for path, spec in table.items()
        }
        self.types = {
            path: jax.ShapeDtypeStruct(table[path].shape, jnp.result_type(*{each.type.dtype for each in own}))
            for path, own in self._tensors.items()
        }

    def read(self, path: str, index: Index) -> np.ndarray:
        spec, tensors = self._table[path], self._tensors[path]
        arrays = [
            each.read().T if spec.is_transposed else each.read()
            for each in tensors[index[0] if spec.stacking_axes else slice(1)]
        ]
        return np.stack(arrays)[:, *index[1:]] if spec.stacking_axes else arrays[0][index]


def tower_entries(
    tower: Tower, table: Table, weights: StoredArrays, originals: Mapping[str, StoredTensor], dtype: Any
) -> dict[str, Entry]:
    """Returns the tensors of `table` to write, under the names that they have among the `originals`."""
    names, entries = {_WRAPPERS.sub("", name): name for name in originals}, {}

    def read(path: str, layer: int) -> np.ndarray:
        spec = table[path]
        shape = spec.shape[spec.stacking_axes :]
        index = (slice(layer, layer + 1),) * spec.stacking_axes + (slice(None),) * len(shape)
        array = weights.read(path, index).reshape(shape)
        return array.T if spec.is_transposed else array

    for path, spec in table.items():
        for layer, name in enumerate(map(names.__getitem__, _file_names(tower, path, spec))):
            entries[name] = Entry(originals[name].type.update(dtype=dtype), functools.partial(read, path, layer))
    return entries
