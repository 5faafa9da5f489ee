"""Computing singular values, norms and ranks of a stored model's matrices with NumPy, one matrix at a time."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from horizonlm_base.errors import UserError, log
from horizonlm_store.lineage import open_origin, quantized_as_in_run
from horizonlm_store.stored_model import StoredModel
from models.hf.names import Tensor, list_tensors
from models.weight_views import ExtendedWeights

_ROWS_AT_A_TIME = 2048
_SHORTEST_TAIL = 8
_RESOLUTION = 1e-6  # Below this share of the largest singular value, float32 weights hold only rounding noise.


def initial_model(model: StoredModel) -> StoredModel | None:
    """Open the model to compare with: an adapter's base, or a run's initialization. Warn if there is none."""
    if model.base:
        return model.base
    metadata = model.checkpoint.metadata if model.checkpoint else {}
    config = metadata.get("config", {})
    if not config.get("initialization"):
        log.warning(f"{model.label} names no initial weights, so its change is left out. --initial names them.")
        return None
    try:
        return quantized_as_in_run(open_origin(metadata), metadata)
    except UserError as error:
        log.warning(f"The change from the initial weights is left out; --initial names them. {error}")
        return None


def analyse(model: StoredModel, initial: StoredModel | None, full: bool, workers: int) -> dict[str, Any]:
    """Measure each matrix, and its change from `initial`. `full` adds the singular values and a power-law fit."""
    weights, before = model.weights(), _grown_to_match(initial, model) if initial else None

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
        entry = {"name": tensor.name, "path": tensor.path, "layer": tensor.layer, "shape": matrix.shape}
        return entry | {kind: describe_spectrum(values, full) for kind, values in spectra.items()}

    tensors = [each for each in list_tensors(model.architecture, weights.types) if each.spec.is_matrix]
    with ThreadPoolExecutor(workers) as threads:
        matrices = list(threads.map(analyse_matrix, tensors))
    return {
        "model": model.label,
        "step": model.checkpoint.step if model.checkpoint else None,
        "initial": initial.label if initial else None,
        "profile": "full" if full else "scalars",
        "matrices": matrices,
    }


def _grown_to_match(initial: StoredModel, model: StoredModel) -> ExtendedWeights:
    """Extend the initial weights as the run did, with rows for new tokens and with an untied or a reward head."""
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
    return ExtendedWeights(initial.weights(), grown, seed)


def singular_values(matrix: np.ndarray, minus: np.ndarray | None = None) -> np.ndarray:
    """Return the singular values of `matrix - minus`, largest first, from a Gram matrix to save memory."""
    if matrix.shape[0] < matrix.shape[1]:
        return singular_values(matrix.T, None if minus is None else minus.T)
    gram = np.zeros((matrix.shape[1],) * 2)
    for first in range(0, len(matrix), _ROWS_AT_A_TIME):
        block = slice(first, first + _ROWS_AT_A_TIME)
        rows = matrix[block].astype(np.float64) - (0 if minus is None else minus[block].astype(np.float64))
        gram += rows.T @ rows
    if not np.isfinite(gram).all():
        raise FloatingPointError
    return np.sqrt(np.linalg.eigvalsh(gram).clip(min=0))[::-1]


def describe_spectrum(values: np.ndarray, full: bool) -> dict[str, Any]:
    """Compute norms and ranks from singular values. Both ranks of a matrix of zeros are 0."""
    largest, energy = float(values[0]), float(np.square(values).sum())
    shares = values[values > 0] / values.sum()
    scalars = {
        "spectral_norm": largest,
        "frobenius_norm": energy**0.5,
        "stable_rank": energy / largest**2 if largest else 0.0,
        "effective_rank": float(np.exp(-(shares * np.log(shares)).sum())) if largest else 0.0,
    }
    return scalars | ({"power_law": fit_power_law(values), "singular_values": values.tolist()} if full else {})


def fit_power_law(values: np.ndarray) -> dict[str, float] | None:
    """Fit the density `x ** -alpha` to the squared singular values from `x_min` up, as in Clauset et al. (2009).

    `alpha` is the maximum-likelihood estimate, at the `x_min` with the least Kolmogorov-Smirnov distance.
    """
    squares, best = np.square(values[values > _RESOLUTION * values[0]])[::-1], None
    for first in range(len(squares) - _SHORTEST_TAIL + 1):
        logs = np.log(squares[first:] / squares[first])
        if logs[-1] < _RESOLUTION:
            break
        alpha = 1 + 1 / logs.mean()
        gaps = 1 - np.exp((1 - alpha) * logs) - np.arange(len(logs)) / len(logs)
        distance = max(gaps.max(), 1 / len(logs) - gaps.min())
        if best is None or distance < best["ks_distance"]:
            best = {"alpha": float(alpha), "x_min": float(squares[first]), "tail": len(logs), "ks_distance": distance}
    return best
