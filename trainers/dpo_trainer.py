"""Preference training: the loss is the mean, over an update's pairs, of `trainer.loss_type`."""

from typing import Any

import jax
import jax.numpy as jnp

from collators.preference import PreferenceCollator
from trainers.preference.losses import LOSSES, Pairs
from trainers.step.answers import in_pairs, sum_by_answer
from trainers.step.cross_entropy import Predictions
from trainers.step.programs import Sums
from trainers.trainer import Trainer


class DPOTrainer(Trainer):
    def make_collator(self, tokenizer: Any) -> PreferenceCollator:
        return PreferenceCollator(self.config.data.collator, tokenizer)

    def row_sums(self, predictions: Predictions) -> Sums:
        config = self.config.trainer
        scores = predictions.scores(collisions=config.use_weighting)

        def by_answer(values: jax.Array) -> jax.Array:  # [2, pairs]
            return in_pairs(sum_by_answer(predictions, values))

        log_probs, counts = by_answer(-scores.nll), by_answer(jnp.ones_like(scores.nll))
        lengths = jnp.maximum(counts, 1)
        rewards = config.beta * (log_probs - (in_pairs(predictions.reference) if config.has_reference else 0))
        pairs = Pairs(rewards[0], rewards[1], rewards[0] / lengths[0] - rewards[1] / lengths[1])

        losses = LOSSES[config.loss_type](pairs, config)
        if config.rpo_alpha:
            losses -= config.rpo_alpha * log_probs[0] / lengths[0]
        if config.use_weighting:
            aligned = (log_probs - by_answer(scores.log_collisions)) / lengths
            losses *= jax.lax.stop_gradient(jnp.exp(aligned.sum(axis=0)))
        if config.z_loss:
            losses += config.z_loss * by_answer(scores.log_totals**2).sum(axis=0) / lengths.sum(axis=0)

        each: Sums = {
            "loss": losses,
            "divisor": 1.0,
            "rewards/chosen": pairs.chosen,
            "rewards/rejected": pairs.rejected,
            "rewards/margins": pairs.margin,
            "rewards/accuracies": pairs.margin > 0,
            "logps/chosen": log_probs[0],
            "logps/rejected": log_probs[1],
        }
        return {name: jnp.where(counts[0] > 0, values, 0.0).sum() for name, values in each.items()}

    def summary_metrics(self, sums: Sums) -> dict[str, float]:
        return {name: float(total / sums["divisor"]) for name, total in sums.items() if "/" in name and sums["divisor"]}
