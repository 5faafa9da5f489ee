"""Whether the checkpoints that a run plans will fit on its disk."""

import dataclasses
from typing import Any

import jax

from trainers.inputs.opening import Inputs
from trainers.storage.checkpoints.retention import warn_if_checkpoints_overflow
from trainers.storage.location import Location
from trainers.training.starting_point import StartingPoint


def forecast_disk(folder: Location, inputs: Inputs, start: StartingPoint) -> None:
    layout, config = start.layout, inputs.config.trainer.checkpoint
    sizes = (
        _bytes(layout.params),
        _bytes((layout.optimizer_state, [each.own for each in layout.running_companions.values()])),
    )
    warn_if_checkpoints_overflow(folder, config, _steps_saved(inputs, start), *sizes)


def _steps_saved(inputs: Inputs, start: StartingPoint) -> list[int]:
    first, interval = start.progress.step + 1, inputs.config.trainer.checkpoint.interval
    steps = range(first, (start.total_steps or first) + 1)
    if interval == "epoch":
        order = dataclasses.replace(inputs.training.order, epochs=1)
        interval = order.count_batches(order.source.num_rows) or steps.stop
    return [*(step for step in steps if step % interval == 0), *steps[-1:]]


def _bytes(types: Any) -> int:
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(types))
