"""A folder of safetensors files, seen as our stacked parameters."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from configs.errors import UserError, first_line
from models.architecture import EMBEDDING, HEAD, Architecture, is_stacked
from models.hf.config import read_json
from models.hf.names import is_transposed, tensor_name
from models.weights import Index

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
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
        self.types = {}
        for path, shape in architecture.parameter_shapes().items():
            names = [tensor_name(path, layer) for layer in (range(shape[0]) if is_stacked(path) else [None])]
            one = shape[1:] if is_stacked(path) else shape
            dtypes = {_take(headers, name, one[::-1] if is_transposed(path) else one, folder) for name in names}
            self.types[path] = jax.ShapeDtypeStruct(shape, dtypes.pop() if len(dtypes) == 1 else jnp.float32)
        # Old exports store the rotary frequencies; they follow from the config.
        if unused := [name for name in headers if name != "lm_head.weight" and not name.endswith(".inv_freq")]:
            raise UserError(f"{folder} has tensors that its config.json has no place for, such as {unused[0]}.")
        if "lm_head.weight" in headers and not self._head_is_the_embedding():
            raise UserError(
                f"The config.json of {folder} ties the head to the embedding, but a different lm_head.weight is "
                "stored. Set tie_word_embeddings to false there."
            )

    def read(self, path: str, index: Index) -> np.ndarray:
        if not is_stacked(path):
            return self._read_tensor(tensor_name(path), index, is_transposed(path))
        layers = range(self.types[path].shape[0])[index[0]]
        return np.stack([self._read_tensor(tensor_name(path, i), index[1:], is_transposed(path)) for i in layers])

    def _read_tensor(self, name: str, index: Index, transposed: bool = False) -> np.ndarray:
        # Opened for each read, so that the pages of a large file do not pile up in this process.
        with safe_open(self._files[name], framework="numpy") as file:
            part = file.get_slice(name)[index[::-1] if transposed else index]
        return part.T if transposed else part

    def _head_is_the_embedding(self) -> bool:
        head, embedding = (self._read_tensor(tensor_name(path), (slice(None),)) for path in (HEAD, EMBEDDING))
        return np.array_equal(head, embedding)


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
