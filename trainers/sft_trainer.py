"""Supervised fine-tuning: the loss is the mean NLL of all target tokens of an update."""

from typing import Any

from collators.sft import SFTCollator
from trainers.step.cross_entropy import Predictions
from trainers.step.programs import Sums
from trainers.trainer import Trainer


class SFTTrainer(Trainer):
    def make_collator(self, tokenizer: Any) -> SFTCollator:
        return SFTCollator(self.config.data.collator, tokenizer)

    def row_sums(self, predictions: Predictions) -> Sums:
        loss, _ = predictions.weighted_nll(self.config.trainer.z_loss, self.config.trainer.label_smoothing)
        return {"loss": loss, "divisor": predictions.targets.weights.sum()}

    def summary_metrics(self, sums: Sums) -> dict[str, float]:
        return {"target_count": float(sums["divisor"])}
