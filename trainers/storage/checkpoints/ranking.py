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
    stored = dict(zip((each.step for each in checkpoints), in_parallel(_metadata, checkpoints), strict=True))
    newest, metric = stored[max(stored)] if stored else {}, config.ranked_metric
    alike = {step: each.get("progress", {}) for step, each in stored.items() if is_evaluated_alike(each, newest)}
    scores = {step: progress.get("metrics", {}).get(metric) for step, progress in alike.items()}
    scores |= ranked_scores(newest, metric)
    return {step: score for step, score in scores.items() if step in stored and score is not None}


def is_evaluated_alike(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> bool:
    """From two metadata: whether `best_metric` is measured on the same rows or tasks."""
    trainers = [each.get("config", {}).get("trainer", {}) for each in (earlier, later)]
    if "tasks/" in trainers[1].get("checkpoint", {}).get("best_metric", ""):
        return trainers[0].get("tasks") == trainers[1].get("tasks")
    return earlier.get("evaluated") in (None, later.get("evaluated"))


def ranking_keys(checkpoint: Checkpoint) -> CheckpointConfig:
    stored = checkpoint.metadata["config"].get("trainer", {}).get("checkpoint", {})
    return CheckpointConfig(**{key: stored[key] for key in _KEYS if key in stored})


def best_step(checkpoints: Sequence[Checkpoint], place: object) -> int:
    """By the keys that the newest was saved with."""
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


def stands_for_its_best(checkpoints: Sequence[Checkpoint]) -> bool:
    """A run with `keep_best` does, once it has been evaluated."""
    config = ranking_keys(max(checkpoints, key=lambda each: each.step))
    return bool(config.keep_best and scores_of(checkpoints, config))


def _metadata(checkpoint: Checkpoint) -> dict[str, Any]:
    with contextlib.suppress(DamagedCheckpoint):
        return checkpoint.metadata
    return {}


def ranked_scores(metadata: Mapping[str, Any], metric: str) -> dict[int, float]:
    progress = metadata.get("progress", {})
    return {int(step): score for step, score in progress.get("scores", {}).get(metric, {}).items()}
