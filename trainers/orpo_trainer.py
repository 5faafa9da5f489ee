"""ORPO: the chosen answer's NLL and a loss on the odds ratio of a pair, with no reference (Hong et al., 2024)."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from pydantic import PositiveFloat, model_validator

from collators.preference import PreferenceCollator
from configs.schema import TrainerConfig
from trainers.step.answers import PAIR_CHARTS, Answers, pair_means
from trainers.step.predictions import Predictions, Sums
from trainers.trainer import Trainer

_HIGHEST_LOG_PROB = -1e-7  # an answer that is certain in float32 would have infinite odds, as would an empty slot


class ORPOKeys(TrainerConfig):
    beta: PositiveFloat = 0.1
    """The weight of the odds ratio's loss beside the chosen answer's NLL; the paper's lambda."""

    @model_validator(mode="after")
    def _refuse_label_smoothing(self) -> Self:
        self.refuse_changed(("label_smoothing",), "in ORPO")
        return self


class ORPOTrainer(Trainer):
    Keys = ORPOKeys
    Collator: ClassVar[Any] = PreferenceCollator
    report_charts: ClassVar[Mapping[str, str]] = PAIR_CHARTS | {
        "NLL of the chosen answers": "(initial_)?(eval_)?nll_loss",
        "Log odds ratio": "(initial_)?(eval_)?log_odds_chosen",
    }

    def row_sums(self, predictions: Predictions) -> Sums:
        keys: Any = self.config.trainer
        answers = Answers.of(predictions)
        log_probs = answers.mean_log_probs  # [2, pairs]
        log_odds = log_probs - jnp.log(-jnp.expm1(jnp.minimum(log_probs, _HIGHEST_LOG_PROB)))
        lead = log_odds[0] - log_odds[1]
        nll, log_preference = -log_probs[0], jax.nn.log_sigmoid(lead)
        metrics = {"nll_loss": nll, "log_odds_ratio": log_preference, "log_odds_chosen": lead}
        losses = nll - keys.beta * log_preference
        return answers.pair_sums(losses, keys.z_loss, keys.beta * log_probs, log_probs, **metrics)

    def summary_metrics(self, sums: Sums) -> dict[str, float]:
        return pair_means(sums)
