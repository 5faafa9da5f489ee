"""The models that a run started from: recorded when it begins, and found again by every later use."""

import hashlib
from typing import Any

import numpy as np

from horizonlm_base.errors import UserError, log
from configs.keys import flatten
from trainers.storage.checkpoints.checkpoint import COMMIT
from trainers.storage.stored_model import NO_ADAPTER, StoredModel, open_model

INITIALIZATION = "initialization"
SURROUNDINGS, TOWERS = "surroundings", "towers"
"""In an origin's record: what its files held beside the decoder, if anything, and the value for a whole model's."""
BASE = "base"
"""In the record of a PEFT adapter."""
_VALUES_SAMPLED = 64


def describe_origin(model: StoredModel, name: str | None) -> dict[str, Any]:
    step = model.checkpoint.step if model.checkpoint else None
    record = {"name": name, "step": step, "commit": model.commit, "sample": _sample(model)}
    if surroundings := _surroundings_of(model):
        record[SURROUNDINGS] = surroundings
    return record | ({BASE: model.base.label} if model.base else {})


def named_by(metadata: dict[str, Any], key: str) -> str | None:
    """The model that a run had under a config key, or under the name of a companion that has no key."""
    return flatten(metadata["config"]).get(key, metadata.get("origins", {}).get(key, {}).get("name"))


def open_origin(metadata: dict[str, Any], key: str = INITIALIZATION, check_weights: bool = True) -> StoredModel:
    """The very model that `key` named when the run of `metadata` began."""
    config, record = metadata["config"], metadata.get("origins", {}).get(key)
    if not (reference := record["name"] if record else named_by(metadata, key)):
        raise UserError("The run was trained from scratch.")
    step, revision, base = None, None, None
    if key == INITIALIZATION:
        step, base = config.get("initialization_step"), config.get("initialization_base")
        revision = metadata.get("fingerprints", {}).get(COMMIT) or config.get("initialization_revision")
    if record:
        step, revision = record["step"], record["commit"] or revision
        base = base if BASE in record else NO_ADAPTER
    try:
        model = open_model(reference, step, revision, base)
    except UserError as error:
        raise UserError(f"What the run began with as its {key} is gone: {error}") from error
    if record and check_weights and _sample(model) != record["sample"]:
        raise UserError(f"What the run began with as its {key} is gone: {model.label} now holds other weights.")
    if not record and step is None and model.checkpoint and model.label != reference:
        log.warning(f"The run does not say which step of {reference} it took, so this is the newest, {model.label}.")
    return model


def open_companion(metadata: dict[str, Any], name: str, key: str) -> StoredModel:
    """As the run began with it. A run that took over another's state took over its companions too."""
    if named_by(metadata, key):
        return open_origin(metadata, key)
    model = open_origin(metadata)
    is_taken_over = metadata["config"]["trainer"]["checkpoint"]["load_state"] and model.checkpoint
    if is_taken_over and model.checkpoint and name in (before := model.checkpoint.metadata)["checkpoint_items"]:
        return model if named_by(before, key) else open_companion(before, name, key)
    return model


def recorded_surroundings(metadata: dict[str, Any]) -> str | None:
    return metadata.get("origins", {}).get(INITIALIZATION, {}).get(SURROUNDINGS)


def _surroundings_of(model: StoredModel) -> str | None:
    if model.base:
        return _surroundings_of(model.base)
    if model.checkpoint:
        return recorded_surroundings(model.checkpoint.metadata)
    if (found := model.surroundings()) is None:
        return None
    return TOWERS if found.config else "spare tensors" if found.tensors else "fused layout"


def _sample(model: StoredModel) -> str:
    """A hash of a few values of each parameter, in the first and the last layer."""
    arrays, digest = model.checkpoint.arrays("params") if model.checkpoint else model.parts(), hashlib.sha256()
    stacks = model.held_architecture.stacks
    for path, array in sorted(arrays.types.items()):
        corner = (*[slice(1)] * (array.ndim - 1), slice(min(_VALUES_SAMPLED, array.shape[-1])))
        for first in (0, array.shape[0] - 1) if path in stacks else [None]:
            index = corner if first is None else (slice(first, first + 1), *corner[1:])
            digest.update(np.asarray(arrays.read(path, index), np.float32).tobytes())
    return digest.hexdigest()[:16]
