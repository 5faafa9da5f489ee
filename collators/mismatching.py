"""A pipeline that also packs each prompt of an update with the answers of the row before it."""

import functools
from collections import Counter
from dataclasses import dataclass

import numpy as np

from horizonlm_base.errors import UserError
from collators.examples import Example, MicroBatch
from collators.order import RecordBatch
from collators.packing import pack
from collators.pipeline import Pipeline, UpdateBatch


@dataclass
class MismatchedBatch(UpdateBatch):
    mismatched: list[MicroBatch]
    """This host's prompts with other rows' answers. They are packed apart, as they get no backward pass."""


@dataclass(frozen=True, kw_only=True)
class MismatchingPipeline(Pipeline):
    """For rows of one record and at most one example. The row before is that of the whole update, on any host."""

    max_length: int

    def _prepare(
        self, batch: RecordBatch | UserError, share: slice, rows: int, row_tokens: int, lanes: int
    ) -> UpdateBatch | UserError:
        prepared = super()._prepare(batch, share, rows, row_tokens, lanes)
        if isinstance(batch, UserError) or isinstance(prepared, UserError):
            return prepared
        count = len(batch.records)

        @functools.cache
        def examples_of(row: int) -> list[Example]:
            return self.collate([batch.records[row]], Counter())  # its notices are counted where it is trained on

        def before(row: int) -> Example:
            """The last row comes before the first, and a skipped row is passed over."""
            return next(each for back in range(1, count + 1) for each in examples_of((row - back) % count))

        try:
            examples = [
                with_answers_of(example, before(row), self.max_length)
                for row in range(count)[share]
                for example in examples_of(row)
            ]
        except UserError as error:  # in a row of another host
            return error
        return MismatchedBatch(**vars(prepared), mismatched=pack(examples, rows, row_tokens, lanes))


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
