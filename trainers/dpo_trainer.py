"""Preference training: the loss is the mean, over an update's pairs, of `trainer.loss_type`."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.nn import log_sigmoid, sigmoid, softplus
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from collators.preference import PreferenceCollator
from configs.schema import RunConfig, TrainerConfig
from configs.schema.base import Harmless, NamesInput
from trainers.step.answers import PAIR_CHARTS, Answers, by_side, flat_log_probs, pair_means, smoothed_logistic
from trainers.step.companion import Companion, Following, Precomputing
from trainers.step.predictions import Predictions, Sums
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
    """Scales the log-ratios to the reference. A larger one keeps the model closer to it."""
    loss_type: LossType = "sigmoid"
    """The loss of a pair."""
    label_smoothing: float = Field(default=0.0, ge=0, lt=1)
    """The share of wrong labels."""
    discopop_tau: PositiveFloat = 0.05
    """The temperature of `discopop`."""
    rpo_alpha: NonNegativeFloat | None = None
    """Add this times the chosen answer's mean NLL to each pair's loss."""
    use_weighting: bool = False
    """Weigh each pair by how likely the model is to give its answers (WPO)."""
    reference_free: bool = False
    """Use no reference."""
    ref_model: NamesInput[str | None] = None
    """Another model as the reference, with the same tokenizer. By default it is `initialization`."""
    sync_ref_model: bool = False
    """Let the reference follow the model (TR-DPO)."""
    ref_model_mixup_alpha: float = Field(default=0.6, gt=0, le=1)
    """The model's share in the following reference's new weights."""
    ref_model_sync_steps: PositiveInt = 512
    """Updates between those mixes."""
    precompute_ref_log_probs: bool = False
    """Score all pairs with the reference before training, and hold no reference afterwards."""
    ref_cache_dir: Harmless[str | None] = None
    """Where those scores are kept, for any number of runs. By default `<run_dir>/reference_scores`."""

    @property
    def has_reference(self) -> bool:
        return not self.reference_free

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
        if self.has_reference and run.initialization is None and self.ref_model is None:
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


class Pairs(NamedTuple):
    """`[pairs]` each. A reward is beta times the log-ratio of an answer's probability to the reference's."""

    chosen: jax.Array
    rejected: jax.Array
    margin_per_token: jax.Array
    """With each reward divided by its answer's length."""

    @property
    def margin(self) -> jax.Array:
        return self.chosen - self.rejected


def _robust(pairs: Pairs, config: DPOKeys) -> jax.Array:
    wrong = config.label_smoothing
    return ((1 - wrong) * softplus(-pairs.margin) - wrong * softplus(pairs.margin)) / (1 - 2 * wrong)


def _exo(pairs: Pairs, config: DPOKeys) -> jax.Array:
    """The divergence of the model's preference from the smoothed label."""
    preference = log_sigmoid(jnp.stack([pairs.margin, -pairs.margin], axis=-1))
    label = jnp.log(jnp.array([1 - config.label_smoothing, config.label_smoothing]))
    return (jnp.exp(preference) * (preference - label)).sum(axis=-1)


def _discopop(pairs: Pairs, config: DPOKeys) -> jax.Array:
    gate = pairs.margin / config.discopop_tau
    return sigmoid(-gate) * softplus(-pairs.margin) + jnp.exp(log_sigmoid(gate) - pairs.margin)


def _unbiased(pairs: Pairs, config: DPOKeys) -> jax.Array:
    odds = config.label_smoothing / (1 - config.label_smoothing)
    scale = (1 + odds**0.5) / (1 - odds**0.5)
    return scale * (softplus(pairs.margin) - jnp.logaddexp(pairs.margin, jnp.log(odds)))


# docs/dpo.md names the papers.
LOSSES: dict[str, Callable[[Pairs, DPOKeys], jax.Array]] = {
    "sigmoid": lambda pairs, config: smoothed_logistic(pairs.margin, config.label_smoothing),
    "robust": _robust,
    "hinge": lambda pairs, _: jax.nn.relu(1 - pairs.margin),
    "ipo": lambda pairs, config: ((pairs.margin_per_token - 0.5) / config.beta) ** 2,
    "exo_pair": _exo,
    "nca_pair": lambda pairs, _: softplus(-pairs.chosen) + (softplus(pairs.chosen) + softplus(pairs.rejected)) / 2,
    "bco_pair": lambda pairs, _: softplus(-pairs.chosen) + softplus(pairs.rejected),
    "sppo_hard": lambda pairs, config: ((pairs.chosen - 0.5) ** 2 + (pairs.rejected + 0.5) ** 2) / config.beta**2,
    "apo_zero": lambda pairs, _: sigmoid(-pairs.chosen) + sigmoid(pairs.rejected),
    "apo_down": lambda pairs, _: sigmoid(pairs.chosen) + sigmoid(-pairs.margin),
    "discopop": _discopop,
    "sigmoid_norm": lambda pairs, _: softplus(-pairs.margin_per_token),
    "udpo": _unbiased,
}


class DPOTrainer(Trainer):
    Keys = DPOKeys
    Collator: ClassVar[Any] = PreferenceCollator
    report_charts: ClassVar[Mapping[str, str]] = PAIR_CHARTS

    def companions(self) -> dict[str, Companion]:
        keys: Any = self.config.trainer
        following = Following(keys.ref_model_mixup_alpha, keys.ref_model_sync_steps) if keys.sync_ref_model else None
        precomputing = Precomputing(2, keys.ref_cache_dir) if keys.precompute_ref_log_probs else None
        reference = Companion(flat_log_probs, keys.ref_model, "trainer.ref_model", following, precomputing)
        return {"reference": reference} if keys.has_reference else {}

    def row_sums(self, predictions: Predictions) -> Sums:
        config: Any = self.config.trainer
        answers = Answers.of(predictions, collisions=config.use_weighting)
        log_probs, lengths = answers.log_probs, answers.lengths  # [2, pairs]
        rewards = config.beta * (log_probs - (by_side(predictions.reference) if config.has_reference else 0))
        pairs = Pairs(rewards[0], rewards[1], rewards[0] / lengths[0] - rewards[1] / lengths[1])

        losses = LOSSES[config.loss_type](pairs, config)
        if config.rpo_alpha:
            losses -= config.rpo_alpha * log_probs[0] / lengths[0]
        if config.use_weighting:
            aligned = (log_probs - answers.log_collisions) / lengths
            losses *= jax.lax.stop_gradient(jnp.exp(aligned.sum(axis=0)))
        return answers.pair_sums(losses, config.z_loss, rewards, log_probs)

    def summary_metrics(self, sums: Sums) -> dict[str, float]:
        return pair_means(sums)
