"""Finding the state that a run goes on from."""

from collections.abc import Callable
from typing import Any

from horizonlm_base.errors import UserError, log
from sharding import hosts
from trainers.storage.checkpoints.checkpoint import (
    NUMBERED,
    RESUME,
    Checkpoint,
    DamagedCheckpoint,
    saved_steps,
    superseded,
)
from trainers.storage.checkpoints.identity import training_changes
from trainers.storage.location import Location
from trainers.storage.metrics_file import EVAL_SAMPLES_FILE, METRICS_FILE, ROLLOUTS_FILE, SAMPLES_FILE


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
    states = [state for folder in folders for state in saved_steps(folder / RESUME)]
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


def check_fresh_start(folder: Location, current: dict[str, Any], accept_changes: bool) -> str | None:
    """With no state to go on from, make sure that starting over does not mix two runs in one folder.

    Gives the id of the run whose checkpoints are there, if that is this very training.
    """
    committed = [each for each in saved_steps(folder / NUMBERED) if each.is_committed()]
    if not committed:
        return None
    stored = committed[-1].metadata
    # What an older checkpoint does not record is no sign of another training.
    if (changes := training_changes(current | stored, current)) and not accept_changes:
        raise UserError(
            f"{folder} holds checkpoints of another training, and no state to resume. Give this run another name; "
            f"initialization={folder} starts from those weights."
        )
    log.warning(f"{folder} has checkpoints but no state in {RESUME}/, so training starts from the beginning.")
    for name in (METRICS_FILE, SAMPLES_FILE, ROLLOUTS_FILE, EVAL_SAMPLES_FILE):
        if hosts.is_leader() and name in folder.children():
            (folder / name).copy_to(aside := superseded(folder, name))
            log.warning(f"The earlier {name.partition('.')[0]} are in {aside}.")
    return None if changes else committed[-1].run_id
