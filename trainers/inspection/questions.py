"""The held-out rows as prompts, each with the answer that the data gives."""

import copy
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from collators.examples import Example
from trainers.inputs.opening import Inputs
from trainers.objective import Objective


class Question(NamedTuple):
    prompt: list[int]
    answer: list[int]
    """Empty where the row is only a prompt."""


def held_out_questions(objective: Objective, inputs: Inputs) -> Iterator[Question]:
    """In the order of the rows. Plain text gives none."""
    config, pipeline = objective.config, inputs.held_out
    assert pipeline is not None
    data = config.data.model_copy(update={"collator": config.data.collator.answers_only()})
    asking = copy.copy(objective)  # and no new one, since a user's class may take further arguments
    asking.config = config.model_copy(update={"data": data, "trainer": config.trainer.answers_only()})
    collator = asking.make_collator(inputs.tokenizer)
    for batch in pipeline.order.batches():
        for first in range(0, len(batch.records), pipeline.records_per_row):
            examples = collator(batch.records[first : first + pipeline.records_per_row], Counter())
            yield from filter(None, map(_last_exchange, examples))


def _last_exchange(example: Example) -> Question | None:
    """The prompt of the last answer, and that answer; of several, the first."""
    targets, tokens = example.targets, example.tokens
    if not len(targets.sources):
        return Question(tokens.tolist(), [])
    sources = targets.sources[targets.groups == 0] if example.branches.any() else targets.sources
    if len(sources) in (0, len(tokens) - 1):
        return None
    start = sources[np.flatnonzero(np.diff(sources, prepend=-2) > 1)[-1]] + 1
    return Question(tokens[:start].tolist(), tokens[start : sources[-1] + 2].tolist())
