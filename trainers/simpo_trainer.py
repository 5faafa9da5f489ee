"""SimPO: an answer's reward is its mean log-probability, so pairs need no reference (Meng et al., 2024)."""

from pydantic import Field, NonNegativeFloat, PositiveFloat

from collators.preference import PreferenceCollator
from configs.schema import TrainerConfig
from trainers.step.pair_scores import PAIR_CHARTS, PairScores, pair_means, smoothed_logistic
from trainers.step.predictions import Predictions, Sums
from trainers.trainer import Trainer


class SimPOKeys(TrainerConfig):
    beta: PositiveFloat = 2.0
    """An answer's reward is this times the mean log-probability of its tokens."""
    simpo_gamma: NonNegativeFloat = 0.5
    """The chosen answer's reward should exceed the rejected one's by this margin."""
    label_smoothing: float = Field(default=0.0, ge=0, lt=0.5)
    """This share of the pairs is assumed to be labelled the wrong way round."""


class SimPOTrainer(Trainer):
    Keys = SimPOKeys
    keys: SimPOKeys
    Collator = PreferenceCollator
    takes_images = True
    report_charts = PAIR_CHARTS

    def row_sums(self, predictions: Predictions) -> Sums:
        answers = PairScores.of(predictions)
        rewards = self.keys.beta * answers.mean_log_probs  # [2, pairs]
        losses = smoothed_logistic(rewards[0] - rewards[1] - self.keys.simpo_gamma, self.keys.label_smoothing)
        return answers.pair_sums(losses, self.keys.z_loss, rewards, answers.mean_log_probs)

    def summary_metrics(self, sums: Sums) -> dict[str, float]:
        return pair_means(sums)
