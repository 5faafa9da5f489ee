"""Which of a run's checkpoints is the best, by `trainer.checkpoint.best_metric`."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from horizonlm_base.errors import UserError
from horizonlm_base.parallel import in_parallel
from configs.schema import CheckpointConfig
from trainers.storage.checkpoints.checkpoint import Checkpoint, DamagedCheckpoint

_KEYS = ("keep_best", "best_metric", "best_is")


def best_first(scores: Mapping[int, float], config: CheckpointConfig) -> list[int]:
    """The steps. Of equal scores, the earlier is the better."""
    return sorted(scores, key=lambda step: (config.badness(scores[step]), step))


def scores_of(checkpoints: Sequence[Checkpoint], config: CheckpointConfig) -> dict[int, float]:
    """By step, for those that have one. The newest also knows of an evaluation that came after its step was saved."""
    metric, progresses = config.ranked_metric, in_parallel(_progress, checkpoints)
    steps = [each.step for each in checkpoints]
    own = {step: progress.get("metrics", {}).get(metric) for step, progress in zip(steps, progresses, strict=True)}
    later = _ranked_scores(progresses[steps.index(max(steps))], metric) if steps else {}
    return {step: score for step, score in (own | later).items() if step in steps and score is not None}


def ranking_keys(checkpoint: Checkpoint) -> CheckpointConfig:
    stored = checkpoint.metadata["config"].get("trainer", {}).get("checkpoint", {})
    return CheckpointConfig(**{key: stored[key] for key in _KEYS if key in stored})


def best_step(checkpoints: Sequence[Checkpoint], place: object) -> int:
    """By the keys that the newest was saved with."""
    newest = max(checkpoints, key=lambda each: each.step)
    config = ranking_keys(newest)
    saved = scores_of(checkpoints, config)
    promised = _ranked_scores(_progress(newest), config.ranked_metric) if config.keep_best else {}
    if not (ranked := best_first(saved | promised, config)):
        raise UserError(
            f"No checkpoint of {place} has {config.ranked_metric}, so none is the best. Name the step `last`."
        )
    if ranked[0] not in (each.step for each in checkpoints):
        raise UserError(f"The best step of {place} is {ranked[0]}, whose checkpoint is gone. Name another, or `last`.")
    return ranked[0]


def stands_for_its_best(checkpoints: Sequence[Checkpoint]) -> bool:
    """A run with `keep_best` does, once it has been evaluated."""
    config = ranking_keys(max(checkpoints, key=lambda each: each.step))
    return bool(config.keep_best and scores_of(checkpoints, config))


def _progress(checkpoint: Checkpoint) -> dict[str, Any]:
    with contextlib.suppress(DamagedCheckpoint):
        return checkpoint.metadata.get("progress", {})
    return {}


def _ranked_scores(progress: Mapping[str, Any], metric: str) -> dict[int, float]:
    return {int(step): score for step, score in progress.get("scores", {}).get(metric, {}).items()}
