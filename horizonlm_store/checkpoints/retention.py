"""Which checkpoints are kept and which is the best, deleting the others, and the room that they take on a disk."""

import contextlib
import itertools
import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from horizonlm_base.errors import UserError
from horizonlm_base.location import NOTHING_LOST, Location, in_parallel
from configs.schema import CheckpointConfig
from horizonlm_store.checkpoints.checkpoint import NUMBERED, RESUME, Checkpoint, DamagedCheckpoint, saved_steps
from horizonlm_store.guard import Input, claim

RESUME_STATES_KEPT = 2
_RANKING_KEYS = ("keep_best", "best_metric", "best_is")
_CHECKPOINTS_AT_A_TIME = 16


class Owner(NamedTuple):
    """Tells which checkpoints a run may replace or delete: those that it wrote, unless they are among its inputs."""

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
    """Choose the steps that any `keep_*` key asks for, and the newest. With no such key, every step is kept."""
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
    """Stop if the disk has less room than `min_free_gb`. A run in a bucket takes no disk."""
    if folder.path and (free := free_space(folder.path)) < config.min_free_gb * 1e9:
        raise UserError(
            f"The disk of {folder} has {free / 1e9:.1f} GB free, less than trainer.checkpoint.min_free_gb="
            f"{config.min_free_gb:g}. Free some space, or lower that key. {NOTHING_LOST}"
        )


def bytes_needed(config: CheckpointConfig, planned: list[int], weight_bytes: int, other_bytes: int) -> int:
    """Estimate the most space that saving the `planned` steps takes. A full state adds `other_bytes` to the weights."""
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


def best_first(scores: Mapping[int, float], config: CheckpointConfig) -> list[int]:
    """Sort the steps from the best score to the worst. Of equal scores, the earlier is the better."""
    return sorted(scores, key=lambda step: (config.badness(scores[step]), step))


def scores_of(checkpoints: Sequence[Checkpoint], config: CheckpointConfig) -> dict[int, float]:
    """Collect the checkpoints' scores by step. The newest also lists evaluations that came after a step was saved."""
    stored = dict(zip((each.step for each in checkpoints), in_parallel(_metadata, checkpoints), strict=True))
    newest, metric = stored[max(stored)] if stored else {}, config.ranked_metric
    alike = {step: each.get("progress", {}) for step, each in stored.items() if is_evaluated_alike(each, newest)}
    scores = {step: progress.get("metrics", {}).get(metric) for step, progress in alike.items()}
    scores |= ranked_scores(newest, metric)
    return {step: score for step, score in scores.items() if step in stored and score is not None}


def is_evaluated_alike(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> bool:
    """Tell from their metadata whether two checkpoints measured `best_metric` on the same rows or tasks."""
    trainers = [each.get("config", {}).get("trainer", {}) for each in (earlier, later)]
    if "tasks/" in trainers[1].get("checkpoint", {}).get("best_metric", ""):
        return trainers[0].get("tasks") == trainers[1].get("tasks")
    return earlier.get("evaluated") in (None, later.get("evaluated"))


def ranking_keys(checkpoint: Checkpoint) -> CheckpointConfig:
    stored = checkpoint.metadata["config"].get("trainer", {}).get("checkpoint", {})
    return CheckpointConfig(**{key: stored[key] for key in _RANKING_KEYS if key in stored})


def best_step(checkpoints: Sequence[Checkpoint], place: object) -> int:
    """Find the best step, by the ranking keys that the newest checkpoint was saved with."""
    newest = max(checkpoints, key=lambda each: each.step)
    config = ranking_keys(newest)
    saved = scores_of(checkpoints, config)
    promised = ranked_scores(_metadata(newest), config.ranked_metric) if config.keep_best else {}
    if not (ranked := best_first(saved | promised, config)):
        raise UserError(
            f"No checkpoint of {place} has {config.ranked_metric}, so none is the best. Name the step `last`."
        )
    if ranked[0] not in (each.step for each in checkpoints):
        raise UserError(f"The best step of {place} is {ranked[0]}, whose checkpoint is gone. Name another, or `last`.")
    return ranked[0]


def defaults_to_best(checkpoints: Sequence[Checkpoint]) -> bool:
    """Tell whether naming the run means its best step and not its last, as it does with `keep_best`."""
    config = ranking_keys(max(checkpoints, key=lambda each: each.step))
    return bool(config.keep_best and scores_of(checkpoints, config))


def _metadata(checkpoint: Checkpoint) -> dict[str, Any]:
    with contextlib.suppress(DamagedCheckpoint):
        return checkpoint.metadata
    return {}


def ranked_scores(metadata: Mapping[str, Any], metric: str) -> dict[int, float]:
    progress = metadata.get("progress", {})
    return {int(step): score for step, score in progress.get("scores", {}).get(metric, {}).items()}
