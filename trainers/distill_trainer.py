"""Distillation: the loss is the mean, over an update's targets, of a divergence from a teacher's distribution."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
from pydantic import Field, PositiveFloat, model_validator

from collators.chat.messages import find_conversations
from collators.examples import UpdateBatch
from collators.parsing import Fields
from collators.prompts import CompletionKeys, PromptCollator, group_examples
from collators.rows import MESSAGE_LISTS, QUERIES
from collators.sft import SFTCollator, SFTKeys
from collators.sources.base import BadRow, Source
from configs.schema import RunConfig
from configs.schema.base import NamesInput
from horizonlm_store.metrics_file import SAMPLES_FILE
from trainers.rollouts import sampling
from trainers.step.policy import Answering
from trainers.step.predictions import Companion, Predictions, Sums
from trainers.trainer import Trainer
from trainers.updates import OfflineUpdates, ResumePoint, Update, UpdateSource, pack_update


class DistillKeys(sampling.SamplingKeys):
    teacher: NamesInput[str] = Field(min_length=1)
    """The teacher must have the student's vocabulary, but for added tokens in spare rows. Its family may differ."""
    beta: float = Field(default=1.0, ge=0, le=1)
    """At 0 the loss is KL(teacher ‖ student), at 1 the reverse, and in between a Jensen-Shannon divergence."""
    temperature: PositiveFloat = 1.0
    """This temperature applies to both distributions, and to sampling the student's own answers."""
    on_policy: float = Field(default=0.0, ge=0, le=1)
    """In this share of the updates the student samples the answers. At 1 the rows need only prompts."""

    @model_validator(mode="after")
    def _check_keys_have_an_effect(self) -> Self:
        self.refuse_changed(("z_loss", "label_smoothing"), "in distillation")
        if not self.on_policy:
            self.refuse_changed(("top_k", "min_p", "stop"), "with on_policy=0")
        return self

    def check_run(self, run: RunConfig) -> None:
        collator = cast(DistillCollatorKeys, run.data.collator)
        if not self.on_policy:
            collator.refuse_changed(("max_completion_length",), "with trainer.on_policy=0")
        elif collator.max_completion_length >= collator.length_limit:
            raise ValueError("data.collator.max_completion_length leaves a prompt no room in max_length. Lower it")
        if self.on_policy == 1:
            collator.refuse_changed(("loss_on", "overlong", "example_per_turn"), "with trainer.on_policy=1")


class DistillCollatorKeys(SFTKeys, CompletionKeys):
    """The data's answers are tokenized as in SFT, and the student's own are limited as in GRPO."""


class _SFTPromptCollator(PromptCollator):
    prompt_columns = (*MESSAGE_LISTS, "instruction", "question", "prompt", "problem", *QUERIES, "input")
    """SFT tries them in this order."""


class DistillCollator(SFTCollator):
    Keys = DistillCollatorKeys
    as_prompts: PromptCollator | None = None
    """This parses the same rows as prompts, for the updates in which the student samples the answers."""

    def inspect(self, source: Source, label: str) -> int:
        if self.as_prompts:
            self.as_prompts.inspect(source, label)
        return super().inspect(source, label)

    def _content(self, row: Fields) -> Any:
        has_prompt = row.keys() & {"prompt", "question"}
        if has_prompt and not find_conversations(row) and not row.keys() & {"text", "input_ids"}:
            raise BadRow("the row has a prompt and no answer. Add a `completion`, or set trainer.on_policy=1.")
        return super()._content(row)


class DistillTrainer(Trainer):
    Keys = DistillKeys
    keys: DistillKeys
    Collator = DistillCollator
    collator_keys: DistillCollatorKeys
    report_charts: ClassVar[Mapping[str, str]] = {"KL divergence": "(initial_)?(eval_)?kl", **sampling.SAMPLING_CHARTS}

    def make_collator(self, tokenizer: Any) -> SFTCollator:
        if self.keys.on_policy == 1:
            return PromptCollator(self.collator_keys, tokenizer)
        collator = self.Collator(self.collator_keys, tokenizer)
        collator.as_prompts = _SFTPromptCollator(self.collator_keys, tokenizer) if self.keys.on_policy else None
        return collator

    def companions(self) -> dict[str, Companion]:
        return {"teacher": Companion(model=self.keys.teacher, key="trainer.teacher")}

    def answering(self) -> Answering | None:
        if not self.keys.on_policy:
            return None
        return sampling.sampling_needs(self.keys, self.collator_keys, 1, self.keys.temperature)

    def record_files(self) -> list[str]:
        return [SAMPLES_FILE] if self.keys.on_policy else []

    def update_source(self, offline: OfflineUpdates) -> UpdateSource:
        collator = cast(PromptCollator, getattr(offline.pipeline.collate, "as_prompts", offline.pipeline.collate))
        return _OnPolicyUpdates(self, offline, collator) if self.keys.on_policy else offline

    def held_out_source(self, offline: OfflineUpdates) -> UpdateSource:
        """Evaluate on the data's answers, unless the rows are only prompts."""
        collator = offline.pipeline.collate
        return _OnPolicyUpdates(self, offline, collator, True) if isinstance(collator, PromptCollator) else offline

    def row_sums(self, predictions: Predictions) -> Sums:
        divergences = functools.partial(_divergences, self.keys.beta, self.keys.temperature)
        loss, values = predictions.weighted_sum(divergences, beside=[predictions.companions["teacher"]])
        weights = predictions.targets.weights
        return {"loss": loss, "divisor": weights.sum(), "kl": jnp.array([values[:, 1] @ weights, weights.sum()])}

    def summary_metrics(self, sums: Sums) -> dict[str, float]:
        return sampling.mean_metrics(sums)


def _divergences(beta: float, temperature: float, student: jax.Array, teacher: jax.Array) -> jax.Array:
    """Map both models' logits, `[chunk, vocabulary]`, to `[chunk, 2]`: the loss, and KL(teacher ‖ student)."""
    shared = min(student.shape[1], teacher.shape[1])  # Any further logits are padding, and belong to no token.
    student, teacher = (jax.nn.log_softmax(logits[:, :shared] / temperature) for logits in (student, teacher))

    def kl(first: jax.Array, second: jax.Array) -> jax.Array:
        return (jnp.exp(first) * (first - second)).sum(axis=-1)

    if beta in (0, 1):
        loss = kl(student, teacher) if beta else kl(teacher, student)
    else:
        mixture = jnp.logaddexp(student + math.log1p(-beta), teacher + math.log(beta))
        loss = beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)
    return jnp.stack([loss, jax.lax.stop_gradient(kl(teacher, student))], axis=-1)


class _OnPolicyUpdates(NamedTuple):
    """This source spreads the updates on the student's completions evenly among those on the data's answers."""

    trainer: DistillTrainer
    offline: OfflineUpdates
    collator: PromptCollator
    is_held_out: bool = False

    @contextlib.contextmanager
    def open(self, start: ResumePoint) -> Iterator[Iterator[Update]]:
        share = self.trainer.keys.on_policy
        with (
            sampling.prompt_batches(self.offline, start, self.collator) as batches,
            self.offline.open(start) if share < 1 else contextlib.nullcontext(itertools.repeat(None)) as from_data,
        ):
            yield (
                update if update and int(step * share) == int((step - 1) * share) else self._sampled(batch, step)
                for step, batch, update in zip(itertools.count(start.step + 1), batches, from_data, strict=False)
            )

    def _sampled(self, batch: UpdateBatch, step: int) -> Update:
        programs, step = self.offline.learner.programs, sampling.HELD_OUT_STEP if self.is_held_out else step
        settings, examples = (
            cast(Answering, self.trainer.answering()).sampling._replace(seed=self.trainer.config.seed),
            [],
        )
        rollout = sampling.RolloutSampler(self.offline, batch, self.collator.tokenizer, settings, step).sample()
        for each in rollout.completions:
            examples += group_examples(each.prompt.tokens, [each.tokens], [{}], programs.plan.lane_tokens)
        return pack_update(examples, batch, programs)._replace(
            sums=rollout.sums | {"loss": 0.0, "divisor": 0.0},
            seconds={"sampling": rollout.seconds},
            records={SAMPLES_FILE: list(map(sampling.sample_record, rollout.completions[:1]))},
        )
