"""Held-out loss and sample answers, before, during and after training."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from horizonlm_base.errors import log
from collators.chat.prompts import encode_prompt
from collators.examples import MicroBatch
from collators.order import START
from collators.pipeline import Pipeline
from models.generation import Sampling
from sharding import hosts
from trainers.inputs.opening import Inputs
from trainers.objective import Objective
from trainers.step.compilation import memory_budget
from trainers.step.learner import Learner, Scorer, added
from trainers.step.policy import Policy, make_generator
from trainers.step.predictions import Sums
from trainers.updates import Bookmark, OfflineUpdates


@dataclass
class Evaluator:
    objective: Objective
    inputs: Inputs
    scorer: Scorer
    policy: Policy | None = None
    _has_reported_notices: bool = False

    def evaluate(self, when: str, before_batch: Callable[[], None] = lambda: None, step: int = 0) -> dict[str, float]:
        if self.inputs.held_out is None:
            return {}
        known: Sums = {}
        sums = added(self.scorer.evaluate(self._micro_batches(self.inputs.held_out, before_batch, step, known)), known)
        if not sums.get("divisor"):
            log.warning(f"There is no held-out loss {when}: the held-out rows have no target.")
            return {}
        metrics = {"loss": float(sums["loss"] / sums["divisor"])} | self.objective.summary_metrics(sums)
        log.info(f"Held-out {self.objective.headline} {when}: {metrics[self.objective.headline]:.4f}")
        return {f"eval_{name}": value for name, value in metrics.items() if math.isfinite(value)}

    def show_samples(self, when: str) -> None:
        trainer, tokenizer, stops = self.objective.config.trainer, self.inputs.tokenizer, self.inputs.stop_ids
        prompts = [encode_prompt(tokenizer, self.inputs.collator.template, each) for each in trainer.sample_prompts]
        answers = self.greedy_answers(prompts, trainer.sample_tokens) if prompts else []
        for question, answer in zip(trainer.sample_prompts, answers, strict=True):
            shown = tokenizer.decode(answer, skip_special_tokens=True) + ("" if answer[-1] in stops else " […]")
            log.info(f"Sample {when}:\n  > {question}\n  " + shown.strip().replace("\n", "\n  "))

    def greedy_answers(self, prompts: Sequence[Sequence[int]], max_tokens: int) -> list[list[int]]:
        layout, sampling = self.scorer.programs.layout, Sampling(max_tokens)
        generator = make_generator(layout, self.inputs.stop_ids, sampling, memory_budget(layout))
        answers = generator.sample(self.scorer.compute_params(), prompts, np.zeros((len(prompts), 2), np.uint32))
        return [answer.tokens.tolist() for answer in answers]

    def name_unread(self, notices: Counter[str], place: str) -> None:
        """Takes what the start-up's account lacks out of `notices`."""
        self.inputs.account.take(notices, place)
        if hosts.is_leader() and (quiet := self.inputs.account.report()):
            log.info(f"Not read in {place}: {quiet}.")

    def _micro_batches(
        self, pipeline: Pipeline, before_batch: Callable[[], None], step: int, known: Sums
    ) -> Iterator[MicroBatch]:
        """The sums that the source itself knows are added to `known`."""
        notices, offline = Counter[str](), OfflineUpdates(pipeline, cast(Learner, self.scorer), self.policy)
        with self.objective.held_out_source(offline).open(Bookmark(START, 0, None, step)) as updates:
            for update in updates:
                before_batch()
                notices += update.batch.notices
                known |= added(known, update.sums)
                yield from update.batch.micro_batches
        self.name_unread(notices, "the held-out rows")
        if not self._has_reported_notices:
            for notice, count in notices.items():
                log.warning(f"In the held-out rows, {count:,} {notice}.")
        self._has_reported_notices = True
