"""Reading the modules that a PEFT adapter holds whole: its `modules_to_save`, and embeddings that were resized."""

import dataclasses
import re
from collections.abc import Mapping

import jax
import numpy as np

from horizonlm_base.errors import UserError
from models.architecture import Architecture
from models.hf.names import NAMINGS
from models.hf.peft import PEFT_PREFIX, PeftSettings, take, tensors_in_any_naming
from models.hf.safetensors_header import StoredTensor
from models.hf.weights import pieces_of
from models.parameters import EMBEDDING, HEAD, REWARD_HEAD
from models.pieces import Piece, box_of, read_pieces, shape_of
from models.weight_views import ExtendedWeights
from models.weights import CombinedArrays, Index, StoredArrays

HEAD_MODULE = "lm_head"
_SPARE_COPY = re.compile(r"(.*)\.(?:modules_to_save|original_module)(\.weight)")
"""Beside a resized module, PEFT saves both copies that its wrapper holds."""
_Parts = dict[tuple[int, ...], list[Piece]]
"""What a file holds of a parameter, by the indices of its layer and its expert."""


class WholeModules:
    """`architecture` is `base` with their vocabulary, head and tying, and `others` are the file's remaining tensors."""

    def __init__(
        self, settings: PeftSettings, tensors: Mapping[str, StoredTensor], base: Architecture, label: str
    ) -> None:
        named = {name.removeprefix(PEFT_PREFIX): each for name, each in tensors.items()}
        spare = [name for name in named if (copy := _SPARE_COPY.fullmatch(name)) and copy[1] + copy[2] in named]
        self.others = {name: each for name, each in named.items() if name not in spare}
        embeddings = [name for each in NAMINGS if (name := f"{each.decoder}embed_tokens.weight") in named]
        heads = [name for each in NAMINGS[1:] if (name := f"{each.head}{HEAD_MODULE}.weight") in named]
        listed = {path for path, names in ((EMBEDDING, embeddings), (HEAD, heads)) if any(map(settings.saves, names))}
        has_reward_head = base.has_reward_head or bool(base.family.reward_class and "score.weight" in named)
        # PEFT trains a copy of each listed module, which unties it unless it is told otherwise.
        is_tied = base.tie_word_embeddings and bool(settings.ensure_weight_tying or not listed or has_reward_head)
        if is_tied and heads:
            head = self.others.pop(heads[0])
            self.others.setdefault(embeddings[0] if embeddings else "model.embed_tokens.weight", head)
            listed = {EMBEDDING} if listed else set()
        rows = next((named[name].shape[0] for name in (*embeddings, *heads) if named[name].shape), base.vocab_size)
        shape = dataclasses.replace(base, vocab_size=rows, tie_word_embeddings=is_tied, has_reward_head=has_reward_head)

        self._parts: dict[str, _Parts] = {}
        for tensor in (each for each in tensors_in_any_naming(shape) if each.name in self.others):
            found = take(self.others, tensor.name, tensor.shape, label)
            for place in tensor.placements():
                where = tuple(axis.start for axis in place.part.selection[: place.part.spec.stacking_axes])
                self._parts.setdefault(place.part.path, {})[where] = list(pieces_of(place, tensor, found))
        for path in {EMBEDDING, shape.head_path} - self._parts.keys() if rows != base.vocab_size else ():
            raise UserError(
                f"The PEFT adapter {label} has {rows:,} tokens and its base {base.vocab_size:,}, but it lacks "
                f"{path.partition('/')[0]}. Is that the right base? If so, save it with save_embedding_layers=True."
            )
        frozen = {REWARD_HEAD, EMBEDDING, HEAD} - listed  # A reward head is trained without being named.
        trained = (path for path in self._parts if path not in frozen and shape.parameters[path].role != "constant")
        self.architecture = dataclasses.replace(shape, also_trained=tuple(f"^{path}$" for path in trained))

    def over(self, base: StoredArrays) -> StoredArrays:
        """Returns the base's weights with these modules in place of its own."""
        own = _Replaced(self._parts, ExtendedWeights(base, self.architecture, 0), self.architecture)
        return CombinedArrays(self.architecture.parameters, own, base, own.others)


class _Replaced:
    """The parameters that the file has parts of. Their other layers come from `others`, as does an untied head."""

    def __init__(self, parts: Mapping[str, _Parts], others: StoredArrays, architecture: Architecture) -> None:
        self._parts, self.others, self._specs = parts, others, architecture.parameters
        self.outer_axes: dict[str, int] = {}
        self.types: dict[str, jax.ShapeDtypeStruct] = {}
        for path, own in parts.items():
            dtypes = {np.dtype(each) for each in (others.types[path].dtype, *(part[0].dtype for part in own.values()))}
            self.types[path] = others.types[path].update(dtype=dtypes.pop() if len(dtypes) == 1 else np.float32)

    def read(self, path: str, index: Index) -> np.ndarray:
        array, outer = self.types[path], self._specs[path].stacking_axes
        box = box_of(index, array.shape)
        result, inner = np.empty(shape_of(box), array.dtype), [slice(axis.start, axis.stop) for axis in box[outer:]]
        for at in np.ndindex(result.shape[:outer]):
            where = tuple(axis[number] for axis, number in zip(box, at, strict=False))
            part, pieces = (*(slice(each, each + 1) for each in where), *inner), self._parts[path].get(where)
            result[at] = read_pieces(pieces, array, part) if pieces else self.others.read(path, part)
        return result
