"""Packing one update's examples into as few fixed-shape micro-batches as will hold them."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from collators.examples import Example, MicroBatch

_MOST_EXAMPLES_SEARCHED = 128  # the search takes quadratic time, and among many examples best fit leaves few gaps
_UPDATES_SIMULATED, _MOST_EXAMPLES_SIMULATED = 32, 512


class Demand(NamedTuple):
    """The lengths and the number of an update's examples, from which a micro-batch's shape is planned."""

    lengths: Sequence[int]
    """The lengths of a sample of examples."""
    examples: float
    """The average number of examples in an update."""
    parts: Sequence[float] = (1,)
    """The relative lengths of a typical example's prompt, and of the answers that share it."""

    @classmethod
    def of(cls, sample: Sequence[Example], examples: float) -> "Demand":
        branches = np.concatenate([[0], *(example.branches for example in sample)])
        return cls([len(example.tokens) for example in sample] or [1], examples, np.bincount(branches).tolist())

    @property
    def tokens(self) -> float:
        return self.examples * sum(self.lengths) / max(1, len(self.lengths))

    def fill(self, rows: int, row_tokens: int) -> float:
        """Estimate the share of real tokens in micro-batches of `[rows, row_tokens]`, by simulating updates."""
        updates = self._draw_updates()
        micro_batches = sum(-(-len(assign_rows(update, row_tokens)) // rows) for update in updates.tolist())
        return updates.sum() / (micro_batches * rows * row_tokens)

    def rows_needed(self, row_tokens: int) -> np.ndarray:
        """Return the number of packed rows that each of several simulated updates needs."""
        updates = self._draw_updates()
        counts = np.array([len(assign_rows(update, row_tokens)) for update in updates.tolist()])
        return counts * max(1, self.examples / _MOST_EXAMPLES_SIMULATED)

    def sample_rows(self, count: int, row_tokens: int) -> list[np.ndarray]:
        """Return the examples' lengths in `count` rows of simulated updates."""
        rows: list[np.ndarray] = []
        for update in itertools.cycle(np.minimum(self._draw_updates(), row_tokens)):
            rows += [update[own] for own in assign_rows(update.tolist(), row_tokens)]
            if len(rows) >= count:
                break
        # The first rows of an update get its longest examples, so the sample is spread over all of them.
        return [rows[int((number + 0.5) * len(rows) / count)] for number in range(count)]

    def _draw_updates(self) -> np.ndarray:
        count = max(1, min(round(self.examples), _MOST_EXAMPLES_SIMULATED))
        return np.random.default_rng(0).choice(self.lengths, (_UPDATES_SIMULATED, count))


def assign_rows(lengths: Sequence[int], row_tokens: int) -> list[list[int]]:
    """Solve the bin packing: return the indices of the examples that share each row. No example is split."""
    if max(lengths, default=0) > row_tokens:
        raise ValueError(f"An example of {max(lengths)} tokens does not fit a row of {row_tokens}.")
    longest_first = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    rows = _best_fit(lengths, longest_first, row_tokens)
    could_save_a_row = (len(rows) - 1) * row_tokens >= sum(lengths)
    if could_save_a_row and len(lengths) <= _MOST_EXAMPLES_SEARCHED:
        return min(rows, _fullest_rows(lengths, longest_first, row_tokens), key=len)
    return rows


def _best_fit(lengths: Sequence[int], order: list[int], row_tokens: int) -> list[list[int]]:
    """Put each example into the smallest gap that holds it."""
    rows: list[list[int]] = []
    gaps: list[tuple[int, int]] = []  # (free tokens, row), sorted
    for index in order:
        tightest = bisect.bisect_left(gaps, (lengths[index], 0))
        if tightest < len(gaps):
            free, row = gaps.pop(tightest)
        else:
            free, row = row_tokens, len(rows)
            rows.append([])
        rows[row].append(index)
        bisect.insort(gaps, (free - lengths[index], row))
    return rows


def _fullest_rows(lengths: Sequence[int], order: list[int], row_tokens: int) -> list[list[int]]:
    """Fill each row with the next example, and with the subset of the rest that leaves the smallest gap."""
    rows = []
    while order:
        first, *rest = order
        # Bit `n` of `totals[i]` is set if some of the first `i` others add up to `n` tokens.
        totals, within_row = [1], (2 << int(row_tokens - lengths[first])) - 1
        for index in rest:
            totals.append((totals[-1] | totals[-1] << int(lengths[index])) & within_row)
        row, missing = [first], totals[-1].bit_length() - 1
        for index, without in zip(rest[::-1], totals[-2::-1], strict=True):
            if not without >> missing & 1:
                row.append(index)
                missing -= int(lengths[index])
        rows.append(row)
        order = [index for index in rest if index not in row]
    return rows


def pack(examples: Sequence[Example], rows: int, row_tokens: int, lanes: int = 1) -> list[MicroBatch]:
    """Pack examples into micro-batches of `[rows, row_tokens]`. A row has `lanes` equal parts that no example crosses.

    The last micro-batch may have empty lanes. Its full ones are dealt out in turn, so that the rows have similar loads.
    """
    lane_tokens = row_tokens // lanes
    assigned = assign_rows([len(example.tokens) for example in examples], lane_tokens)
    filled = [[examples[index] for index in indices] for indices in assigned]
    batches, has_pictures = [], any(example.pictures for example in examples)
    for first in range(0, len(filled), rows * lanes):
        batches.append(MicroBatch.empty(rows, row_tokens, examples[0].targets.extras or ()))
        if has_pictures:
            batches[-1] = batches[-1]._replace(pictures=np.fromiter(([] for _ in range(rows)), object))
        for row in range(rows):
            _fill_row(batches[-1], row, filled[first + row : first + rows * lanes : rows], lane_tokens)
    return batches


def _fill_row(batch: MicroBatch, row: int, lanes: Sequence[Sequence[Example]], lane_tokens: int) -> None:
    segment = first_target = 0
    for lane, examples in enumerate(lanes):
        start = lane * lane_tokens
        for example in examples:
            if (example.branches[1:] < example.branches[:-1]).any():
                raise ValueError("An example's branches must be in order: first the prompt, then one answer at a time.")
            segment += 1
            span = slice(start, start + len(example.tokens))
            batch.tokens[row, span] = example.tokens
            batch.positions[row, span] = example.positions
            batch.branches[row, span] = example.branches
            batch.segments[row, span] = segment
            if example.pictures:
                batch.pictures[row].append((span, example.pictures))
            targets = example.targets._replace(sources=example.targets.sources + start)
            extras = [(packed, targets.extras[name]) for name, packed in batch.targets.extras.items()]
            for packed, values in [*zip(batch.targets[:-1], targets[:-1], strict=True), *extras]:
                packed[row, first_target : first_target + len(values)] = values
            start, first_target = span.stop, first_target + len(targets.ids)
