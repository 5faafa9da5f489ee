"""Supervised fine-tuning: the loss is the mean NLL of all target tokens of an update."""

from typing import Any, ClassVar

from collators.sft import SFTCollator
from trainers.step.predictions import Predictions, Sums
from trainers.trainer import Trainer


class SFTTrainer(Trainer):
    Collator: ClassVar[Any] = SFTCollator

    def row_sums(self, predictions: Predictions) -> Sums:
        loss, _ = predictions.weighted_nll(self.config.trainer.z_loss, self.config.trainer.label_smoothing)
        return {"loss": loss, "divisor": predictions.targets.weights.sum()}

    def summary_metrics(self, sums: Sums) -> dict[str, float]:
        return {"target_count": float(sums["divisor"])}
