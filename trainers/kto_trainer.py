"""KTO: each answer is judged alone, as desirable or not, against a baseline of its update (Ethayarajh et al., 2024)."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, model_validator

from collators.labelled import BASELINE, LabelledCollator
from configs.schema import TrainerConfig
from configs.schema.base import NamesInput
from trainers.step.answers import MARGIN_CHART, Answers, by_side, flat_log_probs
from trainers.step.companion import Companion
from trainers.step.predictions import Predictions, Sums
from trainers.trainer import Trainer
from trainers.updates import OfflineUpdates, UpdateSource


class KTOKeys(TrainerConfig):
    beta: PositiveFloat = 0.1
    """Scales the log-ratios to the reference. A larger one keeps the model closer to it."""
    loss_type: Literal["kto", "apo_zero_unpaired"] = "kto"
    """The loss of an answer. The second is the first without the KL baseline."""
    desirable_weight: NonNegativeFloat = 1.0
    """Multiplies the loss of each desirable answer."""
    undesirable_weight: NonNegativeFloat = 1.0
    """Multiplies the loss of each undesirable answer."""
    ref_model: NamesInput[str | None] = None
    """Another model as the reference, with the same tokenizer. By default it is `initialization`."""

    @property
    def has_reference(self) -> bool:
        return True

    @model_validator(mode="after")
    def _check_keys_suit_the_loss(self) -> Self:
        self.refuse_changed(("label_smoothing",), "in KTO")
        if not self.desirable_weight and not self.undesirable_weight:
            raise ValueError("desirable_weight and undesirable_weight are both 0, so nothing is learnt; raise one")
        if self.loss_type == "kto" and self.global_batch_size == 1:
            raise ValueError(
                "the KL baseline takes each prompt with another row's answer, and global_batch_size is 1; raise it, "
                "or set loss_type=apo_zero_unpaired"
            )
        return self


class KTOTrainer(Trainer):
    Keys = KTOKeys
    Collator: ClassVar[Any] = LabelledCollator
    target_extras = (BASELINE,)
    report_charts: ClassVar[Mapping[str, str]] = MARGIN_CHART | {"KL baseline": "kl"}

    def companions(self) -> dict[str, Companion]:
        keys: Any = self.config.trainer
        return {"reference": Companion(flat_log_probs, keys.ref_model, "trainer.ref_model")}

    def update_source(self, offline: OfflineUpdates) -> UpdateSource:
        from trainers.inputs.baseline import UpdatesWithBaseline  # here, as it needs Grain and an objective does not

        keys: Any = self.config.trainer
        if keys.loss_type == "apo_zero_unpaired":
            return offline
        return UpdatesWithBaseline(offline, self.config.data.collator.length_limit, _kl_estimate)

    def row_sums(self, predictions: Predictions) -> Sums:
        keys: Any = self.config.trainer
        answers = Answers.of(predictions)
        is_given = answers.counts > 0  # [2, examples], the desirable answers first
        log_ratios = answers.log_probs - by_side(predictions.reference)
        baseline = predictions.targets.extras[BASELINE][0]  # all targets of an update have the same

        gains = keys.beta * (log_ratios - baseline)
        losses = jnp.stack(
            [keys.desirable_weight * jax.nn.sigmoid(-gains[0]), keys.undesirable_weight * jax.nn.sigmoid(gains[1])]
        )
        if keys.z_loss:
            losses += keys.z_loss * answers.squared_log_totals / answers.lengths

        def by_label(values: Any) -> jax.Array:  # [2]
            return jnp.where(is_given, values, 0.0).sum(axis=1)

        return {
            "loss": by_label(losses).sum(),
            "divisor": by_label(1.0).sum(),
            "baseline": by_label(baseline).sum(),
            "answers": by_label(1.0),
            "log_ratios": by_label(log_ratios),
            "log_probs": by_label(answers.log_probs),
        }

    def summary_metrics(self, sums: Sums) -> dict[str, float]:
        keys: Any = self.config.trainer
        metrics = {}
        for side, name in enumerate(("chosen", "rejected")):
            if count := sums["answers"][side]:
                metrics[f"rewards/{name}"] = float(keys.beta * sums["log_ratios"][side] / count)
                metrics[f"logps/{name}"] = float(sums["log_probs"][side] / count)
        if sums["answers"].all():
            metrics["rewards/margins"] = metrics["rewards/chosen"] - metrics["rewards/rejected"]
        return metrics

    def detailed_metrics(self, sums: Sums) -> dict[str, float]:
        return {"kl": float(sums["baseline"] / sums["divisor"])} if sums["divisor"] else {}


def _kl_estimate(mismatched: Sums) -> float:
    """The mean log-ratio of answers to prompts that they were not written for, and at least 0. A NaN stays one."""
    return float(np.maximum(mismatched["log_ratios"].sum() / mismatched["divisor"], 0))
