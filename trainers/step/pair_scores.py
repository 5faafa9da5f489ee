"""What the preference objectives share: the scores of each pair's chosen and rejected answer, and their metrics."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from trainers.step.predictions import Predictions, Sums

MARGIN_CHART = {"Reward margin": "(initial_)?(eval_)?rewards/margins"}
PAIR_CHARTS = MARGIN_CHART | {"Preference accuracy": "(initial_)?(eval_)?rewards/accuracies"}


class PairScores(NamedTuple):
    """Sums over each answer's tokens, `[2, examples]` with the chosen answer first. Absent answers have 0."""

    log_probs: jax.Array
    counts: jax.Array
    squared_log_totals: jax.Array
    """The squared log of the softmax's denominator, for the z-loss."""
    log_collisions: jax.Array

    @classmethod
    def of(cls, predictions: Predictions, collisions: bool = False) -> Self:
        scores = predictions.scores(collisions)
        by_target = -scores.nll, jnp.ones_like(scores.nll), scores.log_totals**2, scores.log_collisions
        return cls(*(predictions.sum_by_answer(values, answers=2).T for values in by_target))

    @property
    def lengths(self) -> jax.Array:
        """The answers' token counts, raised to at least 1 so that they can divide."""
        return jnp.maximum(self.counts, 1)

    @property
    def mean_log_probs(self) -> jax.Array:
        return self.log_probs / self.lengths

    def pair_sums(
        self, losses: jax.Array, z_loss: float, rewards: jax.Array, log_probs: jax.Array, **metrics: jax.Array
    ) -> Sums:
        """Returns a row's sums. `rewards` and `log_probs` are `[2, pairs]`, and the other arrays `[pairs]`."""
        if z_loss:
            losses += z_loss * self.squared_log_totals.sum(axis=0) / self.lengths.sum(axis=0)
        each: Sums = {
            "loss": losses,
            "divisor": 1.0,
            "rewards/chosen": rewards[0],
            "rewards/rejected": rewards[1],
            "rewards/margins": rewards[0] - rewards[1],
            "rewards/accuracies": rewards[0] > rewards[1],
            "logps/chosen": log_probs[0],
            "logps/rejected": log_probs[1],
        }
        return {name: jnp.where(self.counts[0] > 0, values, 0.0).sum() for name, values in (each | metrics).items()}


def pair_means(sums: Sums) -> dict[str, float]:
    """Turns sums over pairs, such as those of `PairScores.pair_sums`, into mean metrics."""
    names = (name for name in sums if name not in ("loss", "divisor"))
    return {name: float(sums[name] / sums["divisor"]) for name in names if sums["divisor"]}


def flat_log_probs(predictions: Predictions) -> jax.Array:
    """Returns a reference's outputs, `[2 * examples]`: each example's chosen answer, then its rejected one."""
    return PairScores.of(predictions).log_probs.T.ravel()


def by_side(flat: jax.Array) -> jax.Array:
    """Reshapes the result of `flat_log_probs` to `[2, examples]`."""
    return flat.reshape(-1, 2).T


def smoothed_logistic(margins: jax.Array, wrong: float) -> jax.Array:
    """Computes `-log sigmoid(margin)`, assuming that a share `wrong` of the labels is flipped."""
    return (1 - wrong) * jax.nn.softplus(-margins) + wrong * jax.nn.softplus(margins)
