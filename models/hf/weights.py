"""Reading and writing a model's safetensors files as our stacked parameters, a slice or a tensor at a time."""

import functools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from horizonlm_base.errors import UserError, first_line
from horizonlm_base.limits import parse_json, read_stored
from configs.schema.model import Quantization
from models.architecture import Architecture
from models.hf.names import NAMINGS, FileTensor, Naming, Placement, list_file_tensors
from models.hf.safetensors_header import (
    FLOATS,
    SizedFile,
    StoredTensor,
    encode_header,
    raw_bytes,
    read_headers,
)
from models.hf.schemes import Scheme
from models.hf.widening import Widened, code_pieces, widen
from models.parameters import EMBEDDING, ParameterSpec
from models.pieces import Piece, box_of, overlap, read_pieces, row_major_strides
from models.quantization import Quantized
from models.weights import Index, StoredArrays, byte_size

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
MAX_FILE_BYTES = 5 * 10**9
Content = Iterator[bytes | memoryview]
T = TypeVar("T")
_EMBEDDING_TENSOR, _HEAD_TENSOR = "embed_tokens.weight", "lm_head.weight"
_FUSED_EXPERTS = re.compile(r"model\..*\.experts\.down_proj")
_ROWS_COMPARED = 8192


class Place(SizedFile, Protocol):
    """A folder or a file: on a disk, in a bucket or on the Hub."""

    def __truediv__(self, name: str) -> Self: ...

    def children(self) -> list[str]: ...

    def read(self) -> bytes | None: ...


def weight_files(folder: Place) -> list[str]:
    if SINGLE_FILE in folder.children() or (index := read_stored(folder / INDEX_FILE)) is None:
        return [SINGLE_FILE]
    try:
        return sorted(set(parse_json(index, folder / INDEX_FILE)["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{folder / INDEX_FILE} is damaged ({first_line(error)}). Restore it.") from error


class SafetensorsWeights:
    def __init__(self, folder: Place, architecture: Architecture, scheme: Scheme | None = None) -> None:
        files, present = weight_files(folder), set(folder.children())
        if missing := [name for name in files if name.partition("/")[0] not in present]:
            raise UserError(
                f"{folder / missing[0]} is missing. HorizonLM reads safetensors weights; transformers can convert "
                "other kinds."
            )
        stored = read_headers([folder / name for name in files])
        stored = widen(stored, scheme, folder) if scheme else stored
        specs = architecture.parameters
        self._pieces: dict[str, list[Piece]] = {path: [] for path in specs}
        naming = next((each for each in NAMINGS if each.decoder + _EMBEDDING_TENSOR in stored), NAMINGS[0])
        self.naming = naming._replace(fuses_experts=any(_FUSED_EXPERTS.fullmatch(name) for name in stored))
        for tensor in list_file_tensors(architecture, self.naming):
            if _is_mxfp4(stored.get(tensor.name)):  # Its blocks run along the inputs, which therefore come last.
                tensor = tensor._replace(has_outputs_last=False)
            found = _take(stored, tensor.name, tensor.shape, folder)
            for place in tensor.placements():
                self._pieces[place.part.path] += pieces_of(place, tensor, found)
        self.types = {
            path: jax.ShapeDtypeStruct(spec.shape, _dtype(self._pieces[path])) for path, spec in specs.items()
        }
        self.outer_axes = {path: _outer_axis(spec) for path, spec in specs.items() if spec.is_matrix}
        head = stored.pop(self.naming.head + _HEAD_TENSOR, None)
        self.spare = {name: tensor for name, tensor in stored.items() if self._is_spare(name, architecture)}
        """The tensors that are no part of the decoder, such as a vision tower."""
        # Old exports store the rotary frequencies; they follow from the config.
        if unused := [name for name in stored if name not in self.spare and not name.endswith(".inv_freq")]:
            raise UserError(f"{folder} has tensors that its config.json has no place for, such as {unused[0]}.")
        is_tied = architecture.head_path == EMBEDDING
        if is_tied and head and not self._is_the_embedding(head):
            raise UserError(
                f"The config.json of {folder} ties the head to the embedding, but a different lm_head.weight is "
                "stored. Set tie_word_embeddings to false there."
            )

    def read(self, path: str, index: Index) -> np.ndarray:
        return read_pieces(self._pieces_near(path, index), self.types[path], index)

    def read_codes(self, path: str, index: Index, codec: Quantization, block: int) -> Quantized | None:
        wanted = box_of(index, shape := self.types[path].shape)
        found = [
            code_pieces(each, codec, block) for each in self._pieces_near(path, index) if all(overlap(wanted, each.box))
        ]
        if len(pairs := list(filter(None, found))) < len(found):
            return None

        def read(pieces: list[Piece], weights: int) -> np.ndarray:
            array = jax.ShapeDtypeStruct((*shape[:-2], shape[-2] // weights, shape[-1]), pieces[0].dtype)
            inputs = slice(wanted[-2].start // weights, wanted[-2].stop // weights)
            return read_pieces(pieces, array, (*index[:-2], inputs, index[-1]))

        return read([codes for codes, _ in pairs], 2), read([scales for _, scales in pairs], block)

    def _pieces_near(self, path: str, index: Index) -> list[Piece]:
        pieces, shape = self._pieces[path], self.types[path].shape
        if (each := len(pieces) // shape[0]) > 1:  # of a stack of experts, only the wanted layers are searched
            rows = box_of(index, shape)[0]
            return pieces[each * rows.start : each * rows.stop]
        return pieces

    def _is_spare(self, name: str, architecture: Architecture) -> bool:
        is_of_a_tower = self.naming.decoder != NAMINGS[0].decoder and not name.startswith(self.naming.decoder)
        return is_of_a_tower or bool(re.search(architecture.family.spare_tensors or "(?!)", name))

    def _is_the_embedding(self, head: StoredTensor) -> bool:
        array, (piece,) = self.types[EMBEDDING], self._pieces[EMBEDDING]
        if head.shape != array.shape or (dtype := FLOATS.get(head.code)) is None:
            return False
        other = Piece(head.file, head.offset, piece.box, row_major_strides(head.shape, dtype), dtype)
        blocks = ((slice(first, first + _ROWS_COMPARED),) for first in range(0, array.shape[0], _ROWS_COMPARED))
        return all(
            np.array_equal(read_pieces([other], array.update(dtype=dtype), rows), self.read(EMBEDDING, rows))
            for rows in blocks
        )


def pieces_of(place: Placement, tensor: FileTensor, stored: StoredTensor) -> Iterator[Piece]:
    """Describes one layer's or one expert's part of a file's tensor as pieces of our parameter."""
    dtype, spec, starts, run = FLOATS[stored.code], place.part.spec, place.starts, place.run
    strides = row_major_strides(stored.shape, dtype)
    offset = stored.offset + place.expert * strides[0]
    output_stride, *others = strides[bool(tensor.experts) :][:: -1 if tensor.has_outputs_last else 1]
    own = output_stride * (starts.step if run == 1 else 1), *others
    strides = (0,) * spec.stacking_axes + own[:: -1 if spec.is_transposed else 1]
    box, axis = [*box_of(place.part.selection, spec.shape)], -1 if spec.is_transposed else spec.stacking_axes
    overhead = 2 if isinstance(stored.file, Widened) else 1
    for number, start in enumerate(starts[:1] if run == 1 else starts):
        box[axis] = box[axis] if run == 1 else range(number * run, (number + 1) * run)
        yield Piece(stored.file, offset + start * output_stride, tuple(box), strides, dtype, overhead)


def _is_mxfp4(tensor: StoredTensor | None) -> bool:
    return tensor is not None and isinstance(tensor.file, Widened) and tensor.file.codec == "mxfp4"


def _outer_axis(spec: ParameterSpec) -> int:
    if "expert" in spec.axes:
        return spec.axes.index("expert")
    return len(spec.shape) - 1 if spec.is_transposed else int(spec.is_stacked)


def _dtype(pieces: list[Piece]) -> Any:
    return pieces[0].dtype if len({piece.dtype for piece in pieces}) == 1 else jnp.float32


def _take(stored: dict[str, StoredTensor], name: str, shape: tuple[int, ...], folder: Place) -> StoredTensor:
    """Removes a tensor from `stored`, and checks its shape and type."""
    if (found := stored.pop(name, None)) and found.code not in FLOATS:
        raise UserError(
            f"{name} in {folder} is of type {found.code}, and no quantization_config in its config.json describes "
            "that. Restore the config, or use weights in float32, bfloat16 or float16."
        )
    if found is None or found.shape != shape:
        instead = found.shape if found else "missing"
        raise UserError(f"By the config.json of {folder}, {name} should be {shape}, but it is {instead}.")
    return found


def fill_files(tensors: Iterable[T], size: Callable[[T], int], max_file_bytes: int) -> list[list[T]]:
    """Divides the tensors among files, in order. A tensor over the limit gets a file of its own."""
    files, room = list[list[T]](), 0
    for tensor in tensors:
        if size(tensor) > room:
            files.append([])
            room = max_file_bytes
        files[-1].append(tensor)
        room -= size(tensor)
    return files


class Entry(NamedTuple):
    """A tensor to write."""

    type: jax.ShapeDtypeStruct
    read: Callable[[], np.ndarray]


def entries_of(
    weights: StoredArrays, architecture: Architecture, dtype: Any, naming: Naming = NAMINGS[0]
) -> dict[str, Entry]:
    """Returns the tensors to write, under the names that the family's files use."""

    def entry(tensor: FileTensor) -> Entry:
        first = tensor.parts[0]
        own = jnp.promote_types(dtype, weights.types[first.path].dtype) if first.spec.is_precise else dtype
        return Entry(jax.ShapeDtypeStruct(tensor.shape, own), functools.partial(tensor.read, weights))

    return {tensor.name: entry(tensor) for tensor in list_file_tensors(architecture, naming)}


def safetensors_files(entries: Mapping[str, Entry], max_file_bytes: int = MAX_FILE_BYTES) -> dict[str, Content]:
    """Returns each file's content by name. No tensor is read until that content is iterated over."""

    def size(name: str) -> int:
        return byte_size(entries[name].type)

    shards = fill_files(entries, size, max_file_bytes)
    if len(shards) == 1:
        return {SINGLE_FILE: file_content(entries)}
    files = {f"model-{number:05d}-of-{len(shards):05d}.safetensors": shard for number, shard in enumerate(shards, 1)}
    index = {
        "metadata": {"total_size": sum(map(size, entries))},
        "weight_map": {tensor: name for name, shard in files.items() for tensor in shard},
    }
    contents = {name: file_content({tensor: entries[tensor] for tensor in shard}) for name, shard in files.items()}
    return contents | {INDEX_FILE: iter([json.dumps(index, indent=2).encode()])}


def file_content(entries: Mapping[str, Entry]) -> Content:
    yield encode_header({name: entry.type for name, entry in entries.items()})
    for entry in entries.values():
        yield raw_bytes(entry.read().astype(entry.type.dtype, order="C", copy=False))
