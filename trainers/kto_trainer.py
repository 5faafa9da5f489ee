"""KTO: each answer is labelled desirable or not, and is compared with a KL baseline (Ethayarajh et al., 2024)."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Iterator, Mapping
from typing import ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, model_validator

from collators.examples import MicroBatch
from collators.labelled import BASELINE, LabelledCollator, mismatched_examples
from configs.schema import TrainerConfig
from configs.schema.base import NamesInput
from sharding import hosts
from trainers.step.pair_scores import MARGIN_CHART, PairScores, by_side, flat_log_probs
from trainers.step.predictions import Companion, Predictions, Sums
from trainers.trainer import Trainer
from trainers.updates import OfflineUpdates, ResumePoint, Update, UpdateSource


class KTOKeys(TrainerConfig):
    beta: PositiveFloat = 0.1
    """This scales the log-ratios of the model to the reference. A larger value keeps the model closer to it."""
    loss_type: Literal["kto", "apo_zero_unpaired"] = "kto"
    """This selects the formula for an answer's loss. `apo_zero_unpaired` is `kto` without the KL baseline."""
    desirable_weight: NonNegativeFloat = 1.0
    """This multiplies the loss of each desirable answer."""
    undesirable_weight: NonNegativeFloat = 1.0
    """This multiplies the loss of each undesirable answer."""
    ref_model: NamesInput[str | None] = None
    """This model is the reference, and must have the same tokenizer. By default it is `initialization`."""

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
    keys: KTOKeys
    Collator = LabelledCollator
    takes_images = True
    target_extras = (BASELINE,)
    report_charts: ClassVar[Mapping[str, str]] = MARGIN_CHART | {"KL baseline": "kl"}

    def companions(self) -> dict[str, Companion]:
        return {"reference": Companion(flat_log_probs, self.keys.ref_model, "trainer.ref_model")}

    def update_source(self, offline: OfflineUpdates) -> UpdateSource:
        if self.keys.loss_type == "apo_zero_unpaired":
            return offline
        return _UpdatesWithBaseline(offline, self.collator_keys.length_limit)

    def row_sums(self, predictions: Predictions) -> Sums:
        answers = PairScores.of(predictions)
        is_given = answers.counts > 0  # [2, examples], the desirable answers first
        log_ratios = answers.log_probs - by_side(predictions.companions["reference"])
        baseline = predictions.targets.extras[BASELINE][0]  # It is the same for all targets of an update.

        gains = self.keys.beta * (log_ratios - baseline)
        desirable = self.keys.desirable_weight * jax.nn.sigmoid(-gains[0])
        undesirable = self.keys.undesirable_weight * jax.nn.sigmoid(gains[1])
        losses = jnp.stack([desirable, undesirable])
        if self.keys.z_loss:
            losses += self.keys.z_loss * answers.squared_log_totals / answers.lengths

        def by_label(values: jax.Array | float) -> jax.Array:  # [2]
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
        metrics = {}
        for side, name in enumerate(("chosen", "rejected")):
            if count := sums["answers"][side]:
                metrics[f"rewards/{name}"] = float(self.keys.beta * sums["log_ratios"][side] / count)
                metrics[f"logps/{name}"] = float(sums["log_probs"][side] / count)
        if sums["answers"].all():
            metrics["rewards/margins"] = metrics["rewards/chosen"] - metrics["rewards/rejected"]
        return metrics

    def detailed_metrics(self, sums: Sums) -> dict[str, float]:
        return {"kl": float(sums["baseline"] / sums["divisor"])} if sums["divisor"] else {}


class _UpdatesWithBaseline(NamedTuple):
    """This source adds the KL baseline to each update. That depends only on its rows and the current weights."""

    offline: OfflineUpdates
    max_length: int

    @contextlib.contextmanager
    def open(self, start: ResumePoint) -> Iterator[Iterator[Update]]:
        mismatched = functools.partial(mismatched_examples, max_length=self.max_length)
        pipeline = dataclasses.replace(self.offline.pipeline, side_examples=mismatched)
        with self.offline._replace(pipeline=pipeline).open(start) as updates:
            yield map(self._with_baseline, updates)

    def _with_baseline(self, update: Update) -> Update:
        """The baseline is the mean log-ratio of answers under other rows' prompts, and at least 0."""
        batch, learner = update.batch, self.offline.learner
        rows, row_tokens = batch.micro_batches[0].tokens.shape
        most = max(hosts.exchange("the mismatched answers", len(batch.beside)))
        if not most:  # Every row was skipped.
            return update
        padding = [MicroBatch.empty(rows, row_tokens, learner.programs.target_extras)] * (most - len(batch.beside))
        started = time.monotonic()
        sums = learner.evaluate([*batch.beside, *padding])
        baseline = float(np.maximum(sums["log_ratios"].sum() / sums["divisor"], 0))  # NumPy's maximum keeps a NaN.
        extras = {BASELINE: np.full((rows, row_tokens), baseline, np.float32)}
        micro_batches = [
            each._replace(targets=each.targets._replace(extras=each.targets.extras | extras))
            for each in batch.micro_batches
        ]
        batch = dataclasses.replace(batch, micro_batches=micro_batches)
        return update._replace(batch=batch, seconds={"baseline": time.monotonic() - started})
