"""Distillation: the loss is the mean, over an update's targets, of a divergence from a teacher's distribution."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from pydantic import Field, PositiveFloat, model_validator

from collators.chat.messages import find_conversations
from collators.fields import Fields
from collators.prompts import AnswerKeys, PromptCollator, group_examples
from collators.rows import MESSAGE_LISTS
from collators.sft import SFTCollator, SFTKeys
from collators.sources.base import BadRow, Source
from collators.update_batch import UpdateBatch
from configs.schema import RunConfig, TrainerConfig
from configs.schema.base import NamesInput
from trainers.rollouts.answers import (
    CHARTS,
    HELD_OUT,
    answer_prompts,
    answering_of,
    means_in,
    prompt_batches,
    sample_of,
)
from trainers.step.companion import Companion
from trainers.step.policy import Answering
from trainers.step.predictions import Predictions, Sums
from trainers.storage.metrics_file import SAMPLES_FILE
from trainers.trainer import Trainer
from trainers.updates import Bookmark, OfflineUpdates, Update, UpdateSource, update_of


class DistillKeys(TrainerConfig):
    teacher: NamesInput[str] = Field(min_length=1)
    """A model with the same vocabulary. It may be of another family."""
    beta: float = Field(default=1.0, ge=0, le=1)
    """0 is KL(teacher ‖ student) and 1 the reverse. Between them lies the generalised Jensen-Shannon divergence."""
    temperature: PositiveFloat = 1.0
    """Of both distributions, and for the student's own answers."""
    on_policy: float = Field(default=0.0, ge=0, le=1)
    """The share of updates whose answers the student samples. At 1 the rows need only prompts."""

    @model_validator(mode="after")
    def _check_keys_have_an_effect(self) -> Self:
        self.refuse_changed(("z_loss", "label_smoothing"), "in distillation")
        return self

    def check_run(self, run: RunConfig) -> None:
        collator: Any = run.data.collator
        if not self.on_policy:
            collator.refuse_changed(("max_completion_length",), "with trainer.on_policy=0")
        elif collator.max_completion_length >= collator.length_limit:
            raise ValueError("data.collator.max_completion_length leaves a prompt no room in max_length. Lower it")
        if self.on_policy == 1:
            collator.refuse_changed(("loss_on", "overlong", "example_per_turn"), "with trainer.on_policy=1")


class LessonKeys(SFTKeys, AnswerKeys):
    """The data's answers are read as in SFT, and the student's own as in GRPO."""


class _Questions(PromptCollator):
    questions = (*MESSAGE_LISTS, "instruction", "question", "prompt", "input")  # in the order that SFT tries them


class DistillCollator(SFTCollator):
    Keys = LessonKeys
    as_prompts: PromptCollator | None = None
    """Reads the same rows, for the updates in which the student answers."""

    def inspect(self, source: Source, label: str) -> int:
        if self.as_prompts:
            self.as_prompts.inspect(source, label)
        return super().inspect(source, label)

    def _content(self, row: Fields) -> Any:
        if (
            row.keys() & {"prompt", "question"}
            and not find_conversations(row)
            and not row.keys() & {"text", "input_ids"}
        ):
            raise BadRow("the row has a prompt and no answer. Add a `completion`, or set trainer.on_policy=1.")
        return super()._content(row)


class DistillTrainer(Trainer):
    Keys = DistillKeys
    Collator: ClassVar[Any] = DistillCollator
    report_charts: ClassVar[Mapping[str, str]] = {"KL divergence": "(initial_)?(eval_)?kl", **CHARTS}

    def make_collator(self, tokenizer: Any) -> Any:
        keys: Any = self.config.trainer
        if keys.on_policy == 1:
            return PromptCollator(self.config.data.collator, tokenizer)
        collator: Any = super().make_collator(tokenizer)
        collator.as_prompts = _Questions(self.config.data.collator, tokenizer) if keys.on_policy else None
        return collator

    def companions(self) -> dict[str, Companion]:
        keys: Any = self.config.trainer
        return {"teacher": Companion(model=keys.teacher, key="trainer.teacher")}

    def answering(self) -> Answering | None:
        keys: Any = self.config.trainer
        return answering_of(self.config, answers=1) if keys.on_policy else None

    def record_files(self) -> list[str]:
        return [SAMPLES_FILE] if self.answering() else []

    def update_source(self, offline: OfflineUpdates) -> UpdateSource:
        collator: Any = offline.pipeline.collate
        return (
            _OwnAnswers(self.config, offline, getattr(collator, "as_prompts", collator))
            if self.answering()
            else offline
        )

    def held_out_source(self, offline: OfflineUpdates) -> UpdateSource:
        """The data's answers, where the rows have any."""
        collator = offline.pipeline.collate
        return _OwnAnswers(self.config, offline, collator, True) if isinstance(collator, PromptCollator) else offline

    def row_sums(self, predictions: Predictions) -> Sums:
        keys: Any = self.config.trainer
        divergences = functools.partial(_divergences, keys.beta, keys.temperature)
        loss, values = predictions.weighted_sum(divergences, beside=[predictions.teacher])
        weights = predictions.targets.weights
        return {"loss": loss, "divisor": weights.sum(), "kl": jnp.array([values[:, 1] @ weights, weights.sum()])}

    def summary_metrics(self, sums: Sums) -> dict[str, float]:
        return means_in(sums)


def _divergences(beta: float, temperature: float, student: jax.Array, teacher: jax.Array) -> jax.Array:
    """Logits `[chunk, vocabulary]` -> `[chunk, 2]`: the loss, and KL(teacher ‖ student)."""
    shared = min(student.shape[1], teacher.shape[1])  # the rest is padding, which no token has
    student, teacher = (jax.nn.log_softmax(logits[:, :shared] / temperature) for logits in (student, teacher))

    def kl(first: jax.Array, second: jax.Array) -> jax.Array:
        return (jnp.exp(first) * (first - second)).sum(axis=-1)

    if beta in (0, 1):
        loss = kl(student, teacher) if beta else kl(teacher, student)
    else:
        mixture = jnp.logaddexp(student + math.log1p(-beta), teacher + math.log(beta))
        loss = beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)
    return jnp.stack([loss, jax.lax.stop_gradient(kl(teacher, student))], axis=-1)


@dataclass(frozen=True)
class _OwnAnswers:
    """The updates on the student's answers are spread evenly among those on the data's."""

    config: RunConfig
    offline: OfflineUpdates
    collator: PromptCollator
    is_held_out: bool = False

    @contextlib.contextmanager
    def open(self, start: Bookmark) -> Iterator[Iterator[Update]]:
        share: float = self.config.trainer.on_policy  # type: ignore[attr-defined]
        with (
            prompt_batches(self.offline, start, self.collator) as batches,
            self.offline.open(start) if share < 1 else contextlib.nullcontext(itertools.repeat(None)) as given,
        ):
            yield (
                update if update and int(step * share) == int((step - 1) * share) else self._sampled(batch, step)
                for step, batch, update in zip(itertools.count(start.step + 1), batches, given, strict=False)
            )

    def _sampled(self, batch: UpdateBatch, step: int) -> Update:
        programs, update = self.offline.learner.programs, HELD_OUT if self.is_held_out else step
        answers, sums, seconds = answer_prompts(
            self.offline, batch, self.collator.tokenizer, 1, self.config.seed, update
        )
        groups = (
            group_examples(each.prompt.tokens, [each.tokens], [{}], programs.plan.lane_tokens) for each in answers
        )
        return update_of(list(itertools.chain(*groups)), batch, programs)._replace(
            sums=sums | {"loss": 0.0, "divisor": 0.0},
            seconds={"sampling": seconds},
            records={SAMPLES_FILE: list(map(sample_of, answers[:1]))},
        )
