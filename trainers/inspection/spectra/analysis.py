"""The spectra of a stored model, read a matrix at a time on the host."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from horizonlm_base.errors import UserError, log
from models.growth import GrownWeights
from models.hf.names import Tensor, list_tensors
from trainers.inspection.spectra.measures import describe_spectrum, singular_values
from trainers.storage.adapters import as_the_run_held
from trainers.storage.origins import open_origin
from trainers.storage.stored_model import StoredModel


def initial_model(model: StoredModel) -> StoredModel | None:
    """What a checkpoint's run started from, if that can still be opened, or the base of a PEFT adapter."""
    if model.base:
        return model.base
    metadata = model.checkpoint.metadata if model.checkpoint else {}
    config = metadata.get("config", {})
    if not config.get("initialization"):
        log.warning(f"{model.label} names no initial weights, so its change is left out. --initial names them.")
        return None
    try:
        return as_the_run_held(open_origin(metadata), metadata)
    except UserError as error:
        log.warning(f"The change from the initial weights is left out; --initial names them. {error}")
        return None


def analyse(model: StoredModel, initial: StoredModel | None, full: bool, workers: int) -> dict[str, Any]:
    weights, before = model.weights(), _comparable(initial, model) if initial else None

    def analyse_matrix(tensor: Tensor) -> dict[str, Any]:
        def read(source: Any) -> Any:
            array = source.read(tensor.path, tensor.selection)
            return array.reshape(array.shape[-2:])

        matrix = read(weights)
        try:
            spectra = {"weights": singular_values(matrix)}
            spectra |= {"change": singular_values(matrix, read(before))} if before else {}
        except FloatingPointError:
            raise UserError(f"{tensor.name} is not finite, so it has no spectrum. Choose an earlier step.") from None
        place = {"name": tensor.name, "path": tensor.path, "layer": tensor.layer, "shape": matrix.shape}
        return place | {kind: describe_spectrum(values, full) for kind, values in spectra.items()}

    with ThreadPoolExecutor(workers) as threads:
        matrices = list(
            threads.map(
                analyse_matrix,
                (each for each in list_tensors(model.architecture, weights.types) if each.spec.is_matrix),
            )
        )
    return {
        "model": model.label,
        "step": model.checkpoint.step if model.checkpoint else None,
        "initial": initial.label if initial else None,
        "profile": "full" if full else "scalars",
        "matrices": matrices,
    }


def _comparable(initial: StoredModel, model: StoredModel) -> GrownWeights:
    """With the new rows and the untied or reward head that the run gave it."""
    now = model.architecture
    vocabulary = max(now.vocab_size, initial.architecture.vocab_size)
    grown = dataclasses.replace(
        initial.architecture,
        vocab_size=vocabulary,
        tie_word_embeddings=now.tie_word_embeddings,
        has_reward_head=now.has_reward_head,
    )
    if grown.parameter_shapes() != now.parameter_shapes():
        raise UserError(
            f"{initial.label} has another shape than {model.label}. Name its initial weights with --initial."
        )
    seed = model.checkpoint.metadata["config"].get("seed", 0) if model.checkpoint else 0
    return GrownWeights(initial.weights(), grown, seed)
