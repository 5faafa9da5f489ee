"""The plans that a config allows on a platform, fastest first."""

import math
from typing import get_args

import numpy as np

from collators.packing import Demand
from configs.schema import Recompute, RunConfig
from models.attention.backends import LONGEST_MASKED_ROW
from sharding.platforms import Platform
from trainers.step.forward import Plan

_MICRO_BATCHES_WANTED = 8  # the last of an update is half empty on average
_LEEWAY, _FILL_WORTH_MEMORY = 1024, 0.02
# Two costs, from the counts of the compiled 1B step and an H100's published rates.
_MICRO_BATCH_OVERHEAD = 512  # adding to the gradient totals takes as long as computing this many tokens
_LANE_THAT_DOUBLES = 16384  # in a lane this long, attention takes as long as all the rest


def candidate_plans(
    config: RunConfig, platform: Platform, demand: Demand, rows: int = 1, row_parts: int = 1
) -> list[Plan]:
    """A micro-batch has `rows`, and `row_parts` devices share each."""
    policies: tuple[Recompute, ...] = get_args(Recompute) if config.model.gradient_checkpointing else ("none",)
    if config.model.recompute != "auto":
        policies = (config.model.recompute,)
    wanted, longest_example = config.trainer.micro_batch_tokens, config.data.collator.longest_example
    if wanted != "auto":
        length = _round_up(wanted, row_parts)
        shapes = [(length, _lanes_in(length, longest_example, demand, rows) if platform.rows == "lanes" else 1)]
    elif platform.rows == "lanes":
        lane = _best_lane(_lane_lengths(longest_example, row_parts), demand, rows)
        shapes = [(lanes * lane, lanes) for lanes in _lane_counts(lane, platform, demand, rows)]
    else:
        shapes = [(_round_up(length, row_parts), 1) for length in _row_lengths(longest_example, platform, demand, rows)]

    def chunk(length: int) -> int:
        return max(1, min(platform.logit_chunk, length // config.trainer.num_logit_iterations))

    # Recomputing costs more than a shorter row does, until the row is too short to be efficient.
    plans = [Plan(length, policy, chunk(length), lanes) for policy in policies for length, lanes in shapes]
    return sorted(plans, key=lambda plan: plan.row_tokens < min(platform.efficient_row, shapes[0][0]))


def _row_lengths(longest_example: int, platform: Platform, demand: Demand, rows: int) -> list[int]:
    """The fastest length, then shorter ones down to the longest example."""
    shortest, tokens_per_row = _in_blocks(longest_example), demand.tokens / rows
    useful = max(min(platform.efficient_row, tokens_per_row), tokens_per_row / _MICRO_BATCHES_WANTED)
    lengths = [max(shortest, _in_blocks(min(platform.longest_row, useful)))]
    while lengths[-1] > shortest:
        lengths.append(max(shortest, _in_blocks(lengths[-1] / 2)))
    if platform.rows == "long":
        return lengths
    # Short rows hold only a few examples each, so the gaps that they leave depend much on the length.
    fills = {length: demand.fill(rows, length) for length in range(lengths[0], lengths[0] + _LEEWAY + 1, 128)}
    tightest = min(length for length, fill in fills.items() if fill >= max(fills.values()) - _FILL_WORTH_MEMORY)
    return sorted({tightest, *lengths}, reverse=True)


def _lane_lengths(longest_example: int, row_parts: int) -> range:
    block = math.lcm(128, row_parts)
    shortest = _round_up(longest_example, block)
    return range(shortest, _longest_lane(shortest) + 1, _round_up(shortest / 8, block))


def _longest_lane(shortest: int) -> int:
    return max(shortest, min(2 * shortest, LONGEST_MASKED_ROW))


def _best_lane(lengths: range | list[int], demand: Demand, rows: int) -> int:
    """A longer lane has smaller gaps, and more attention between examples that is computed for nothing."""

    def cost(lane: int) -> float:
        return np.ceil(demand.rows_needed(lane) / rows).mean() * lane * (1 + lane / _LANE_THAT_DOUBLES)

    return min(lengths, key=cost)


def _lanes_in(row_tokens: int, longest_example: int, demand: Demand, rows: int) -> int:
    counts = range(max(1, row_tokens // longest_example), 0, -1)
    lengths = [row_tokens // count for count in counts if row_tokens % count == 0]
    short = [length for length in lengths if length <= _longest_lane(lengths[0])]
    return row_tokens // _best_lane(short, demand, rows)


def _lane_counts(lane: int, platform: Platform, demand: Demand, rows: int) -> list[int]:
    """The fastest number of lanes in a row, then the fastest below that, and so on down to one."""
    needed = demand.rows_needed(lane)

    def cost(lanes: int) -> float:
        return np.ceil(needed / (rows * lanes)).mean() * (lanes * lane + _MICRO_BATCH_OVERHEAD)

    # Steps of about a tenth, since each one that does not fit may cost a compilation.
    counts = [n for n in range(1, max(1, platform.longest_row // lane) + 1) if n % (1 << (n // 16).bit_length()) == 0]
    chosen = [min(counts, key=cost)]
    while chosen[-1] > 1:
        chosen.append(min((count for count in counts if count < chosen[-1]), key=cost))
    return chosen


def _in_blocks(tokens: float) -> int:
    return _round_up(tokens, 512 if tokens > 1024 else 128)  # the attention kernels work in these


def _round_up(tokens: float, block: int) -> int:
    return math.ceil(tokens / block) * block
