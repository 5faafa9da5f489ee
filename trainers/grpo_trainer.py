"""Group relative policy optimisation (GRPO): its keys, its loss and its updates. docs/grpo.md has the formulas."""

import contextlib
import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Literal, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from horizonlm_base.errors import UserError
from horizonlm_base.pictures import Picture
from collators.chat.dialogue import Dialogue
from collators.examples import UpdateBatch
from collators.order import Position
from collators.prompts import PromptCollator, PromptKeys, group_examples
from configs.schema import RunConfig
from configs.schema.base import Harmless, NamesInput
from horizonlm_store.metrics_file import ROLLOUTS_FILE, SAMPLES_FILE
from trainers.episodes.toolbox import Code, Toolbox
from trainers.rollouts import sampling, scoring
from trainers.rollouts.collator import EpisodeCollator, RewardedPromptCollator
from trainers.rollouts.episodes import EPISODE_CHARTS, Stage
from trainers.rollouts.functions import RewardFunction
from trainers.rollouts.keys import GivenCode, RolloutKeys
from trainers.rollouts.rewards import RewardModels, RewardSet, with_functions
from trainers.rollouts.source import RolloutSource
from trainers.rollouts.types import Completion, Group, Rollout, ScoredCompletion, Scores
from trainers.runner.callbacks import Callback
from trainers.step.policy import Answering
from trainers.step.predictions import Companion, Predictions, Sums
from trainers.trainer import Trainer
from trainers.updates import OfflineUpdates, ResumePoint, Update, UpdateSource, pack_update
from trainers.user_code import UserFiles

_EXTRAS = ("advantage", "share", "sampled_log_prob", "is_stale")
"""Each target carries these. `share` is its weight in the loss, and it is stale after the first iteration."""
_NO_SIGNAL = (
    "prompts left their whole update without a signal, since each one's answers had equal rewards. If that goes on, "
    f"see in {SAMPLES_FILE} whether the reward fits the answers, or the task is too hard or too easy"
)
# A reward is squared in float64 for its deviation. If that does not divide it, the gradient's norm does so in float32.
_LARGEST_SCALED_REWARD, _LARGEST_UNSCALED_REWARD = 1e100, 1e15
_CISPO_CAP = 5.0


class GRPOKeys(RolloutKeys):
    loss_type: Literal["dapo", "grpo", "dr_grpo", "cispo"] = "dapo"
    """This selects how the tokens' losses are averaged. `cispo` also caps a token's ratio in place of clipping it."""
    scale_rewards: Literal["group", "batch", "none"] | bool = "group"
    """Advantages are divided by the standard deviation of these rewards. True means `group`, and false `none`."""
    mask_truncated_completions: bool = False
    """Do not train on answers that were cut at `max_completion_length`."""
    num_iterations: PositiveInt = 1
    """Each batch of answers is trained on for this many updates."""
    epsilon: float = Field(default=0.2, gt=0, lt=1)
    """After the first iteration, a token's probability ratio to the sampling model is clipped below at 1 - this."""
    epsilon_high: PositiveFloat | None = None
    """That ratio is clipped above at 1 + this, by default `epsilon`. With `cispo` this is its cap, by default 5."""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """`sequence` gives all tokens of an answer the geometric mean of their ratios (GSPO)."""
    beta: NonNegativeFloat = 0.0
    """The KL divergence from the reference has this weight in the loss. At 0 there is no reference."""
    ref_model: NamesInput[str | None] = None
    """This model is the reference, and must have the same tokenizer. By default it is `initialization`."""
    log_rollouts: Harmless[bool] = False
    """Write every answer to `<run_dir>/rollouts.jsonl`."""

    @field_validator("scale_rewards")
    @classmethod
    def _as_word(cls, value: str | bool) -> str:
        return value if isinstance(value, str) else "group" if value else "none"

    @model_validator(mode="after")
    def _check_keys_have_an_effect(self) -> Self:
        self.refuse_changed(("z_loss", "label_smoothing"), "in GRPO")
        if self.loss_type == "cispo":
            self.refuse_changed(("epsilon",), "with loss_type=cispo")
            if (self.epsilon_high or 1) < 1:
                raise ValueError("with loss_type=cispo, epsilon_high is the largest ratio itself; set it to 1 or more")
        if not self.beta:
            self.refuse_changed(("ref_model",), "with beta=0")
        return self

    @property
    def updates_per_batch(self) -> int:
        return self.num_iterations


class GRPOTrainer(Trainer):
    Keys = GRPOKeys
    keys: GRPOKeys
    Collator = PromptCollator
    takes_images = True
    collator_keys: PromptKeys
    headline = "reward"
    no_change_advice = (
        "GRPO learns only where the answers to one prompt get different rewards, and never from None or, with "
        f"trainer.mask_truncated_completions, from a cut answer. See in {SAMPLES_FILE} whether trainer.rewards fits "
        "the answers, data.collator.max_completion_length cuts them, or the task is too hard or too easy."
    )
    target_extras = _EXTRAS
    report_charts: ClassVar[Mapping[str, str]] = {
        "Reward": "(initial_)?(eval_)?reward",
        "Reward by function": "rewards/.*/mean",
        "Share of groups without signal": "frac_reward_zero_std",
        "KL divergence": "(initial_)?(eval_)?kl",
        "Share of tokens clipped": "clip_ratio",
        "pass@k": "(initial_)?(eval_)?pass@.*",
        **sampling.SAMPLING_CHARTS,
        **EPISODE_CHARTS,
    }

    def __init__(
        self,
        config: RunConfig,
        rows: Any = None,
        eval_rows: Any = None,
        callbacks: Iterable[Callback] = (),
        rewards: Iterable[RewardFunction] = (),
        tools: Iterable[Code] = (),
        environment_factory: Code | Mapping[str, Code] | None = None,
    ) -> None:
        """`rewards` and `tools` are Python functions, which are appended to `trainer.rewards` and `trainer.tools`."""
        super().__init__(config, rows, eval_rows, callbacks)
        self._reward_functions = [rewards] if callable(rewards) else list(rewards)
        self._files, self._given = UserFiles(), GivenCode.of(tools, environment_factory)
        if isinstance(self.keys, GRPOKeys):  # `train` refuses another objective's config.
            named = self._given.as_keys(self.keys)
            named |= (
                {"rewards": with_functions(self.keys.rewards, self._reward_functions)} if self._reward_functions else {}
            )
            self.config = self.config.model_copy(update={"trainer": self.keys.model_copy(update=named)})

    @functools.cached_property
    def _toolbox(self) -> Toolbox | None:
        return self._given.toolbox(self.keys, self._files)

    @functools.cached_property
    def _rewards(self) -> RewardSet:
        keys, functions = self.keys, self._reward_functions
        if keys.max_turns and not keys.has_episodes:  # The keys cannot check this, as tools may come from Python.
            raise UserError("trainer.max_turns has no effect without trainer.tools or trainer.environment.")
        return RewardSet(keys.rewards, functions, keys.reward_weights, keys.reward_timeout, self._files, self._toolbox)

    @functools.cached_property
    def _reward_models(self) -> RewardModels:
        """They are apart from `_rewards`, since a memory plan needs them and must run none of the user's files."""
        return RewardModels(self.keys.rewards)

    def make_collator(self, tokenizer: Any) -> PromptCollator:
        kind: type = EpisodeCollator if self.keys.has_episodes else RewardedPromptCollator
        if self.Collator is not PromptCollator:  # A subclass's own collator gets the rewards' checks too.
            kind = type(self.Collator.__name__, (kind, self.Collator), {})
        source_count = len(self.config.data.sources) + bool(self.config.data.eval_dataset)
        collator = kind(self.collator_keys, tokenizer, self.keys.rewards, self._rewards.signatures, source_count)
        if toolbox := self._toolbox:
            collator.offer(toolbox.schemas, bool(toolbox.kinds))
            Dialogue(tokenizer, collator.template, (), toolbox.all_schemas)  # It refuses a template without tools.
        return collator

    def refuse_images(self) -> str | None:
        if self.keys.has_episodes:
            return "Episodes, with tools or an environment, are only text."
        blind = (
            each for each in self.keys.rewards if each.model or (each.name == "judge" and not each.needs_reference)
        )
        return next(
            (f"The reward {each.label} would judge an answer without seeing the image." for each in blind), None
        )

    def companions(self) -> dict[str, Companion]:
        log_probs = functools.partial(_log_probs, self.keys.temperature)
        return {"reference": Companion(log_probs, self.keys.ref_model, "trainer.ref_model")} if self.keys.beta else {}

    def answering(self) -> Answering:
        keys = self.keys
        needs = sampling.sampling_needs(keys, self.collator_keys, keys.num_generations, keys.temperature, keys.top_p)
        growth = keys.max_reset_length if keys.environments_by_name else 0
        return needs._replace(depends_on_time=keys.has_episodes, prompt_growth=growth)

    def reserved_bytes(self, mesh: Mesh) -> dict[str, int]:
        return self._reward_models.reserved_bytes(self.config, mesh, self.collator_keys.max_completion_length)

    def fingerprints(self) -> dict[str, str]:
        return self._reward_models.fingerprints()

    def record_files(self) -> list[str]:
        return [SAMPLES_FILE, ROLLOUTS_FILE] if self.keys.log_rollouts else [SAMPLES_FILE]

    def update_source(self, offline: OfflineUpdates) -> UpdateSource:
        return _RolloutUpdates(self, offline, self._rollouts(offline))

    def held_out_source(self, offline: OfflineUpdates) -> UpdateSource:
        return _RolloutUpdates(self, offline, self._rollouts(offline), is_held_out=True)

    def _rollouts(self, offline: OfflineUpdates) -> RolloutSource:
        keys, collator, answering = self.keys, cast(PromptCollator, offline.pipeline.collate), self.answering()
        rewards = self._rewards.load(offline.learner.programs.layout.mesh, self.config, self._reward_models)
        largest, stage = _LARGEST_UNSCALED_REWARD if keys.scale_rewards == "none" else _LARGEST_SCALED_REWARD, None
        if self._toolbox and collator.template and offline.policy:
            stop_ids, has_limit = offline.policy.engine.stop_ids, not self.collator_keys.is_length_open
            dialogue = Dialogue(collator.tokenizer, collator.template, stop_ids, self._toolbox.all_schemas)
            stage = Stage(self._toolbox, dialogue, keys.max_turns, answering.prompt_tokens, has_limit)
        settings = answering.sampling._replace(seed=self.config.seed)
        return RolloutSource(keys, offline, collator.tokenizer, settings, rewards, largest, stage)

    def row_sums(self, predictions: Predictions) -> Sums:
        """The divisor and the counts are 0 here. The source adds them, since it knows the completions it left out."""
        keys, targets = self.keys, predictions.targets
        advantage, share, sampled, is_stale = (targets.extras[name] for name in _EXTRAS)
        weights = targets.weights * share
        if keys.num_iterations == 1 and not keys.beta:
            # Every ratio is 1, so the gradient is that of a weighted NLL, which takes one pass over the logits.
            linear = dataclasses.replace(predictions, targets=targets._replace(weights=weights * advantage))
            total, _ = _tempered(keys.temperature, linear).weighted_nll()
            value = total if keys.loss_type == "cispo" else -(weights * advantage).sum()
            return {"loss": total - jax.lax.stop_gradient(total) + jax.lax.stop_gradient(value), "divisor": 0.0}

        log_probs = _log_probs(keys.temperature, predictions)
        log_ratios = log_probs - jnp.where(is_stale, sampled, jax.lax.stop_gradient(log_probs))
        is_by_token = keys.importance_sampling_level == "token"
        ratios = jnp.exp(log_ratios if is_by_token else _mean_over_completion(predictions, log_ratios))
        if keys.loss_type == "cispo":
            most = keys.epsilon_high or _CISPO_CAP
            losses = -advantage * jax.lax.stop_gradient(jnp.minimum(ratios, most)) * log_probs
            is_clipped = (ratios > most) & (advantage > 0)
        else:
            clipped = jnp.clip(ratios, 1 - keys.epsilon, 1 + (keys.epsilon_high or keys.epsilon))
            is_clipped = clipped * advantage < ratios * advantage
            losses = -advantage * jnp.where(is_clipped, clipped, ratios)
        totals = {"clip_ratio": is_clipped}
        if keys.beta:
            gap = predictions.companions["reference"] - log_probs
            totals["kl"] = (jnp.expm1(gap) - gap) * jnp.exp(log_ratios)
            losses += keys.beta * totals["kl"]
        means = {name: jnp.array([(values * targets.weights).sum(), 0]) for name, values in totals.items()}
        return {"loss": (losses * weights).sum(), "divisor": 0.0, **means}

    def summary_metrics(self, sums: Sums) -> dict[str, float]:
        return sampling.mean_metrics(sums)


def _tempered(temperature: float, predictions: Predictions) -> Predictions:
    return predictions if temperature == 1 else predictions.with_logits(lambda logits: logits / temperature)


def _log_probs(temperature: float, predictions: Predictions) -> jax.Array:
    return -_tempered(temperature, predictions).scores().nll


def _mean_over_completion(predictions: Predictions, values: jax.Array) -> jax.Array:
    """Give each target the mean of `values` over its completion, whose targets are always neighbours."""
    targets = predictions.targets
    places = jnp.stack([predictions.segments[targets.sources], targets.groups])
    completions = jnp.cumsum((places != jnp.roll(places, 1, axis=1)).any(axis=0).at[0].set(False))
    totals, counts = (jax.ops.segment_sum(each * targets.weights, completions, len(values)) for each in (values, 1))
    return (totals / jnp.maximum(counts, 1))[completions]


class _RolloutBuffer(NamedTuple):
    """The iterations on one rollout need only this. A checkpoint between two of them stores it, as a JSON list."""

    groups: list[Group]
    sums: dict[str, Any]
    origins: list[str]
    is_last: bool
    ends_epoch: bool

    @classmethod
    def from_json(cls, values: list[Any], pictures: Mapping[str, Picture]) -> Self:
        if any(key not in pictures for _, _, *keys in values[0] for key in keys):
            raise UserError("An image of the rollout that the run stopped within has changed. Restore it.")
        groups = [
            Group(prompt, [ScoredCompletion(*each) for each in completions], tuple(pictures[key] for key in keys))
            for prompt, completions, *keys in values[0]
        ]
        return cls(groups, *values[1:])

    def to_json(self) -> list[Any]:
        """A picture is stored as its key, and is found again in the data."""
        groups = [[prompt, scored, *(each.key for each in pictures)] for prompt, scored, pictures in self.groups]
        return [groups, *self[1:]]

    @property
    def has_signal(self) -> bool:
        return any(np.float32(each.advantage) for group in self.groups for each in group.completions)


class _RolloutUpdates(NamedTuple):
    """For each batch of prompts, this source samples and scores a rollout, and makes `num_iterations` updates of it."""

    trainer: GRPOTrainer
    offline: OfflineUpdates
    rollouts: RolloutSource
    is_held_out: bool = False
    """Held-out rollouts are only scored, and their loss is minus the mean reward."""

    @property
    def _collator(self) -> PromptCollator:
        return cast(PromptCollator, self.offline.pipeline.collate)

    @contextlib.contextmanager
    def open(self, start: ResumePoint) -> Iterator[Iterator[Update]]:
        with sampling.prompt_batches(self.offline, start, self._collator) as batches:
            yield self._evaluations(batches, start) if self.is_held_out else self._updates(batches, start)

    def _evaluations(self, batches: Iterator[UpdateBatch], start: ResumePoint) -> Iterator[Update]:
        for batch in batches:
            rollout, scores = self.rollouts.held_out(batch, start.step)
            sums = self._sums(rollout, scores)
            total, count = sums["reward"]
            update = pack_update([], batch, self.offline.learner.programs)
            lines = scoring.rollout_records(rollout, scores, np.zeros(len(rollout.completions)))
            yield update._replace(sums=sums | {"loss": -total, "divisor": count}, records={ROLLOUTS_FILE: lines})

    def _updates(self, batches: Iterator[UpdateBatch], start: ResumePoint) -> Iterator[Update]:
        keys, first_step, before = self.trainer.keys, start.step + 1, (start.position, start.skip)
        if state := start.source_state:  # The run was saved between two iterations.
            pictures = self._pictures_of_rollout(*state["rows_from"]) if "rows_from" in state else {}
            buffer = _RolloutBuffer.from_json(state["lesson"], pictures)
            batch = UpdateBatch([], buffer.origins, Counter(), start.position, buffer.is_last, buffer.ends_epoch)
            for iteration in range(state["iterations_done"], keys.num_iterations):
                yield self._update(buffer, batch, iteration, state.get("rows_from"))
                first_step += 1
        for step, first in zip(itertools.count(first_step, keys.num_iterations), batches, strict=False):
            batch, rollout, scores, is_trained, scoring_seconds = self.rollouts.for_update(first, batches, step)
            by_group = np.where(is_trained[:, None], scores.totals.reshape(-1, keys.num_generations), np.nan)
            advantages = scoring.group_advantages(by_group, str(keys.scale_rewards)).ravel()
            batch.notices += Counter({_NO_SIGNAL: 0 if advantages.any() else len(is_trained)})
            is_used = np.repeat(is_trained, keys.num_generations)
            scored = list(itertools.compress(zip(rollout.completions, advantages.tolist(), strict=True), is_used))
            buffer = self._buffer(batch, scored, self._sums(rollout, scores))
            records = {SAMPLES_FILE: scoring.best_and_worst_records(rollout, scores, advantages)}
            if keys.log_rollouts:
                lines = zip(scoring.rollout_records(rollout, scores, advantages), is_used.tolist(), strict=True)
                records[ROLLOUTS_FILE] = [line | {"used": used} if keys.extra_batches else line for line, used in lines]
            seconds = {"sampling": rollout.seconds, "scoring": scoring_seconds}
            yield self._update(buffer, batch, 0, before)._replace(seconds=seconds, records=records)
            for iteration in range(1, keys.num_iterations):
                yield self._update(buffer, dataclasses.replace(batch, notices=Counter()), iteration, before)
            before = batch.position, 0

    def _pictures_of_rollout(self, position: list[Any], skip: int) -> dict[str, Picture]:
        """Read a saved rollout's prompts again, and return their pictures by key."""
        with self.offline.pipeline.prompts(self._collator.prompts, Position(*position), skip) as batches:
            drawn = itertools.islice(batches, 1 + self.trainer.keys.extra_batches)
            return {picture.key: picture for batch in drawn for prompt in batch.beside for picture in prompt.pictures}

    def _sums(self, rollout: Rollout, scores: Scores) -> Sums:
        keys, size = self.trainer.keys, rollout.group_size
        passes = scoring.pass_sums(scores, size, keys.pass_at_k, keys.pass_threshold)
        return rollout.sums | scoring.reward_sums(scores, size) | passes

    def _buffer(self, batch: UpdateBatch, scored: list[tuple[Completion, float]], metrics: Sums) -> _RolloutBuffer:
        """Keep the completions that give a gradient. The divisors count the others too."""
        keys, tokens, groups = self.trainer.keys, 0, dict[tuple[int, tuple[int, ...]], Group]()
        for index, (each, advantage) in enumerate(scored):
            if each.is_truncated and keys.mask_truncated_completions:
                continue
            tokens += each.sampled_count
            if advantage or keys.beta:
                # An environment may give each episode of a group a prompt of its own.
                place, prompt = index // keys.num_generations, each.prompt.tokens
                group = groups.setdefault((place, tuple(prompt)), Group(prompt, [], each.prompt.pictures))
                group.completions.append(ScoredCompletion(each.tokens, each.log_probs, advantage, each.mask))
        count, longest = len(scored), self.trainer.collator_keys.max_completion_length
        sums = {name: np.asarray(pair).tolist() for name, pair in metrics.items()}
        sums |= {name: [0, tokens] for name in ["kl"] * bool(keys.beta) + ["clip_ratio"] * (keys.num_iterations > 1)}
        sums |= {"loss": 0.0, "divisor": {"grpo": count, "dr_grpo": count * longest}.get(keys.loss_type, tokens)}
        return _RolloutBuffer(list(groups.values()), sums, batch.origins, batch.is_last, batch.ends_epoch)

    def _update(self, buffer: _RolloutBuffer, batch: UpdateBatch, iteration: int, rows_from: Any) -> Update:
        """`rows_from` is the data's position before the rollout, with the number of batches that were skipped there."""
        keys, programs, examples = self.trainer.keys, self.offline.learner.programs, []

        def extras(completion: ScoredCompletion) -> dict[str, Any]:
            share = 1 / (sum(completion.mask or ()) or len(completion.tokens)) if keys.loss_type == "grpo" else 1
            return dict(zip(_EXTRAS, (completion.advantage, share, completion.log_probs, iteration > 0), strict=True))

        # LongRoPE and the balancing loss depend on an example's extent, so there the plan must not decide the splits.
        is_by_example = programs.layout.architecture.rope.long_from or keys.router_aux_loss_weight
        room = self.trainer.collator_keys.longest_example if is_by_example else programs.plan.lane_tokens
        for prompt, scored, pictures in buffer.groups:
            answers, masks = [each.tokens for each in scored], [each.mask for each in scored]
            examples += group_examples(prompt, answers, list(map(extras, scored)), room, masks, pictures)
        is_final = iteration + 1 == keys.num_iterations
        batch = dataclasses.replace(batch, is_last=batch.is_last and is_final, ends_epoch=batch.ends_epoch and is_final)
        # Checkpoints store these keys, so they keep their names.
        state = None if is_final else {"iterations_done": iteration + 1, "lesson": buffer.to_json()}
        if state and any(group.pictures for group in buffer.groups):
            state["rows_from"] = rows_from
        seconds = {"sampling": 0.0, "scoring": 0.0}
        return pack_update(examples, batch, programs)._replace(
            source_state=state, sums=buffer.sums, seconds=seconds, has_signal=buffer.has_signal
        )
