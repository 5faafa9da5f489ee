"""Blockwise attention in plain XLA, which skips the blocks of scores that are wholly masked.

The forward pass keeps a running softmax and the backward pass recomputes each block from the log-sum-exp, as in
FlashAttention (Dao et al., 2022), so memory is linear in the length.

Below, `h` runs over batch and key heads, `k` over a block's keys, and `q` over a block's queries in all heads that
share a key head. Scores are `[h, k, q]`, so that every product contracts its left side's last axis, as CPUs prefer.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.tree_util import Partial

from models.kernels.attention import ATTENTION_RESIDUALS, MASKED, Attend
from models.kernels.sparsity import EMPTY, KeyRanges, padded
from models.matmul import contract
from models.stacks import Stack, add_at
from models.token_layout import MaskInputs, TokenLayout, can_attend
from sharding.platforms import Platform, local_platform

BLOCKWISE_LOOP = "blockwise_attention"
"""The loops' name in a profile and in a compiled program."""
_TILE = 128
_FEWEST_BLOCKS = 4  # With fewer, too much of what is computed lies above the diagonal.


class _Grid(NamedTuple):
    queries: MaskInputs  # [blocks, h, 1, q]
    keys: MaskInputs  # [blocks, h, k, 1]
    columns: jax.Array
    """For each block of queries, the indices of all blocks of keys, with the visible ones first."""
    live_counts: jax.Array
    """For each block of queries, how many blocks of keys are visible."""

    def over_live_columns(self, row: jax.Array, add: Callable[[jax.Array, tuple], tuple], start: tuple) -> tuple:
        with jax.named_scope(BLOCKWISE_LOOP):
            return jax.lax.fori_loop(0, self.live_counts[row], lambda i, sums: add(self.columns[row, i], sums), start)


def blockwise_attention(layout: TokenLayout, block: int | None = None, platform: Platform | None = None) -> Attend:
    platform = platform or local_platform()
    block = block or block_size(layout.segments.shape[1], platform)
    return Partial(functools.partial(_attend_in_blocks, platform, block), layout, live_blocks(layout, block))


def block_size(length: int, platform: Platform) -> int:
    """On an accelerator each pair of blocks costs several launches, so a lane gets only a few, of equal size."""
    if platform.attention_block <= _TILE:
        return platform.attention_block
    largest = platform.attention_block if length >= 8 * platform.attention_block else platform.attention_block // 2
    blocks = max(_FEWEST_BLOCKS, math.ceil(length / largest))
    return math.ceil(length / blocks / _TILE) * _TILE


def live_blocks(layout: TokenLayout, block: int) -> jax.Array:
    """Returns `[blocks of queries, blocks of keys]`, which is true where any lane has a visible pair."""
    is_live = (KeyRanges.of(layout, block).blocks(block) != EMPTY).any(axis=0)
    if layout.ahead is None:
        return is_live
    last = padded(jnp.arange(layout.ahead.shape[1]) + layout.ahead, block).reshape(-1, len(is_live), block)
    numbers = jnp.arange(len(is_live))
    return is_live | ((numbers[:, None] < numbers) & (numbers <= last.max(axis=(0, 2))[:, None] // block))


def _attend_in_blocks(
    platform: Platform,
    block: int,
    layout: TokenLayout,
    is_live: jax.Array,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    scale: float,
    sinks: jax.Array | None = None,
) -> jax.Array:
    batch, length, heads, dim = query.shape
    kv_heads, padding = key.shape[2], -length % block
    blocks = (length + padding) // block

    def into_blocks(array: jax.Array) -> jax.Array:  # [batch, length, heads, width] -> [blocks, h, k or q, width]
        array = jnp.pad(array, ((0, 0), (0, padding), (0, 0), (0, 0)))
        array = array.reshape(batch, blocks, block, kv_heads, -1, array.shape[-1])
        return array.transpose(1, 0, 3, 4, 2, 5).reshape(blocks, batch * kv_heads, -1, array.shape[-1])

    def places(heads: int) -> MaskInputs:
        return jax.tree.map(
            lambda array: into_blocks(jnp.tile(array[:, :, None, None], (heads, 1))), MaskInputs.of(layout)
        )

    columns = jnp.argsort(~is_live, axis=1), is_live.sum(axis=1)
    grid = _Grid(jax.tree.map(jnp.matrix_transpose, places(heads)), places(kv_heads), *columns)
    if sinks is not None:  # [h, 1, q]
        sinks = jnp.tile(jnp.repeat(sinks, block).reshape(kv_heads, 1, -1), (batch, 1, 1))
    output = _attend(platform, scale, into_blocks(query), into_blocks(key), into_blocks(value), sinks, grid)
    output = output.reshape(blocks, batch, kv_heads, -1, block, dim).transpose(1, 0, 4, 2, 3, 5)
    return output.reshape(batch, -1, heads, dim)[:, :length]


def _scores(
    scale: float, queries: jax.Array, keys: jax.Array, grid: _Grid, row: jax.Array, column: jax.Array
) -> jax.Array:
    scores = contract("hkd,hqd->hkq", keys, queries) * scale
    return jnp.where(can_attend(grid.queries.at(row), grid.keys.at(column)), scores, MASKED)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(
    platform: Platform, scale: float, query: jax.Array, key: jax.Array, value: jax.Array, sinks: Any, grid: _Grid
) -> jax.Array:
    return _forward(platform, scale, query, key, value, sinks, grid)[0]


def _forward(
    platform: Platform, scale: float, query: jax.Array, key: jax.Array, value: jax.Array, sinks: Any, grid: _Grid
) -> tuple[jax.Array, tuple]:
    queries, keys, values_t = (Stack.of(platform, each) for each in (query, key, platform.transposed(value)))

    def attend_row(row: jax.Array) -> tuple[jax.Array, jax.Array]:
        own = queries[row]

        def add_column(column: jax.Array, carry: tuple) -> tuple:
            peak, total, output = carry
            scores = _scores(scale, own, keys[column], grid, row, column)
            new_peak = jnp.maximum(peak, scores.max(axis=1, keepdims=True))
            weights, shrink = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            output = output * shrink + contract("hdk,hkq->hdq", values_t[column], weights.astype(value.dtype))
            return new_peak, total * shrink + weights.sum(axis=1, keepdims=True), output

        zeros = jnp.zeros((len(own), 1, own.shape[1]))
        start = (zeros + MASKED, zeros) if sinks is None else (sinks, zeros + 1)
        peak, total, output = grid.over_live_columns(row, add_column, (*start, jnp.zeros(own.mT.shape)))
        return output / total, peak + jnp.log(total)

    output, log_totals = jax.lax.map(attend_row, jnp.arange(len(query)))
    saved = checkpoint_name((query, key, value, output.mT.astype(query.dtype), log_totals), ATTENTION_RESIDUALS)
    return saved[3], (*saved, sinks, grid)


def _backward(platform: Platform, scale: float, saved: tuple, d_output: jax.Array) -> tuple:
    query, key, value, output, log_totals, sinks, grid = saved
    arrays = query, key, platform.transposed(key), value, d_output
    queries, keys, keys_t, values, d_outputs = (Stack.of(platform, each) for each in arrays)
    mean_d_weights = (output.astype(jnp.float32) * d_output).sum(axis=-1)[:, :, None]

    def differentiate_row(d_keys_values: tuple, row: jax.Array) -> tuple[tuple, jax.Array]:
        own, d_own, log_total, mean = queries[row], d_outputs[row], log_totals[row], mean_d_weights[row]

        def add_column(column: jax.Array, carry: tuple) -> tuple:
            d_queries, d_key, d_value = carry
            weights = jnp.exp(_scores(scale, own, keys[column], grid, row, column) - log_total)
            d_weights = contract("hkd,hqd->hkq", values[column], d_own)
            d_scores = (weights * (d_weights - mean) * scale).astype(key.dtype)
            return (
                d_queries + contract("hdk,hkq->hdq", keys_t[column], d_scores),
                add_at(d_key, column, contract("hkq,hqd->hkd", d_scores, own)),
                add_at(d_value, column, contract("hkq,hqd->hkd", weights.astype(value.dtype), d_own)),
            )

        start = (jnp.zeros(own.mT.shape), *d_keys_values)
        d_queries, *d_rest = grid.over_live_columns(row, add_column, start)
        return tuple(d_rest), d_queries

    start = (jnp.zeros(key.shape), jnp.zeros(value.shape))
    d_query: jax.Array
    (d_key, d_value), d_query = jax.lax.scan(differentiate_row, start, jnp.arange(len(query)))
    d_sinks = None if sinks is None else -(jnp.exp(sinks - log_totals) * mean_d_weights).sum(axis=0)
    return d_query.mT.astype(query.dtype), d_key.astype(key.dtype), d_value.astype(value.dtype), d_sinks, None


_attend.defvjp(_forward, _backward)
