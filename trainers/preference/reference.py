"""Opening and loading the reference, so that it is the original however often a run resumes."""

import hashlib
import json
from typing import Any

import numpy as np

from collators.chat.tokenizer import has_tokenizer, load_tokenizer
from configs.errors import UserError, log
from configs.schema import RunConfig
from models.growth import GrownWeights
from models.hf.writer import list_tensors
from models.llama import Params
from models.weights import StoredArrays, load_arrays
from trainers.checkpoints.checkpoint import Checkpoint
from trainers.step.state import StateLayout
from trainers.stored_model import StoredModel


def check_vocabulary(model: StoredModel, tokenizer: Any) -> None:
    vocabulary, folder = tokenizer.get_vocab(), model.tokenizer_folder()
    differs = has_tokenizer(folder) and load_tokenizer(folder, model.label).get_vocab() != vocabulary
    if differs or max(vocabulary.values()) >= model.architecture.vocab_size:
        raise UserError(f"trainer.ref_model={model.label} has another vocabulary. Take a model with this tokenizer.")


def original_weights(layout: StateLayout, model: StoredModel) -> StoredArrays:
    assert layout.reference is not None
    return GrownWeights(model.weights(), layout.reference.architecture, seed=0)  # it has no adapters to draw


def fingerprint_weights(model: StoredModel) -> str:
    if model.commit:
        return f"{model.label}@{model.commit}"
    digest, weights = hashlib.sha256(), model.weights()
    for tensor in list_tensors(weights):
        array = np.ascontiguousarray(weights.read(tensor.path, tensor.selection))
        digest.update(json.dumps([tensor.name, array.dtype.name]).encode())
        digest.update(array.view(np.uint8).data)
    return digest.hexdigest()[:32]


def load_reference(
    layout: StateLayout, config: RunConfig, other: StoredModel | None, policy: Any, continued: Checkpoint | None
) -> Params:
    """A full state holds the reference. What it lacks is in `other`, or has been frozen so far in `policy`."""
    wanted, arrays = layout.held_reference, {}
    if wanted and continued:
        before = continued.metadata["config"]["trainer"]
        if "reference" in continued.metadata["checkpoint_items"] and before["ref_model"] == config.trainer.ref_model:
            saved = continued.arrays("reference")
            arrays = load_arrays(saved, {path: array for path, array in wanted.items() if path in saved.types})
        elif other is None:
            log.warning(f"{continued.location} holds no reference for this run, so its weights become the reference.")
    if missing := {path: array for path, array in wanted.items() if path not in arrays}:
        arrays |= load_arrays(original_weights(layout, other) if other else policy, missing)
    return arrays
