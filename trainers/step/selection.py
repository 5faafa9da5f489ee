"""Which parameters, and which layers of the stacked ones, are trained."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from configs.errors import UserError
from configs.schema import FrozenLayers
from models.architecture import is_stacked


@dataclass(frozen=True)
class Selection:
    layers: dict[str, tuple[int, ...] | None]
    """For each trainable path, its trainable layers, or `None` for the whole array."""

    def __contains__(self, path: str) -> bool:
        return path in self.layers

    def take(self, arrays: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        """The trainable part of each array."""
        return {
            path: arrays[path] if rows is None else arrays[path][np.array(rows)] for path, rows in self.layers.items()
        }

    def put(self, arrays: Mapping[str, jax.Array], parts: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        """The inverse of `take`: the trainable arrays, whole, with `parts` in place."""
        return {
            path: parts[path] if rows is None else arrays[path].at[np.array(rows)].set(parts[path])
            for path, rows in self.layers.items()
        }

    def shapes(self, whole: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        return {
            path: whole[path] if rows is None else (len(rows), *whole[path][1:]) for path, rows in self.layers.items()
        }

    def count(self, whole: Mapping[str, tuple[int, ...]]) -> int:
        return sum(map(math.prod, self.shapes(whole).values()))


def select_trainable(shapes: Mapping[str, tuple[int, ...]], frozen: Sequence[str | FrozenLayers]) -> Selection:
    layers: dict[str, tuple[int, ...] | None] = dict.fromkeys(shapes)
    for rule in frozen:
        if isinstance(rule, str):
            layers |= dict.fromkeys(_matching(rule, list(shapes)), ())
            continue
        for path in _matching(rule.pattern, list(filter(is_stacked, shapes))):
            depth, remaining = shapes[path][0], layers[path]
            if outside := [layer for layer in rule.layers if not -depth <= layer < depth]:
                raise UserError(f"trainer.frozen names layer {outside[0]}, and the model has layers 0 to {depth - 1}.")
            named = {layer % depth for layer in rule.layers}
            layers[path] = tuple(i for i in (range(depth) if remaining is None else remaining) if i not in named)
    if not (trainable := {path: rows for path, rows in layers.items() if rows != ()}):
        raise UserError("trainer.frozen leaves nothing to train. Remove or narrow one of its patterns.")
    return Selection(trainable)


def _matching(pattern: str, paths: list[str]) -> list[str]:
    if not (found := [path for path in paths if re.search(pattern, path)]):
        raise UserError(f"The pattern {pattern!r} in trainer.frozen matches none of {', '.join(paths)}. Correct it.")
    return found
