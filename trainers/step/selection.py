"""Which parameters, and which layers of the stacked ones, are trained."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import jax
import numpy as np

from horizonlm_base.errors import UserError
from configs.schema import FrozenLayers, TrainedLayers
from models.architecture import Architecture
from models.parameters import REWARD_HEAD
from models.vision.tower import PROJECTOR, TOWER


@dataclass(frozen=True)
class Selection:
    layers: dict[str, tuple[int, ...] | None]
    """For each trainable path, the trainable rows of its stack, or `None` for the whole array."""
    stacks: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The layers that each stacked parameter holds."""
    trains_inputs: bool = False
    """Whether anything before the first layer is trained, such as the embedding."""

    def __contains__(self, path: str) -> bool:
        return path in self.layers

    @property
    def trained_layers(self) -> dict[str, Sequence[int]]:
        """The trained layers of each trainable stack."""
        stacks = {path: layers for path, layers in self.stacks.items() if path in self}
        return {path: [own[row] for row in self.layers[path] or range(len(own))] for path, own in stacks.items()}

    def lowest_layer(self, depth: int) -> int:
        """Returns the layer at which the backward pass ends, since nothing below it is trained."""
        return 0 if self.trains_inputs else min((layers[0] for layers in self.trained_layers.values()), default=depth)

    def take(self, arrays: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        """Returns the trainable part of each array."""
        return {
            path: arrays[path] if rows is None else arrays[path][np.array(rows)] for path, rows in self.layers.items()
        }

    def put(self, arrays: Mapping[str, jax.Array], parts: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        """Undoes `take`: returns the trainable arrays whole, with `parts` written into them."""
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


def select_trainable(
    architecture: Architecture,
    frozen: Sequence[str | FrozenLayers],
    trained_layers: TrainedLayers | None = None,
    train_vision: str = "none",
) -> Selection:
    """Selects every parameter that neither `frozen` nor `trained_layers` freezes. Adapters freeze their base."""
    specs, stacks, depth = architecture.parameters, architecture.stacks, architecture.num_hidden_layers
    paths = [path for path, spec in architecture.decoder_parameters.items() if spec.role != "constant"]
    trainable_stacks = [path for path in paths if path in stacks]
    layers: dict[str, tuple[int, ...] | None] = dict.fromkeys(paths)

    def keep(path: str, kept: Collection[int]) -> None:
        rows = range(len(stacks[path])) if (remaining := layers[path]) is None else remaining
        layers[path] = tuple(row for row in rows if stacks[path][row] in kept)

    if architecture.adapters:
        also = [path for each in architecture.also_trained for path in _matching(each, paths, "model.lora.also_train")]
        also.append(REWARD_HEAD)  # it is usually new, and too small for an adapter
        layers |= {path: () for path in paths if not specs[path].is_of_adapter and path not in also}
    parts = {"none": (), "projector": (PROJECTOR,), "all": (PROJECTOR, TOWER)}[train_vision]
    of_vision = [
        path for path in architecture.vision_parameters if path.startswith(parts) and specs[path].role != "constant"
    ]
    paths, layers = paths + of_vision, layers | dict.fromkeys(of_vision)
    if trained_layers:
        for path in trainable_stacks:
            keep(path, _chosen_layers(trained_layers, depth))
    for rule in frozen:
        if isinstance(rule, str):
            layers |= dict.fromkeys(_matching(rule, paths, "trainer.frozen"), ())
            continue
        for path in _matching(rule.pattern, trainable_stacks, "trainer.frozen"):
            if outside := [layer for layer in rule.layers if not -depth <= layer < depth]:
                raise UserError(f"trainer.frozen names layer {outside[0]}, and the model has layers 0 to {depth - 1}.")
            keep(path, set(range(depth)) - {layer % depth for layer in rule.layers})
    if not (trainable := {path: rows for path, rows in layers.items() if rows != ()}):
        raise UserError("trainer.frozen leaves nothing to train. Remove or narrow one of its patterns.")
    return Selection(trainable, stacks, any(path in trainable for path in (*architecture.input_paths, *of_vision)))


def _chosen_layers(choice: TrainedLayers, depth: int) -> Collection[int]:
    if choice.count > depth:
        raise UserError(f"trainer.trained_layers.count is {choice.count}, and the model has {depth} layers. Lower it.")
    if choice.which == "interleaved":
        return [(run + 1) * depth // choice.count - 1 for run in range(choice.count)]
    return range(choice.count) if choice.which == "first" else range(depth - choice.count, depth)


def _matching(pattern: str, paths: list[str], key: str) -> list[str]:
    if not (found := [path for path in paths if re.search(pattern, path)]):
        raise UserError(f"The pattern {pattern!r} in {key} matches none of {', '.join(paths)}. Correct it.")
    return found
