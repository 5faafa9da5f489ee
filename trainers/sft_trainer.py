"""Supervised fine-tuning: the loss is the mean negative log-likelihood (NLL) of all target tokens of an update."""

from collators.sft import SFTCollator
from trainers.step.predictions import Predictions, Sums
from trainers.trainer import Trainer


class SFTTrainer(Trainer):
    Collator = SFTCollator
    takes_images = True

    def row_sums(self, predictions: Predictions) -> Sums:
        loss, _ = predictions.weighted_nll(self.keys.z_loss, self.keys.label_smoothing)
        return {"loss": loss, "divisor": predictions.targets.weights.sum()}

    def summary_metrics(self, sums: Sums) -> dict[str, float]:
        return {"target_count": float(sums["divisor"])}
