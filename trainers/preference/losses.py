"""The loss of one pair, for each `trainer.loss_type`. docs/dpo.md names the papers."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.nn import log_sigmoid, sigmoid, softplus

from configs.schema import TrainerConfig


class Pairs(NamedTuple):
    """`[pairs]` each. A reward is beta times the log-ratio of an answer's probability to the reference's."""

    chosen: jax.Array
    rejected: jax.Array
    margin_per_token: jax.Array
    """With each reward divided by its answer's length."""

    @property
    def margin(self) -> jax.Array:
        return self.chosen - self.rejected


def _conservative(pairs: Pairs, config: TrainerConfig) -> jax.Array:
    wrong = config.label_smoothing
    return (1 - wrong) * softplus(-pairs.margin) + wrong * softplus(pairs.margin)


def _robust(pairs: Pairs, config: TrainerConfig) -> jax.Array:
    wrong = config.label_smoothing
    return ((1 - wrong) * softplus(-pairs.margin) - wrong * softplus(pairs.margin)) / (1 - 2 * wrong)


def _exo(pairs: Pairs, config: TrainerConfig) -> jax.Array:
    """The divergence of the model's preference from the smoothed label."""
    preference = log_sigmoid(jnp.stack([pairs.margin, -pairs.margin], axis=-1))
    label = jnp.log(jnp.array([1 - config.label_smoothing, config.label_smoothing]))
    return (jnp.exp(preference) * (preference - label)).sum(axis=-1)


def _discopop(pairs: Pairs, config: TrainerConfig) -> jax.Array:
    gate = pairs.margin / config.discopop_tau
    return sigmoid(-gate) * softplus(-pairs.margin) + jnp.exp(log_sigmoid(gate) - pairs.margin)


def _unbiased(pairs: Pairs, config: TrainerConfig) -> jax.Array:
    odds = config.label_smoothing / (1 - config.label_smoothing)
    scale = (1 + odds**0.5) / (1 - odds**0.5)
    return scale * (softplus(pairs.margin) - jnp.logaddexp(pairs.margin, jnp.log(odds)))


LOSSES: dict[str, Callable[[Pairs, TrainerConfig], jax.Array]] = {
    "sigmoid": _conservative,
    "robust": _robust,
    "hinge": lambda pairs, _: jax.nn.relu(1 - pairs.margin),
    "ipo": lambda pairs, config: ((pairs.margin_per_token - 0.5) / config.beta) ** 2,
    "exo_pair": _exo,
    "nca_pair": lambda pairs, _: softplus(-pairs.chosen) + (softplus(pairs.chosen) + softplus(pairs.rejected)) / 2,
    "bco_pair": lambda pairs, _: softplus(-pairs.chosen) + softplus(pairs.rejected),
    "sppo_hard": lambda pairs, config: ((pairs.chosen - 0.5) ** 2 + (pairs.rejected + 0.5) ** 2) / config.beta**2,
    "apo_zero": lambda pairs, _: sigmoid(-pairs.chosen) + sigmoid(pairs.rejected),
    "apo_down": lambda pairs, _: sigmoid(pairs.chosen) + sigmoid(-pairs.margin),
    "discopop": _discopop,
    "sigmoid_norm": lambda pairs, _: softplus(-pairs.margin_per_token),
    "udpo": _unbiased,
}
