"""Reward modelling: the loss is the mean, over an update's pairs, of `-log sigmoid(chosen - rejected - margin)`."""

from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
from pydantic import NonNegativeFloat

from collators.reward import MARGIN, RewardCollator
from configs.schema import RunConfig, TrainerConfig
from trainers.step.pair_scores import pair_means
from trainers.step.predictions import Predictions, Sums
from trainers.trainer import Trainer


class RewardKeys(TrainerConfig):
    needs_reward_head: ClassVar[bool] = True

    center_rewards_coefficient: NonNegativeFloat | None = None
    """Add this times the square of the sum of a pair's rewards to its loss, which keeps the rewards around 0."""

    def check_run(self, run: RunConfig) -> None:
        for key in ("z_loss", "label_smoothing", "sample_prompts", "sample_held_out", "tasks"):
            if getattr(self, key):
                raise ValueError(
                    f"trainer.{key} cannot apply to a reward model, which predicts no tokens; leave it out"
                )


class RewardTrainer(Trainer):
    Keys = RewardKeys
    keys: RewardKeys
    Collator = RewardCollator
    target_extras = (MARGIN,)
    report_charts: ClassVar[Mapping[str, str]] = {
        "Reward model's margin": "(initial_)?(eval_)?margin",
        "Reward model's accuracy": "(initial_)?(eval_)?accuracy",
    }

    def row_sums(self, predictions: Predictions) -> Sums:
        def by_answer(values: jax.Array) -> jax.Array:  # [2, pairs]
            return predictions.sum_by_answer(values, answers=2).T

        rewards = predictions.map_logits(lambda logits: logits[:, 0])  # The reward head has one output.
        chosen, rejected = by_answer(rewards)
        wanted_margin, is_pair = by_answer(predictions.targets.extras[MARGIN])[0], by_answer(jnp.ones_like(rewards))[0]

        losses = jax.nn.softplus(rejected + wanted_margin - chosen)
        if self.keys.center_rewards_coefficient:
            losses += self.keys.center_rewards_coefficient * (chosen + rejected) ** 2

        by_pair: Sums = {
            "loss": losses,
            "divisor": 1.0,
            "accuracy": chosen > rejected,
            "margin": chosen - rejected,
            "mean_reward": (chosen + rejected) / 2,
        }
        return {name: jnp.where(is_pair > 0, values, 0.0).sum() for name, values in by_pair.items()}

    def summary_metrics(self, sums: Sums) -> dict[str, float]:
        return pair_means(sums)
