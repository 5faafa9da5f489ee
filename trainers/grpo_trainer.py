"""Reinforcement learning on groups of the model's own answers (GRPO). docs/grpo.md has the formulas."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from pydantic import Field, FiniteFloat, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from collators.prompts import PromptCollator
from configs.schema import RunConfig, TrainerConfig
from configs.schema.base import Harmless, NamesInput
from configs.schema.rewards import RewardConfig
from configs.schema.trainer import Duration
from trainers.rollouts.answers import CHARTS, answering_of, means_in
from trainers.rollouts.groups import EXTRAS, NO_SIGNAL_ADVICE, GroupUpdates
from trainers.rollouts.reward_rows import RewardRows
from trainers.rollouts.reward_set import RewardModels, RewardSet, with_functions
from trainers.rollouts.rewards import Reward
from trainers.step.companion import Companion
from trainers.step.policy import Answering
from trainers.step.predictions import Predictions, Sums
from trainers.storage.metrics_file import ROLLOUTS_FILE, SAMPLES_FILE
from trainers.trainer import Trainer
from trainers.training.callbacks import Callback
from trainers.updates import OfflineUpdates, UpdateSource


class GRPOKeys(TrainerConfig):
    rewards: list[RewardConfig] = Field(default_factory=list)
    """Each is `math`, `exact`, `FILE.py:function`, a reward model, or a mapping with the keys below."""
    reward_weights: list[FiniteFloat] | None = None
    """One for each reward; by default 1."""
    reward_timeout: Harmless[Duration | None] = 300.0
    """Stop the run if a reward takes longer than this for an update's answers."""
    num_generations: int = Field(default=8, ge=2)
    """Answers to each prompt."""
    num_generations_eval: Harmless[PositiveInt | None] = None
    """Answers to each held-out prompt; by default `num_generations`."""
    temperature: PositiveFloat = 1.0
    """For sampling, and for the probabilities in the loss."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample from the fewest likeliest tokens that together have this probability."""
    loss_type: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    """How the tokens' losses are averaged."""
    scale_rewards: Literal["group", "batch", "none"] | bool = "group"
    """Whose standard deviation divides the advantages. True is `group`, and false `none`."""
    mask_truncated_completions: bool = False
    """Do not train on answers that were cut."""
    num_iterations: PositiveInt = 1
    """Updates on each batch of answers."""
    epsilon: float = Field(default=0.2, gt=0, lt=1)
    """From the second of those on, the ratio to the sampling model is clipped to 1 - this."""
    epsilon_high: PositiveFloat | None = None
    """And to 1 + this; by default `epsilon`."""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """`sequence` gives all tokens of an answer the geometric mean of their ratios (GSPO)."""
    beta: NonNegativeFloat = 0.0
    """The weight of the KL divergence from the reference. At 0 there is no reference."""
    ref_model: NamesInput[str | None] = None
    """Another model as the reference, with the same tokenizer. By default it is `initialization`."""
    log_rollouts: Harmless[bool] = False
    """Write every answer to `<run_dir>/rollouts.jsonl`."""

    @field_validator("rewards", "reward_weights", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | dict | int | float) else value

    @field_validator("scale_rewards")
    @classmethod
    def _as_word(cls, value: Any) -> Any:
        return {True: "group", False: "none"}.get(value, value)

    @model_validator(mode="after")
    def _check_keys_have_an_effect(self) -> Self:
        self.refuse_changed(("z_loss", "label_smoothing"), "in GRPO")
        is_raised = (self.reward_timeout or 0) > type(self).model_fields["reward_timeout"].default
        if is_raised and (self.reward_timeout or 0) >= (self.watchdog_timeout or math.inf):
            raise ValueError("watchdog_timeout would end the run before reward_timeout is reached; raise it too")
        if not self.beta:
            self.refuse_changed(("ref_model",), "with beta=0")
        return self

    @property
    def updates_per_batch(self) -> int:
        return self.num_iterations

    def named_code(self) -> dict[str, list[str]]:
        own = [f"{each.file}:{each.function}" for each in self.rewards if each.file]
        return super().named_code() | {"rewards": own}


class GRPOTrainer(Trainer):
    Keys = GRPOKeys
    Collator: ClassVar[Any] = PromptCollator
    headline = "reward"
    no_change_advice: ClassVar[str] = NO_SIGNAL_ADVICE
    target_extras = EXTRAS
    report_charts: ClassVar[Mapping[str, str]] = {
        "Reward": "(initial_)?(eval_)?reward",
        "Reward by function": "rewards/.*/mean",
        "Share of groups without signal": "frac_reward_zero_std",
        "KL divergence": "(initial_)?(eval_)?kl",
        "Share of tokens clipped": "clip_ratio",
        **CHARTS,
    }

    def __init__(
        self,
        config: RunConfig,
        rows: Any = None,
        eval_rows: Any = None,
        callbacks: Iterable[Callback] = (),
        rewards: Iterable[Callable[..., Any]] = (),
    ) -> None:
        """`rewards` are functions, which come after those of `trainer.rewards`."""
        super().__init__(config, rows, eval_rows, callbacks)
        self._given_rewards = [rewards] if callable(rewards) else list(rewards)
        self.config = with_functions(self.config, self._given_rewards)

    @functools.cached_property
    def _rewards(self) -> RewardSet:
        keys: Any = self.config.trainer
        return RewardSet(keys.rewards, self._given_rewards, keys.reward_weights)

    @functools.cached_property
    def _reward_models(self) -> RewardModels:
        """Apart from `_rewards`, since a memory plan needs them and runs none of the user's files."""
        keys: Any = self.config.trainer
        return RewardModels(keys.rewards)

    def _rewards_for(self, offline: OfflineUpdates) -> list[Reward]:
        return self._rewards.on(offline.learner.programs.layout.mesh, self.config, self._reward_models)

    def make_collator(self, tokenizer: Any) -> Any:
        keys: Any = self.config.trainer
        rows: Any = RewardRows
        if self.Collator is not PromptCollator:  # a subclass has named its own
            rows = type(self.Collator.__name__, (RewardRows, self.Collator), {})
        return rows(self.config.data.collator, tokenizer, keys.rewards, self._rewards.parameters)

    def companions(self) -> dict[str, Companion]:
        keys: Any = self.config.trainer
        reference = Companion(functools.partial(_log_probs, keys.temperature), keys.ref_model, "trainer.ref_model")
        return {"reference": reference} if keys.beta else {}

    def answering(self) -> Answering:
        keys: Any = self.config.trainer
        return answering_of(self.config, keys.num_generations, keys.top_p)

    def reserved_bytes(self, mesh: Mesh) -> dict[str, int]:
        return self._reward_models.reserved_bytes(self.config, mesh)

    def fingerprints(self) -> dict[str, str]:
        return self._reward_models.fingerprints()

    def record_files(self) -> list[str]:
        keys: Any = self.config.trainer
        return [SAMPLES_FILE] + [ROLLOUTS_FILE] * keys.log_rollouts

    def update_source(self, offline: OfflineUpdates) -> UpdateSource:
        return GroupUpdates(self.config, offline, self._rewards_for(offline))

    def held_out_source(self, offline: OfflineUpdates) -> UpdateSource:
        return GroupUpdates(self.config, offline, self._rewards_for(offline), is_held_out=True)

    def row_sums(self, predictions: Predictions) -> Sums:
        """The update's source gives the divisor, and the counts of the means, since it knows the answers left out."""
        keys: Any = self.config.trainer
        targets = predictions.targets
        advantage, share, sampled, is_stale = (targets.extras[name] for name in EXTRAS)
        weights = targets.weights * share
        if keys.num_iterations == 1 and not keys.beta:
            # Every ratio is 1, so the gradient is that of a weighted NLL, which takes one pass over the logits.
            linear = dataclasses.replace(predictions, targets=targets._replace(weights=weights * advantage))
            total, _ = _tempered(keys.temperature, linear).weighted_nll()
            return {"loss": total - jax.lax.stop_gradient(total) - (weights * advantage).sum(), "divisor": 0.0}

        log_probs = _log_probs(keys.temperature, predictions)
        log_ratios = log_probs - jnp.where(is_stale, sampled, jax.lax.stop_gradient(log_probs))
        is_by_token = keys.importance_sampling_level == "token"
        ratios = jnp.exp(log_ratios if is_by_token else _mean_of_own_answer(predictions, log_ratios))
        clipped = jnp.clip(ratios, 1 - keys.epsilon, 1 + (keys.epsilon_high or keys.epsilon))
        is_clipped = clipped * advantage < ratios * advantage
        losses, totals = -advantage * jnp.where(is_clipped, clipped, ratios), {"clip_ratio": is_clipped}
        if keys.beta:
            gap = predictions.reference - log_probs
            totals["kl"] = (jnp.expm1(gap) - gap) * jnp.exp(log_ratios)
            losses += keys.beta * totals["kl"]
        means = {name: jnp.array([(values * targets.weights).sum(), 0]) for name, values in totals.items()}
        return {"loss": (losses * weights).sum(), "divisor": 0.0, **means}

    def summary_metrics(self, sums: Sums) -> dict[str, float]:
        return means_in(sums)


def _tempered(temperature: float, predictions: Predictions) -> Predictions:
    return predictions if temperature == 1 else predictions.with_logits(lambda logits: logits / temperature)


def _log_probs(temperature: float, predictions: Predictions) -> jax.Array:
    return -_tempered(temperature, predictions).scores().nll


def _mean_of_own_answer(predictions: Predictions, values: jax.Array) -> jax.Array:
    """`[targets]` -> `[targets]`. An answer's targets follow each other."""
    targets = predictions.targets
    places = jnp.stack([predictions.segments[targets.sources], targets.groups])
    answers = jnp.cumsum((places != jnp.roll(places, 1, axis=1)).any(axis=0).at[0].set(False))
    totals, counts = (jax.ops.segment_sum(each * targets.weights, answers, len(values)) for each in (values, 1))
    return (totals / jnp.maximum(counts, 1))[answers]
