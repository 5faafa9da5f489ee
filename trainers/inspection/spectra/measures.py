"""What is measured of one matrix."""

from typing import Any

import numpy as np

_ROWS_AT_A_TIME = 2048
_SHORTEST_TAIL = 8
_RESOLUTION = 1e-6  # of the largest singular value; below it, float32 weights hold only rounding


def singular_values(matrix: np.ndarray, minus: np.ndarray | None = None) -> np.ndarray:
    """Largest first. They come from the float64 Gram matrix of the shorter side, which needs no copy of the whole."""
    if matrix.shape[0] < matrix.shape[1]:
        return singular_values(matrix.T, None if minus is None else minus.T)
    gram = np.zeros((matrix.shape[1],) * 2)
    for first in range(0, len(matrix), _ROWS_AT_A_TIME):
        own = slice(first, first + _ROWS_AT_A_TIME)
        rows = matrix[own].astype(np.float64) - (0 if minus is None else minus[own].astype(np.float64))
        gram += rows.T @ rows
    if not np.isfinite(gram).all():
        raise FloatingPointError
    return np.sqrt(np.linalg.eigvalsh(gram).clip(min=0))[::-1]


def describe_spectrum(values: np.ndarray, full: bool) -> dict[str, Any]:
    """A matrix of zeros has the ranks 0."""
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
    """The density `x ** -alpha` of the squared singular values from `x_min` up, as in Clauset et al. (2009).

    `alpha` is the maximum-likelihood one, for the `x_min` with the least Kolmogorov-Smirnov distance.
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
