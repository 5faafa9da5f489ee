"""Which checkpoints are kept, deleting the others, and the room that they take on a disk."""

import itertools
import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from horizonlm_base.errors import UserError
from horizonlm_base.parallel import in_parallel
from configs.schema import CheckpointConfig
from trainers.storage.checkpoints.checkpoint import NUMBERED, RESUME, Checkpoint, DamagedCheckpoint, saved_steps
from trainers.storage.checkpoints.ranking import best_first, scores_of
from trainers.storage.guard import Input, claim
from trainers.storage.location import NOTHING_LOST, Location

RESUME_STATES_KEPT = 2
_CHECKPOINTS_AT_A_TIME = 16


class Owner(NamedTuple):
    """A run, as the one that may delete its own checkpoints."""

    run_id: str
    inputs: Sequence[Input]

    def claim(self, checkpoint: Checkpoint, named_by: str = "trainer.run_dir") -> None:
        claim(checkpoint.location, named_by, self.inputs, lambda _: self._has_written(checkpoint))

    def owns(self, checkpoint: Checkpoint) -> bool:
        try:
            self.claim(checkpoint)
        except UserError:
            return False
        return True

    def own(self, parent: Location) -> list[Checkpoint]:
        found = saved_steps(parent)
        return list(itertools.compress(found, in_parallel(self.owns, found, _CHECKPOINTS_AT_A_TIME)))

    def _has_written(self, checkpoint: Checkpoint) -> bool:
        """A run goes on from the states in its folder or does not start, so those are its own, even if damaged."""
        is_a_state = checkpoint.location.url.endswith(f"/{RESUME}/{checkpoint.location.name}")
        try:
            return is_a_state or not checkpoint.is_committed() or checkpoint.run_id == self.run_id
        except DamagedCheckpoint:
            return False


def steps_to_keep(steps: Collection[int], scores: Mapping[int, float], config: CheckpointConfig) -> set[int]:
    """Of the saved steps, those that any `keep_*` key asks for, and always the newest. With no such key, all."""
    if not (config.keep_last or config.keep_every or config.keep_best):
        return set(steps)
    return {
        *sorted(steps)[-(config.keep_last or 1) :],
        *(step for step in steps if config.keep_every and step % config.keep_every == 0),
        *best_first(scores, config)[: config.keep_best or 0],
    }


def prune(
    folder: Location,
    config: CheckpointConfig,
    owner: Owner,
    step: int,
    intact_states: list[int],
    in_use: Collection[Location],
) -> None:
    """Up to `step`, delete old full states and the numbered checkpoints that the `keep_*` keys let go."""

    def saved(kind: str) -> list[Checkpoint]:
        return [each for each in owner.own(folder / kind) if each.step <= step]

    # A run that stops now may be writing its state of this very step.
    expired = [state for state in saved(RESUME) if state.step not in (*intact_states, step)]
    if config.keep_last or config.keep_every or config.keep_best:
        are_complete = in_parallel(Checkpoint.is_committed, numbered := saved(NUMBERED), _CHECKPOINTS_AT_A_TIME)
        numbered = list(itertools.compress(numbered, are_complete))
        scores = scores_of(numbered, config) if config.keep_best else {}
        kept = steps_to_keep([each.step for each in numbered], scores, config)
        expired += [each for each in numbered if each.step not in kept]
    in_parallel(Checkpoint.remove, [each for each in expired if each.location not in in_use], _CHECKPOINTS_AT_A_TIME)


def remove_all(folder: Location, owner: Owner) -> None:
    for parent in (folder / NUMBERED, folder / RESUME):
        in_parallel(Checkpoint.remove, owner.own(parent), _CHECKPOINTS_AT_A_TIME)
        if not parent.children() and not (parent.path and parent.path.is_symlink()):
            parent.remove()


def require_free_space(folder: Location, config: CheckpointConfig) -> None:
    """A run in a bucket takes no disk."""
    if folder.path and (free := free_space(folder.path)) < config.min_free_gb * 1e9:
        raise UserError(
            f"The disk of {folder} has {free / 1e9:.1f} GB free, less than trainer.checkpoint.min_free_gb="
            f"{config.min_free_gb:g}. Free some space, or lower that key. {NOTHING_LOST}"
        )


def bytes_needed(config: CheckpointConfig, planned: list[int], weight_bytes: int, other_bytes: int) -> int:
    """At the fullest, for the steps `planned`. A full state also has `other_bytes`."""
    full, interval, last = weight_bytes + other_bytes, config.resume_interval, planned[-1:]
    numbered, kept = (
        full if config.save_optimizer else weight_bytes,
        steps_to_keep(planned, dict.fromkeys(planned, 0.0), config),
    )
    states = planned
    if isinstance(interval, int) and last:
        states = [*range(interval, last[0], interval)[-RESUME_STATES_KEPT:], *last]
    # One more of each exists while it is being written. A state shares the files of its step's numbered checkpoint.
    in_states = sum(full - numbered * (step in kept) for step in states[-RESUME_STATES_KEPT - 1 :])
    return min(len(kept) + 1, len(planned)) * numbered + in_states


def free_space(path: Path) -> int:
    return shutil.disk_usage(next(parent for parent in (path, *path.parents) if parent.exists())).free
