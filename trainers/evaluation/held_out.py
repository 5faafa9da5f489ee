"""Evaluating on the held-out rows: their loss, and their prompts with the answers that the data gives."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from horizonlm_base.activity import Activity, doing
from horizonlm_base.errors import log
from horizonlm_base.pictures import Picture, pictures_within
from collators.examples import Example, MicroBatch
from collators.images.decoding import PictureDecoder
from collators.order import START
from collators.pipeline import Pipeline
from collators.sft import SFTCollator
from horizonlm_store.metrics_file import ROLLOUTS_FILE
from trainers.loading.inputs import Inputs
from trainers.step.learner import Learner, Scorer, add_sums
from trainers.step.policy import Policy
from trainers.step.predictions import Sums
from trainers.updates import OfflineUpdates, ResumePoint


@dataclass
class Evaluator:
    """The evaluator computes the objective's loss and metrics on the held-out rows, with the scorer's weights."""

    inputs: Inputs
    scorer: Scorer
    policy: Policy | None = None
    total_steps: int | None = None
    is_training_data: bool = False
    """The model was trained on these rows, so their metrics are named `train_` and not `eval_`."""
    answers: list[dict[str, Any]] | None = None
    """If it is a list, it gets the answers that an objective samples for its metrics."""
    _has_reported_notices: bool = False

    def evaluate(self, when: str, before_batch: Callable[[], None] = lambda: None, step: int = 0) -> dict[str, float]:
        if self.inputs.held_out is None:
            return {}
        source_sums: Sums = {}
        with doing("computing the loss", "rows", self.inputs.held_out.order.rows_an_epoch) as scoring:
            micro_batches = self._micro_batches(self.inputs.held_out, before_batch, step, source_sums, scoring)
            sums = add_sums(self.scorer.evaluate(micro_batches), source_sums)
        if not sums.get("divisor"):
            log.warning(f"There is no held-out loss {when}: the held-out rows have no target.")
            return {}
        objective = self.inputs.objective
        metrics = {"loss": float(sums["loss"] / sums["divisor"])} | objective.summary_metrics(sums)
        kind, prefix = ("Training", "train") if self.is_training_data else ("Held-out", "eval")
        log.info(f"{kind} {objective.headline} {when}: {metrics[objective.headline]:.4f}")
        return {f"{prefix}_{name}": value for name, value in metrics.items() if math.isfinite(value)}

    def _micro_batches(
        self, pipeline: Pipeline, before_batch: Callable[[], None], step: int, source_sums: Sums, scoring: Activity
    ) -> Iterator[MicroBatch]:
        """Sums that come with an update, and not from its micro-batches, are added to `source_sums`."""
        notices = Counter[str]()
        offline = OfflineUpdates(pipeline, cast(Learner, self.scorer), self.policy, self.total_steps)
        with self.inputs.objective.held_out_source(offline).open(ResumePoint(START, 0, None, step)) as updates:
            for update in updates:
                before_batch()
                notices += update.batch.notices
                if self.answers is not None:
                    self.answers += update.records.get(ROLLOUTS_FILE, ())
                source_sums |= add_sums(source_sums, update.sums)
                yield from update.batch.micro_batches
                scoring.done = update.batch.position.row
        self.inputs.report_unread(notices, "the held-out rows")
        if not self._has_reported_notices:
            for notice, count in notices.items():
                log.warning(f"In the held-out rows, {count:,} {notice}.")
        self._has_reported_notices = True


class Question(NamedTuple):
    prompt: list[int]
    answer: list[int]
    """It is empty if the row is only a prompt."""
    pictures: tuple[Picture, ...] = ()


def held_out_questions(inputs: Inputs) -> Iterator[Question]:
    """Yield each held-out example's prompt and answer, in order. Plain text has no prompt, and yields nothing."""
    config, pipeline = inputs.config, inputs.held_out
    assert pipeline is not None
    data = config.data.model_copy(update={"collator": config.data.collator.answers_only()})
    variant = copy.copy(inputs.objective)  # A user's class may take further arguments, so no new one is made.
    variant.config = config.model_copy(update={"data": data, "trainer": config.trainer.answers_only()})
    collator = variant.make_collator(inputs.tokenizer)
    if isinstance(collator, SFTCollator):
        collator.images = inputs.images.processor
    for batch in pipeline.order.batches():
        for first in range(0, len(batch.records), pipeline.records_per_row):
            examples = collator(batch.records[first : first + pipeline.records_per_row], Counter())
            # The pixels only show that the images are whole. Those of all rows would not fit in memory.
            if PictureDecoder(pipeline.keys)(examples, batch.records[first].origin, Counter()):
                yield from filter(None, map(_last_exchange, examples))


def _last_exchange(example: Example) -> Question | None:
    """Split an example at the start of its last answer. Of several alternative answers, the first is taken."""
    targets, tokens = example.targets, example.tokens
    if not len(targets.sources):
        return Question(tokens.tolist(), [], example.pictures)
    sources = targets.sources[targets.groups == 0] if example.branches.any() else targets.sources
    if len(sources) in (0, len(tokens) - 1):
        return None
    start = sources[np.flatnonzero(np.diff(sources, prepend=-2) > 1)[-1]] + 1
    if (pictures := pictures_within(tokens, example.pictures, slice(start))) is None:
        return None
    return Question(tokens[:start].tolist(), tokens[start : sources[-1] + 2].tolist(), pictures)
