"""Which checkpoints are kept, deleting the others, and the room that they take on a disk."""

import itertools
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path

from horizonlm_base.errors import UserError
from horizonlm_base.parallel import in_parallel
from configs.schema import CheckpointConfig
from trainers.storage.checkpoints.checkpoint import NUMBERED, RESUME, Checkpoint, DamagedCheckpoint, list_checkpoints
from trainers.storage.location import NOTHING_LOST, Location

RESUME_STATES_KEPT = 2
_CHECKPOINTS_AT_A_TIME = 16


def steps_to_keep(eval_losses: Mapping[int, float | None], config: CheckpointConfig) -> set[int]:
    """Of the saved steps, those that any `keep_*` key asks for, and always the newest. With no such key, all."""
    steps = sorted(eval_losses)
    if not (config.keep_last or config.keep_every or config.keep_best):
        return set(steps)
    ranked = sorted((loss, step) for step, loss in eval_losses.items() if loss is not None)
    return {
        *steps[-(config.keep_last or 1) :],
        *(step for step in steps if config.keep_every and step % config.keep_every == 0),
        *(step for _, step in ranked[: config.keep_best or 0]),
    }


def prune(
    folder: Location, config: CheckpointConfig, step: int, intact_states: list[int], in_use: Collection[Location]
) -> None:
    """Up to `step`, delete old full states and the numbered checkpoints that the `keep_*` keys let go."""

    def saved(kind: str) -> list[Checkpoint]:
        return [each for each in list_checkpoints(folder / kind) if each.step <= step]

    # A run that stops now may be writing its state of this very step.
    expired = [state for state in saved(RESUME) if state.step not in (*intact_states, step)]
    if config.keep_last or config.keep_every or config.keep_best:
        are_complete = in_parallel(Checkpoint.is_committed, numbered := saved(NUMBERED), _CHECKPOINTS_AT_A_TIME)
        numbered = list(itertools.compress(numbered, are_complete))
        losses = in_parallel(_eval_loss, numbered) if config.keep_best else [None] * len(numbered)
        kept = steps_to_keep({each.step: loss for each, loss in zip(numbered, losses, strict=True)}, config)
        expired += [each for each in numbered if each.step not in kept]
    in_parallel(Checkpoint.remove, [each for each in expired if each.location not in in_use], _CHECKPOINTS_AT_A_TIME)


def _eval_loss(checkpoint: Checkpoint) -> float | None:
    try:
        return checkpoint.metadata.get("progress", {}).get("metrics", {}).get("eval_loss")
    except DamagedCheckpoint:
        return None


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
    numbered, kept = full if config.save_optimizer else weight_bytes, steps_to_keep(dict.fromkeys(planned, 0.0), config)
    states = planned
    if isinstance(interval, int) and last:
        states = [*range(interval, last[0], interval)[-RESUME_STATES_KEPT:], *last]
    # One more of each exists while it is being written. A state shares the files of its step's numbered checkpoint.
    in_states = sum(full - numbered * (step in kept) for step in states[-RESUME_STATES_KEPT - 1 :])
    return min(len(kept) + 1, len(planned)) * numbered + in_states


def free_space(path: Path) -> int:
    return shutil.disk_usage(next(parent for parent in (path, *path.parents) if parent.exists())).free
