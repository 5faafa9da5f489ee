"""The models that a run started from: recorded when it begins, and found again by every later use."""

import hashlib
from typing import Any

import numpy as np

from configs.errors import UserError, log
from models.architecture import is_stacked
from trainers.checkpoints.checkpoint import COMMIT
from trainers.stored_model import StoredModel, open_model

INITIALIZATION, REF_MODEL = "initialization", "trainer.ref_model"
_VALUES_SAMPLED = 64


def describe_origin(model: StoredModel, name: str | None) -> dict[str, Any]:
    step = model.checkpoint.step if model.checkpoint else None
    return {"name": name, "step": step, "commit": model.commit, "sample": _sample(model)}


def reference_of(config: dict[str, Any], key: str) -> str | None:
    """What a stored config has under one of the two keys."""
    return config.get(key) if key == INITIALIZATION else config.get("trainer", {}).get("ref_model")


def open_origin(metadata: dict[str, Any], key: str = INITIALIZATION, check_weights: bool = True) -> StoredModel:
    """The very model that `key` named when the run of `metadata` began."""
    config, record = metadata["config"], metadata.get("origins", {}).get(key)
    if not (reference := record["name"] if record else reference_of(config, key)):
        raise UserError("The run was trained from scratch.")
    step, revision = None, None
    if key == INITIALIZATION:
        step = config.get("initialization_step")
        revision = metadata.get("fingerprints", {}).get(COMMIT) or config.get("initialization_revision")
    if record:
        step, revision = record["step"], record["commit"] or revision
    try:
        model = open_model(reference, step, revision)
    except UserError as error:
        raise UserError(f"What the run began with as its {key} is gone: {error}") from error
    if record and check_weights and _sample(model) != record["sample"]:
        raise UserError(f"What the run began with as its {key} is gone: {model.label} now holds other weights.")
    if not record and step is None and model.checkpoint and model.label != reference:
        log.warning(f"The run does not say which step of {reference} it took, so this is the newest, {model.label}.")
    return model


def open_reference(metadata: dict[str, Any]) -> StoredModel:
    """DPO's reference. A run that took over another's state took over its reference too."""
    if reference_of(metadata["config"], REF_MODEL):
        return open_origin(metadata, REF_MODEL)
    model = open_origin(metadata)
    is_taken_over = metadata["config"]["trainer"]["checkpoint"]["load_state"] and model.checkpoint
    if is_taken_over and model.checkpoint and "reference" in (before := model.checkpoint.metadata)["checkpoint_items"]:
        return model if reference_of(before["config"], REF_MODEL) else open_reference(before)
    return model


def _sample(model: StoredModel) -> str:
    """A hash of a few values of each parameter, in the first and the last layer."""
    arrays, digest = model.checkpoint.arrays("params") if model.checkpoint else model.weights(), hashlib.sha256()
    for path, array in sorted(arrays.types.items()):
        corner = (*[slice(1)] * (array.ndim - 1), slice(min(_VALUES_SAMPLED, array.shape[-1])))
        for first in (0, array.shape[0] - 1) if is_stacked(path) else [None]:
            index = corner if first is None else (slice(first, first + 1), *corner[1:])
            digest.update(np.asarray(arrays.read(path, index), np.float32).tobytes())
    return digest.hexdigest()[:16]
