"""Which numbered checkpoints the user asked to keep, and whether they will fit on the disk."""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from horizonlm_base.errors import UserError, log
from configs.schema import CheckpointConfig
from trainers.storage.location import NOTHING_LOST, Location

RESUME_STATES_KEPT = 2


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


def require_free_space(folder: Location, config: CheckpointConfig) -> None:
    disk, free = _free_space(folder)
    if free < config.min_free_gb * 1e9:
        raise UserError(
            f"{disk} has {free / 1e9:.1f} GB free, less than trainer.checkpoint.min_free_gb={config.min_free_gb:g}. "
            f"Free some space, or lower that key. {NOTHING_LOST}"
        )


def warn_if_checkpoints_overflow(
    folder: Location, config: CheckpointConfig, planned: list[int], weight_bytes: int, optimizer_bytes: int
) -> None:
    """`planned` are the steps that are still to be saved."""
    full = weight_bytes + optimizer_bytes
    numbered = full if config.save_optimizer else weight_bytes
    count = len(steps_to_keep(dict.fromkeys(planned, 0.0), config))
    # One more of each exists while it is being written. A bucket needs disk only for that.
    needed = numbered + full + (count * numbered + RESUME_STATES_KEPT * full if folder.path else 0)
    disk, free = _free_space(folder)
    if count and needed > free:
        remedy = (
            "Set trainer.checkpoint.keep_last, or raise its interval."
            if folder.path
            else "Point TMPDIR at a larger disk."
        )
        log.warning(
            f"The planned checkpoints ({count} of {numbered / 1e9:.2f} GB, and the resume states) need "
            f"{needed / 1e9:,.1f} GB, and {disk} has {free / 1e9:,.1f} GB free. {remedy}"
        )


def _free_space(folder: Location) -> tuple[Path, int]:
    path = folder.path or Path(tempfile.gettempdir())
    existing = next(parent for parent in (path, *path.parents) if parent.exists())
    return existing, shutil.disk_usage(existing).free
