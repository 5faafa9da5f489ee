"""Direct preference optimisation (DPO) and its variants: the loss is the mean over an update's pairs."""

from collections.abc import Callable
from typing import Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.nn import log_sigmoid, sigmoid, softplus
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from collators.preference import PreferenceCollator
from configs.schema import RunConfig, TrainerConfig
from configs.schema.base import Harmless, NamesInput
from trainers.step.pair_scores import PAIR_CHARTS, PairScores, by_side, flat_log_probs, pair_means, smoothed_logistic
from trainers.step.predictions import Companion, Following, Precomputing, Predictions, Sums
from trainers.trainer import Trainer

LossType = Literal[
    "sigmoid",
    "robust",
    "hinge",
    "ipo",
    "exo_pair",
    "nca_pair",
    "bco_pair",
    "sppo_hard",
    "apo_zero",
    "apo_down",
    "discopop",
    "sigmoid_norm",
    "udpo",
]
_SMOOTHED = ("sigmoid", "robust", "exo_pair", "udpo")


class DPOKeys(TrainerConfig):
    beta: PositiveFloat = 0.1
    """This scales the log-ratios of the model to the reference. A larger value keeps the model closer to it."""
    loss_type: LossType = "sigmoid"
    """This selects the formula for a pair's loss."""
    label_smoothing: float = Field(default=0.0, ge=0, lt=1)
    """This share of the pairs is assumed to be labelled the wrong way round."""
    discopop_tau: PositiveFloat = 0.05
    """This is the temperature of the loss `discopop`."""
    rpo_alpha: NonNegativeFloat | None = None
    """Add this times the chosen answer's mean NLL to each pair's loss."""
    use_weighting: bool = False
    """Weigh each pair by how likely the model is to give its answers (WPO)."""
    reference_free: bool = False
    """Train without a reference model, on the model's own log-probabilities."""
    ref_model: NamesInput[str | None] = None
    """This model is the reference, and must have the same tokenizer. By default it is `initialization`."""
    sync_ref_model: bool = False
    """Move the reference's weights towards the model's at an interval (TR-DPO)."""
    ref_model_mixup_alpha: float = Field(default=0.6, gt=0, le=1)
    """With `sync_ref_model`, the model has this share in the reference's new weights."""
    ref_model_sync_steps: PositiveInt = 512
    """With `sync_ref_model`, the reference is moved after every so many updates."""
    precompute_ref_log_probs: bool = False
    """Score all pairs with the reference before training, and hold no reference afterwards."""
    ref_cache_dir: Harmless[str | None] = None
    """Precomputed scores go to this folder, which runs may share. By default it is `<run_dir>/reference_scores`."""

    @model_validator(mode="after")
    def _check_keys_have_an_effect(self) -> Self:
        if self.reference_free:
            self.refuse_changed(("ref_model", "sync_ref_model", "precompute_ref_log_probs"), "with reference_free=true")
        if not self.sync_ref_model:
            self.refuse_changed(("ref_model_mixup_alpha", "ref_model_sync_steps"), "without sync_ref_model=true")
        if not self.precompute_ref_log_probs:
            self.refuse_changed(("ref_cache_dir",), "without precompute_ref_log_probs=true")
        elif self.sync_ref_model:
            raise ValueError("a reference that follows cannot be precomputed; set precompute_ref_log_probs=false")
        if self.loss_type != "discopop":
            self.refuse_changed(("discopop_tau",), "without loss_type=discopop")
        if self.label_smoothing and self.loss_type not in _SMOOTHED:
            raise ValueError(f"label_smoothing has an effect only with loss_type {', '.join(_SMOOTHED)}; leave it out")
        if self.label_smoothing >= 0.5:
            raise ValueError("label_smoothing is the share of wrong labels in DPO, so it must be under 0.5")
        if self.loss_type == "exo_pair" and not self.label_smoothing:
            raise ValueError("loss_type=exo_pair needs a label_smoothing above 0, such as 0.001")
        return self

    def check_run(self, run: RunConfig) -> None:
        if not self.reference_free and run.initialization is None and self.ref_model is None:
            raise ValueError("DPO from scratch has no reference: set trainer.ref_model, or trainer.reference_free=true")
        if self.precompute_ref_log_probs and any(source.streaming for source in run.data.sources):
            raise ValueError("trainer.precompute_ref_log_probs reads all rows first; set data.dataset.streaming=false")
        if self.precompute_ref_log_probs and self.checkpoint.load_state and self.ref_model is None:
            raise ValueError(
                "with load_state, `initialization` is the trained model; name the original in trainer.ref_model"
            )
        if self.sync_ref_model and run.model.lora:
            raise ValueError(
                "a reference cannot follow LoRA, whose factors do not mix; set trainer.sync_ref_model=false"
            )


class PairRewards(NamedTuple):
    """Each field is `[pairs]`. A reward is beta times the log-ratio of the model's probability to the reference's."""

    chosen: jax.Array
    rejected: jax.Array
    margin_per_token: jax.Array
    """This is the margin after each reward is divided by its answer's length."""

    @property
    def margin(self) -> jax.Array:
        return self.chosen - self.rejected


def _robust(pairs: PairRewards, keys: DPOKeys) -> jax.Array:
    wrong = keys.label_smoothing
    return ((1 - wrong) * softplus(-pairs.margin) - wrong * softplus(pairs.margin)) / (1 - 2 * wrong)


def _exo(pairs: PairRewards, keys: DPOKeys) -> jax.Array:
    """EXO's loss is the KL divergence of the model's preference from the smoothed label."""
    preference = log_sigmoid(jnp.stack([pairs.margin, -pairs.margin], axis=-1))
    label = jnp.log(jnp.array([1 - keys.label_smoothing, keys.label_smoothing]))
    return (jnp.exp(preference) * (preference - label)).sum(axis=-1)


def _discopop(pairs: PairRewards, keys: DPOKeys) -> jax.Array:
    gate = pairs.margin / keys.discopop_tau
    return sigmoid(-gate) * softplus(-pairs.margin) + jnp.exp(log_sigmoid(gate) - pairs.margin)


def _unbiased(pairs: PairRewards, keys: DPOKeys) -> jax.Array:
    odds = keys.label_smoothing / (1 - keys.label_smoothing)
    scale = (1 + odds**0.5) / (1 - odds**0.5)
    return scale * (softplus(pairs.margin) - jnp.logaddexp(pairs.margin, jnp.log(odds)))


# docs/preferences.md names the papers.
LOSSES: dict[str, Callable[[PairRewards, DPOKeys], jax.Array]] = {
    "sigmoid": lambda pairs, keys: smoothed_logistic(pairs.margin, keys.label_smoothing),
    "robust": _robust,
    "hinge": lambda pairs, _: jax.nn.relu(1 - pairs.margin),
    "ipo": lambda pairs, keys: ((pairs.margin_per_token - 0.5) / keys.beta) ** 2,
    "exo_pair": _exo,
    "nca_pair": lambda pairs, _: softplus(-pairs.chosen) + (softplus(pairs.chosen) + softplus(pairs.rejected)) / 2,
    "bco_pair": lambda pairs, _: softplus(-pairs.chosen) + softplus(pairs.rejected),
    "sppo_hard": lambda pairs, keys: ((pairs.chosen - 0.5) ** 2 + (pairs.rejected + 0.5) ** 2) / keys.beta**2,
    "apo_zero": lambda pairs, _: sigmoid(-pairs.chosen) + sigmoid(pairs.rejected),
    "apo_down": lambda pairs, _: sigmoid(pairs.chosen) + sigmoid(-pairs.margin),
    "discopop": _discopop,
    "sigmoid_norm": lambda pairs, _: softplus(-pairs.margin_per_token),
    "udpo": _unbiased,
}


class DPOTrainer(Trainer):
    Keys = DPOKeys
    keys: DPOKeys
    Collator = PreferenceCollator
    takes_images = True
    report_charts = PAIR_CHARTS

    def companions(self) -> dict[str, Companion]:
        keys = self.keys
        following = Following(keys.ref_model_mixup_alpha, keys.ref_model_sync_steps) if keys.sync_ref_model else None
        precomputing = Precomputing(2, keys.ref_cache_dir) if keys.precompute_ref_log_probs else None
        reference = Companion(flat_log_probs, keys.ref_model, "trainer.ref_model", following, precomputing)
        return {} if keys.reference_free else {"reference": reference}

    def row_sums(self, predictions: Predictions) -> Sums:
        answers = PairScores.of(predictions, collisions=self.keys.use_weighting)
        log_probs, lengths = answers.log_probs, answers.lengths  # [2, pairs]
        reference = 0 if self.keys.reference_free else by_side(predictions.companions["reference"])
        rewards = self.keys.beta * (log_probs - reference)
        pairs = PairRewards(rewards[0], rewards[1], rewards[0] / lengths[0] - rewards[1] / lengths[1])

        losses = LOSSES[self.keys.loss_type](pairs, self.keys)
        if self.keys.rpo_alpha:
            losses -= self.keys.rpo_alpha * log_probs[0] / lengths[0]
        if self.keys.use_weighting:
            aligned = (log_probs - answers.log_collisions) / lengths
            losses *= jax.lax.stop_gradient(jnp.exp(aligned.sum(axis=0)))
        return answers.pair_sums(losses, self.keys.z_loss, rewards, log_probs)

    def summary_metrics(self, sums: Sums) -> dict[str, float]:
        return pair_means(sums)
