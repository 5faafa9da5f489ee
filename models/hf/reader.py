"""A folder of safetensors files, seen as our stacked parameters."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from horizonlm_base.errors import UserError, first_line
from models.architecture import Architecture
from models.hf.config import read_json
from models.hf.names import list_file_tensors
from models.parameters import EMBEDDING
from models.weights import Index

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_HEAD_TENSOR = "lm_head.weight"
DTYPES: dict[str, Any] = {"F32": jnp.float32, "BF16": jnp.bfloat16, "F16": jnp.float16}


def weight_files(folder: Path) -> list[str]:
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    return sorted(set(read_json(folder / INDEX_FILE).get("weight_map", {}).values()))


class SafetensorsWeights:
    def __init__(self, folder: Path, architecture: Architecture) -> None:
        self._files: dict[str, Path] = {}
        headers: dict[str, tuple[tuple[int, ...], str]] = {}
        for file in (folder / name for name in weight_files(folder)):
            found = _read_header(file)
            headers |= found
            self._files |= dict.fromkeys(found, file)
        self._specs = architecture.parameters
        self._places: dict[str, list[tuple[str, range]]] = {path: [] for path in self._specs}
        """For each layer of a parameter: the tensor that holds it, and its rows there."""
        dtypes: dict[str, set[Any]] = {path: set() for path in self._specs}
        for tensor in list_file_tensors(architecture):
            dtype, first = _take(headers, tensor.name, tensor.shape, folder), 0
            for part in tensor.parts:
                self._places[part.path].append((tensor.name, range(first, first := first + part.shape[0])))
                dtypes[part.path].add(dtype)
        self.types = {
            path: jax.ShapeDtypeStruct(spec.shape, dtypes[path].pop() if len(dtypes[path]) == 1 else jnp.float32)
            for path, spec in self._specs.items()
        }
        # Old exports store the rotary frequencies; they follow from the config.
        if unused := [name for name in headers if name != _HEAD_TENSOR and not name.endswith(".inv_freq")]:
            raise UserError(f"{folder} has tensors that its config.json has no place for, such as {unused[0]}.")
        if _HEAD_TENSOR in headers and not self._head_is_the_embedding():
            raise UserError(
                f"The config.json of {folder} ties the head to the embedding, but a different lm_head.weight is "
                "stored. Set tie_word_embeddings to false there."
            )

    def read(self, path: str, index: Index) -> np.ndarray:
        spec, places = self._specs[path], self._places[path]
        own = (*index, *[slice(None)] * len(spec.shape))[spec.is_stacked : len(spec.shape)]
        first, *rest = own[::-1] if spec.is_transposed else own

        def read_layer(name: str, rows: range) -> np.ndarray:
            array = self._read_tensor(name, (slice(rows[first].start, rows[first].stop), *rest))
            return array.T if spec.is_transposed else array

        return (
            np.stack([read_layer(*place) for place in places[index[0]]]) if spec.is_stacked else read_layer(*places[0])
        )

    def _read_tensor(self, name: str, index: Index) -> np.ndarray:
        # Opened for each read, so that the pages of a large file do not pile up in this process.
        with safe_open(self._files[name], framework="numpy") as file:
            return file.get_slice(name)[index]

    def _head_is_the_embedding(self) -> bool:
        return np.array_equal(self._read_tensor(_HEAD_TENSOR, (slice(None),)), self.read(EMBEDDING, ()))


def _read_header(file: Path) -> dict[str, tuple[tuple[int, ...], str]]:
    if not file.exists():
        raise UserError(
            f"{file} is missing. HorizonLM reads safetensors weights; transformers can convert other kinds."
        )
    try:
        with safe_open(file, framework="numpy") as opened:
            slices = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118 (not a dict)
            return {name: (tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items()}
    except OSError as error:
        raise UserError(f"Cannot read {file}: {first_line(error)}. Check its permissions.") from error
    except SafetensorError as error:
        raise UserError(f"{file} is damaged ({first_line(error)}). Restore or download it again.") from error


def _take(headers: dict[str, tuple[tuple[int, ...], str]], name: str, shape: tuple[int, ...], folder: Path) -> Any:
    """Remove a tensor from `headers`, check it, and give its type."""
    found, dtype = headers.pop(name, (None, ""))
    if found != shape:
        raise UserError(f"By the config.json of {folder}, {name} should be {shape}, but it is {found or 'missing'}.")
    if dtype not in DTYPES:
        raise UserError(f"{name} in {folder} is of type {dtype}. Use weights in float32, bfloat16 or float16.")
    return DTYPES[dtype]
