"""Packing one update's examples into as few fixed-shape micro-batches as will hold them."""

import bisect
from collections.abc import Sequence

from collators.examples import Example, MicroBatch


def assign_rows(lengths: Sequence[int], row_tokens: int) -> list[list[int]]:
    """The indices that share each row, by best fit in decreasing length. Nothing is split."""
    rows: list[list[int]] = []
    gaps: list[tuple[int, int]] = []  # (free tokens, row), sorted
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        if lengths[index] > row_tokens:
            raise ValueError(f"An example of {lengths[index]} tokens does not fit a row of {row_tokens}.")
        tightest = bisect.bisect_left(gaps, (lengths[index], 0))
        if tightest < len(gaps):
            free, row = gaps.pop(tightest)
        else:
            free, row = row_tokens, len(rows)
            rows.append([])
        rows[row].append(index)
        bisect.insort(gaps, (free - lengths[index], row))
    return rows


def pack(examples: Sequence[Example], rows: int, row_tokens: int) -> list[MicroBatch]:
    """Micro-batches of `[rows, row_tokens]`. The last may have empty rows."""
    assigned = assign_rows([len(example.tokens) for example in examples], row_tokens)
    batches = []
    for first in range(0, len(assigned), rows):
        batches.append(MicroBatch.empty(rows, row_tokens))
        for row, indices in enumerate(assigned[first : first + rows]):
            _fill_row(batches[-1], row, [examples[index] for index in indices])
    return batches


def _fill_row(batch: MicroBatch, row: int, examples: Sequence[Example]) -> None:
    start = first_target = 0
    for segment, example in enumerate(examples, 1):
        span = slice(start, start + len(example.tokens))
        batch.tokens[row, span] = example.tokens
        batch.positions[row, span] = example.positions
        batch.branches[row, span] = example.branches
        batch.segments[row, span] = segment
        targets = example.targets._replace(sources=example.targets.sources + start)
        for packed, values in zip(batch.targets, targets, strict=True):
            packed[row, first_target : first_target + len(values)] = values
        start, first_target = span.stop, first_target + len(targets.ids)
