"""Statistics of chosen parameters and of their gradients."""

import math
import re
from collections.abc import Iterable

import jax
import jax.numpy as jnp

from horizonlm_base.errors import UserError
from configs.schema.trainer import WeightStatsConfig
from models.decoder import Params
from trainers.step.learner import Learner


def watched_paths(config: WeightStatsConfig | None, paths: Iterable[str]) -> list[str]:
    if config is None:
        return []
    if not (found := [path for path in paths if re.search(config.pattern, path)]):
        raise UserError(f"trainer.weight_stats.pattern={config.pattern!r} matches no parameter. Correct it.")
    return found


def weight_statistics(config: WeightStatsConfig, learner: Learner, divisor: float) -> dict[str, float]:
    """Just after an update, whose loss had this `divisor`."""
    params = learner.state.params
    watched = {path: params[path] for path in watched_paths(config, params)}
    values = jax.device_get(_statistics(watched, learner.gradient_sums, divisor))
    return {name: float(value) for name, value in values.items() if math.isfinite(value)}


@jax.jit
def _statistics(params: Params, gradient_sums: Params, divisor: float) -> dict[str, jax.Array]:
    """`gradient_sums` are reduced, so all `[replicas, …]` of each are the same. A stack counts as one array."""
    metrics: dict[str, jax.Array] = {}
    for path, stored in params.items():
        array = stored.astype(jnp.float32)
        own = {"mean": array.mean(), "std": array.std(), "min": array.min(), "max": array.max(), "norm": _norm(array)}
        metrics |= {f"weights/{path}/{name}": value for name, value in own.items()}
        if path in gradient_sums:
            metrics[f"grad_norm/{path}"] = _norm(gradient_sums[path]) / len(gradient_sums[path]) ** 0.5 / divisor
    return metrics


def _norm(array: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.square(array).sum())
