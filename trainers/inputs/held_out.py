"""Held-out loss and sample answers, before, during and after training."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from horizonlm_base.errors import log
from collators.chat.prompts import encode_prompt
from collators.examples import MicroBatch
from collators.pipeline import Pipeline
from models.decoder import Decoder
from models.generation import Sampling, generate
from sharding import hosts
from trainers.inputs.opening import Inputs
from trainers.objective import Objective
from trainers.step.learner import Scorer
from trainers.updates import feed


@dataclass
class Evaluator:
    objective: Objective
    inputs: Inputs
    scorer: Scorer
    _has_reported_notices: bool = False

    def evaluate(self, when: str, before_batch: Callable[[], None] = lambda: None) -> dict[str, float]:
        if self.inputs.held_out is None:
            return {}
        sums = self.scorer.evaluate(self._micro_batches(self.inputs.held_out, before_batch))
        if not sums.get("divisor"):
            log.warning(f"There is no held-out loss {when}: the held-out rows have no target.")
            return {}
        metrics = {"loss": float(sums["loss"] / sums["divisor"])} | self.objective.summary_metrics(sums)
        log.info(f"Held-out loss {when}: {metrics['loss']:.4f}")
        return {f"eval_{name}": value for name, value in metrics.items() if math.isfinite(value)}

    def show_samples(self, when: str) -> None:
        trainer, layout, tokenizer = self.objective.config.trainer, self.scorer.programs.layout, self.inputs.tokenizer
        model = Decoder(layout.architecture, layout.compute_dtype)
        for question in trainer.sample_prompts:
            prompt = encode_prompt(tokenizer, self.inputs.collator.template, question)
            stops = self.inputs.generation.get("eos_token_id", [])
            (answer,) = generate(model, self.scorer.compute_params(), [prompt], stops, Sampling(trainer.sample_tokens))
            shown = tokenizer.decode(answer, skip_special_tokens=True) + ("" if answer[-1] in stops else " […]")
            log.info(f"Sample {when}:\n  > {question}\n  " + shown.strip().replace("\n", "\n  "))

    def name_unread(self, notices: Counter[str], place: str) -> None:
        """Takes what the start-up's account lacks out of `notices`."""
        self.inputs.account.take(notices, place)
        if hosts.is_leader() and (quiet := self.inputs.account.report()):
            log.info(f"Not read in {place}: {quiet}.")

    def _micro_batches(self, pipeline: Pipeline, before_batch: Callable[[], None]) -> Iterator[MicroBatch]:
        notices = Counter[str]()
        with feed(pipeline, self.scorer.programs) as updates:
            for batch, *_ in updates:
                before_batch()
                notices += batch.notices
                yield from batch.micro_batches
        self.name_unread(notices, "the held-out rows")
        if not self._has_reported_notices:
            for notice, count in notices.items():
                log.warning(f"In the held-out rows, {count:,} {notice}.")
        self._has_reported_notices = True
