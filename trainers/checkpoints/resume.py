"""Finding the state that a run goes on from, and bringing it onto the present mesh."""

from collections.abc import Callable
from typing import Any

import jax

from configs.errors import UserError, log
from models.weights import StoredArrays, load_arrays
from sharding import hosts
from trainers.checkpoints.arrays import by_path
from trainers.checkpoints.checkpoint import (
    NUMBERED,
    RESUME,
    Checkpoint,
    DamagedCheckpoint,
    list_checkpoints,
    superseded,
)
from trainers.checkpoints.identity import READING, listed, training_changes
from trainers.running.progress import Progress
from trainers.step.state import StateLayout, TrainState
from trainers.storage.location import Location
from trainers.tracking.metrics_file import METRICS_FILE

_CONFIRM = "trainer.checkpoint.accept_changes=true"
_ROW_ORDER = ("the data", "data.shuffle_window", "data.dataset", "data.mixture", "data.held_out")


def verify_together(state: Checkpoint) -> None:
    problem = None
    try:
        state.verify(slice(hosts.index(), None, hosts.count()))
    except DamagedCheckpoint as error:
        problem = error.problem
    if problem := next(filter(None, hosts.exchange(f"checking {state.location.name}", problem)), None):
        raise DamagedCheckpoint(state.location, problem)


def newest_intact_state(
    folders: list[Location], verify: Callable[[Checkpoint], None] = Checkpoint.verify
) -> Checkpoint | None:
    """The newest full state in any of the run's folders; at the same step, that of the first folder."""
    states = [state for folder in folders for state in list_checkpoints(folder / RESUME)]
    damaged = []
    for state in sorted(states, key=lambda state: -state.step):
        try:
            verify(state)
        except DamagedCheckpoint as error:
            log.warning(f"{error.finding} Passing over it.")
            damaged += [state] if state.is_committed() else []
        else:
            return state
    if damaged:
        raise UserError(
            f"Every saved state of this run is damaged. Restore {damaged[0].location} from a copy, or start a run "
            f"with another name and initialization={folders[0]} initialization_step=<an intact checkpoint>."
        )
    return None


def resumed_progress(state: Checkpoint, current: dict[str, Any], accept_changes: bool) -> Progress:
    """Where `state` stood, unless the training has changed since and the user has not confirmed that."""
    changes = training_changes(state.metadata, current)
    if changes and not accept_changes:
        raise UserError(
            f"{state.location} was trained differently:{listed(changes)}\n"
            f"Undo that, give this run another name, or go on all the same with {_CONFIRM}."
        )
    progress = Progress.from_dict(state.metadata["progress"])
    if changes:
        log.warning(f"Going on from step {progress.step} with these changes:{listed(changes)}")
    if any(what.startswith(_ROW_ORDER) for what in changes):
        progress.position = progress.position.without_cursor()
    if current["config"]["data"]["skip_batches"] < progress.batches_skipped:
        raise UserError(
            f"This run has skipped {progress.batches_skipped} batches, so data.skip_batches cannot be less."
        )
    return progress


def check_fresh_start(folder: Location, current: dict[str, Any], accept_changes: bool) -> None:
    """With no state to go on from, make sure that starting over does not mix two runs in one folder."""
    committed = [checkpoint for checkpoint in list_checkpoints(folder / NUMBERED) if checkpoint.is_committed()]
    if not committed:
        return
    stored = committed[-1].metadata
    # What an older checkpoint does not record is no sign of another training.
    if not accept_changes and training_changes(current | stored, current).keys() - {READING}:
        raise UserError(
            f"{folder} holds checkpoints of another training, and no state to resume. Give this run another name; "
            f"initialization={folder} starts from those weights."
        )
    log.warning(f"{folder} has checkpoints but no state in {RESUME}/, so training starts from the beginning.")
    if hosts.is_leader() and METRICS_FILE in folder.children():
        (folder / METRICS_FILE).copy_to(aside := superseded(folder, METRICS_FILE))
        log.warning(f"The earlier metrics are in {aside}.")


def load_state(layout: StateLayout, weights: StoredArrays, optimizer: StoredArrays | None) -> TrainState:
    params = load_arrays(weights, layout.params)
    if optimizer is None:
        return TrainState(params, layout.initial_optimizer_state(params), {})
    wanted = by_path(layout.optimizer_state)
    found = {
        path: array
        for path, array in wanted.items()
        if path in optimizer.types and optimizer.types[path].shape == array.shape
    }
    arrays = {} if len(found) == len(wanted) else by_path(layout.initial_optimizer_state(params))
    if missing := [path for path, array in wanted.items() if path not in found and array.size]:
        log.warning(
            f"{len(missing)} arrays of the optimizer state were not saved and start afresh, such as {missing[0]}."
        )
    for path, array in found.items():
        arrays |= load_arrays(optimizer, {path: array})
    return TrainState(
        params, jax.tree.unflatten(jax.tree.structure(layout.optimizer_state), map(arrays.get, wanted)), {}
    )
