"""SimPO: an answer's reward is its mean log-probability, so pairs need no reference (Meng et al., 2024)."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field, NonNegativeFloat, PositiveFloat

from collators.preference import PreferenceCollator
from configs.schema import TrainerConfig
from trainers.step.answers import PAIR_CHARTS, Answers, pair_means, smoothed_logistic
from trainers.step.predictions import Predictions, Sums
from trainers.trainer import Trainer


class SimPOKeys(TrainerConfig):
    beta: PositiveFloat = 2.0
    """An answer's reward is this times the mean log-probability of its tokens."""
    simpo_gamma: NonNegativeFloat = 0.5
    """The margin by which the chosen answer's reward should lead."""
    label_smoothing: float = Field(default=0.0, ge=0, lt=0.5)
    """The share of wrong labels."""


class SimPOTrainer(Trainer):
    Keys = SimPOKeys
    Collator: ClassVar[Any] = PreferenceCollator
    report_charts: ClassVar[Mapping[str, str]] = PAIR_CHARTS

    def row_sums(self, predictions: Predictions) -> Sums:
        keys: Any = self.config.trainer
        answers = Answers.of(predictions)
        rewards = keys.beta * answers.mean_log_probs  # [2, pairs]
        losses = smoothed_logistic(rewards[0] - rewards[1] - keys.simpo_gamma, keys.label_smoothing)
        return answers.pair_sums(losses, keys.z_loss, rewards, answers.mean_log_probs)

    def summary_metrics(self, sums: Sums) -> dict[str, float]:
        return pair_means(sums)
