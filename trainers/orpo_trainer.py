"""ORPO: the chosen answer's NLL and a loss on the odds ratio of a pair, with no reference (Hong et al., 2024)."""

from collections.abc import Mapping
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from pydantic import PositiveFloat, model_validator

from collators.preference import PreferenceCollator
from configs.schema import TrainerConfig
from trainers.step.pair_scores import PAIR_CHARTS, PairScores, pair_means
from trainers.step.predictions import Predictions, Sums
from trainers.trainer import Trainer

_HIGHEST_LOG_PROB = -1e-7  # An answer that is certain in float32 would have infinite odds, as would an empty slot.


class ORPOKeys(TrainerConfig):
    beta: PositiveFloat = 0.1
    """The odds-ratio loss has this weight beside the chosen answer's NLL. It is the paper's lambda."""

    @model_validator(mode="after")
    def _refuse_label_smoothing(self) -> Self:
        self.refuse_changed(("label_smoothing",), "in ORPO")
        return self


class ORPOTrainer(Trainer):
    Keys = ORPOKeys
    keys: ORPOKeys
    Collator = PreferenceCollator
    takes_images = True
    report_charts: ClassVar[Mapping[str, str]] = PAIR_CHARTS | {
        "NLL of the chosen answers": "(initial_)?(eval_)?nll_loss",
        "Log odds ratio": "(initial_)?(eval_)?log_odds_chosen",
    }

    def row_sums(self, predictions: Predictions) -> Sums:
        answers = PairScores.of(predictions)
        log_probs = answers.mean_log_probs  # [2, pairs]
        log_odds = log_probs - jnp.log(-jnp.expm1(jnp.minimum(log_probs, _HIGHEST_LOG_PROB)))
        odds_margin = log_odds[0] - log_odds[1]
        nll, log_preference = -log_probs[0], jax.nn.log_sigmoid(odds_margin)
        metrics = {"nll_loss": nll, "log_odds_ratio": log_preference, "log_odds_chosen": odds_margin}
        losses = nll - self.keys.beta * log_preference
        return answers.pair_sums(losses, self.keys.z_loss, self.keys.beta * log_probs, log_probs, **metrics)

    def summary_metrics(self, sums: Sums) -> dict[str, float]:
        return pair_means(sums)
