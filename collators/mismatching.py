"""A pipeline that also packs each prompt of an update with the answers of the row before it."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from collators.examples import Example, MicroBatch
from collators.packing import pack
from collators.pipeline import Pipeline
from collators.sources.base import Record


@dataclass(frozen=True, kw_only=True)
class MismatchingPipeline(Pipeline):
    """For rows of one record and at most one example. The row before is that of the whole update, on any host."""

    max_length: int

    def _packed(
        self, share: slice, rows: int, row_tokens: int, lanes: int, records: Sequence[Record], notices: Counter[str]
    ) -> tuple[list[MicroBatch], list[MicroBatch]]:
        """The second are this host's prompts with other rows' answers: apart, as they get no backward pass."""
        matched, count = super()._packed(share, rows, row_tokens, lanes, records, notices)[0], len(records)

        @functools.cache
        def examples_of(row: int) -> list[Example]:
            return self.examples_of([records[row]], Counter())  # its notices are counted where it is trained on

        def before(row: int) -> Example:
            """The last row comes before the first, and a skipped row is passed over."""
            return next(each for back in range(1, count + 1) for each in examples_of((row - back) % count))

        own = ((row, example) for row in range(count)[share] for example in examples_of(row))
        mismatched = [with_answers_of(example, before(row), self.max_length) for row, example in own]
        return matched, pack(mismatched, rows, row_tokens, lanes)


def with_answers_of(example: Example, other: Example, max_length: int) -> Example:
    """`other` under the prompt of `example`, which keeps as much of its end as the longer answer leaves room for."""
    start = np.count_nonzero(other.branches == 0)
    longest_answer = other.positions.max() + 1 - start
    prompt = example.tokens[example.branches == 0][longest_answer - max_length :]
    shift = len(prompt) - start
    return Example(
        np.concatenate([prompt, other.tokens[start:]]),
        np.concatenate([np.arange(len(prompt)), other.positions[start:] + shift]),
        np.concatenate([np.zeros_like(prompt), other.branches[start:]]),
        other.targets._replace(sources=other.targets.sources + shift),
    )
