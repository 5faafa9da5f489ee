"""Block-sparse attention for Hopper, in Mosaic GPU. It reads no mask, and visits only blocks with a visible pair.

No vendor's kernel does that for answers that share a prompt, and JAX's own knows only the causal mask.

The three kernels are those of FlashAttention-2 (Dao, 2023): the output, the queries' gradient, and the gradients of
keys and values. None adds to another program's result, so they repeat to the bit.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.tree_util import Partial

from models.kernels.attention import ATTENTION_RESIDUALS, MASKED, Attend
from models.kernels.hopper import ROWS, along, filled, plus_product, product, require_mosaic, vector
from models.kernels.sparsity import KeyRanges, padded
from models.kernels.tile_stream import BLOCK, SWIZZLE, Schedule, Tile, Tiling, Warpgroup, launch
from models.token_layout import TokenLayout

FORWARD_SCOPE, QUERY_SCOPE, KEY_SCOPE = (f"sparse_attention_{name}" for name in ("output", "d_query", "d_key_value"))
"""The kernels' names in a profile and in a compiled program."""
_WIDEST_NARROW_HEAD = 128
_LOG2_E = math.log2(math.e)


class _Mask(NamedTuple):
    ranges: jax.Array  # [lanes, 1, 3, length], the same for all heads
    by_query: Schedule
    by_key: Schedule


def block_sparse_attention(layout: TokenLayout, interpret: bool = False) -> Attend:
    """With `interpret`, the kernels run on a CPU, slowly, and their threads are checked for races."""
    require_mosaic()
    ranges = KeyRanges.of(layout, BLOCK)
    blocks = ranges.blocks(BLOCK)
    mask = _Mask(jnp.stack(ranges, axis=1)[:, None], Schedule.of(blocks), Schedule.of(blocks.mT))
    return Partial(functools.partial(_attend_padded, interpret), mask)


def backward_products(head_dim: int) -> int:
    """Counts the matrix products for each tile of the backward pass, whose kernels each compute the scores anew."""
    return 7 if head_dim <= _WIDEST_NARROW_HEAD else 8


def _attend_padded(
    interpret: bool, mask: _Mask, query: jax.Array, key: jax.Array, value: jax.Array, scale: float, sinks: Any = None
) -> jax.Array:
    _, length, _, dim = query.shape
    if query.dtype != jnp.bfloat16:
        raise NotImplementedError("it takes only bfloat16")
    zeros = [(0, 0)] * 3 + [(0, -dim % SWIZZLE)]
    inputs = (jnp.pad(padded(array, BLOCK), zeros) for array in (query, key, value))
    return _attend(interpret, scale, *inputs, None if sinks is None else sinks * _LOG2_E, mask)[:, :length, :, :dim]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(
    interpret: bool, scale: float, query: jax.Array, key: jax.Array, value: jax.Array, sinks: Any, mask: _Mask
) -> Any:
    """The `sinks` are in base 2, like the scores in the kernels."""
    return _forward(interpret, scale, query, key, value, sinks, mask)[0]


def _forward(
    interpret: bool, scale: float, query: jax.Array, key: jax.Array, value: jax.Array, sinks: Any, mask: _Mask
) -> tuple[jax.Array, tuple]:
    with jax.named_scope(FORWARD_SCOPE):
        output, log_totals = _output(interpret, scale, query, key, value, sinks, mask)
    saved = checkpoint_name((query, key, value, output, log_totals), ATTENTION_RESIDUALS)
    return saved[3], (*saved, sinks, mask)


def _backward(interpret: bool, scale: float, saved: tuple, d_output: jax.Array) -> tuple:
    query, key, value, output, log_totals, sinks, mask = saved
    mean_d_weights = (output.astype(jnp.float32) * d_output).sum(axis=-1).mT
    arrays = query, key, value, d_output, jnp.stack([log_totals, mean_d_weights], axis=2), mask
    # The registers hold both totals of a narrow head, and only one of a wide head.
    parts = [("key", "value")] if query.shape[-1] <= _WIDEST_NARROW_HEAD else [("key",), ("value",)]
    with jax.named_scope(QUERY_SCOPE):
        (d_query,) = _query_gradient(interpret, scale, *arrays)
    with jax.named_scope(KEY_SCOPE):
        others = [each for part in parts for each in _key_value_gradients(interpret, scale, part, *arrays)]
    if sinks is None:
        return d_query, *others, None, None
    return d_query, *others, -(jnp.exp2(sinks[:, None] - log_totals) * mean_d_weights).sum(axis=(0, 2)) / _LOG2_E, None


_attend.defvjp(_forward, _backward)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _output(interpret: bool, scale: float, query: Any, key: Any, value: Any, sinks: Any, mask: _Mask) -> Any:
    """Returns the output, and the base-2 logarithm of each softmax's denominator, `[lanes, heads, length]`."""
    lanes, length, heads, dim = query.shape
    tiling = Tiling(2, 128, 2) if dim <= _WIDEST_NARROW_HEAD else Tiling(2, 64, 2)

    def compute(own: Warpgroup, ranges: Any, *refs: Any) -> None:
        *sinks, output_ref, log_totals_ref = refs

        def add_tile(tile: Tile, carry: tuple) -> tuple:
            (output, peak, total), (queries,), (keys, values) = carry, tile.own, tile.matrices
            scores = tile.masked(product(queries, keys), 0, ranges.at[own.lane, 0, :, own.tokens], own.start)
            # The peak stays finite, so a query that sees no key of a tile gets weights of 0.
            new_peak = jnp.maximum(peak, scores.max(axis=1) * (scale * _LOG2_E))
            weights = jnp.exp2(scores * (scale * _LOG2_E) - along(0, new_peak, scores))
            shrink = jnp.exp2(peak - new_peak)
            output = plus_product(output * along(0, shrink, output), weights, values, interpret)
            return output, new_peak, total * shrink + weights.sum(axis=1)

        # A sink is a first score with a value of 0.
        first_peak, first_total = (sinks[0][own.head], 1) if sinks else (MASKED, 0)
        start = filled((ROWS, dim), 0), filled((ROWS,), first_peak), filled((ROWS,), first_total)
        output, peak, total = own.over_tiles(add_tile, start)
        log_totals_ref[own.lane, own.head, own.tokens] = peak + jnp.log(total) * _LOG2_E
        own.store([output * along(0, 1 / total, output)], [output_ref])

    inputs: tuple[list, list, list, list] = [query], [key, value], [], jax.tree.leaves([mask.ranges, sinks])
    results = query, jax.ShapeDtypeStruct((lanes, heads, length), jnp.float32)
    return launch("output", compute, tiling, mask.by_query, *inputs, results, interpret)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _query_gradient(
    interpret: bool, scale: float, query: Any, key: Any, value: Any, d_output: Any, statistics: Any, mask: _Mask
) -> Any:
    """`statistics` has each query's log of its denominator and mean gradient of its weights, `[lanes, heads, 2, …]`."""
    tiling = Tiling(2, 64, 3) if query.shape[-1] <= _WIDEST_NARROW_HEAD else Tiling(1, 64, 2)

    def compute(own: Warpgroup, ranges: Any, statistics: Any, d_query_ref: Any) -> None:
        log_total, mean = (vector(0, statistics.at[own.lane, own.head, row, own.tokens]) for row in range(2))

        def add_tile(tile: Tile, total: jax.Array) -> jax.Array:
            (queries, d_outputs), (keys, values) = tile.own, tile.matrices
            scores = tile.masked(product(queries, keys), 0, ranges.at[own.lane, 0, :, own.tokens], own.start)
            weights = jnp.exp2(scores * (scale * _LOG2_E) - along(0, log_total, scores))
            return plus_product(total, weights * (product(d_outputs, values) - along(0, mean, scores)), keys, interpret)

        own.store([own.over_tiles(add_tile, filled(own.resident[0].shape, 0)) * scale], [d_query_ref])

    inputs: tuple[list, list, list, list] = [query, d_output], [key, value], [], [mask.ranges, statistics]
    return launch("query_gradient", compute, tiling, mask.by_query, *inputs, [query], interpret)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _key_value_gradients(
    interpret: bool,
    scale: float,
    wanted: tuple[str, ...],
    query: Any,
    key: Any,
    value: Any,
    d_output: Any,
    statistics: Any,
    mask: _Mask,
) -> Any:
    """Here the scores are transposed, `[keys, queries]`, and the queries of all heads of a group stream past."""
    tiling = Tiling(2, 64, 3) if query.shape[-1] <= _WIDEST_NARROW_HEAD else Tiling(1, 64, 2)

    def compute(own: Warpgroup, *result_refs: Any) -> None:
        def add_tile(tile: Tile, totals: dict) -> dict:
            (keys, values), (queries, d_outputs), (statistics, ranges) = tile.own, tile.matrices, tile.vectors
            totals = dict(totals)
            scores = tile.masked(product(keys, queries), 1, ranges, own.start)
            weights = jnp.exp2(scores * (scale * _LOG2_E) - along(1, vector(1, statistics.at[0]), scores))
            if "value" in wanted:
                totals["value"] = plus_product(totals["value"], weights, d_outputs, interpret)
            if "key" in wanted:
                d_weights = product(values, d_outputs) - along(1, vector(1, statistics.at[1]), scores)
                totals["key"] = plus_product(totals["key"], weights * d_weights, queries, interpret)
            return totals

        totals = own.over_tiles(add_tile, {name: filled(own.resident[0].shape, 0) for name in wanted})
        own.store([totals[name] * scale if name == "key" else totals[name] for name in wanted], result_refs)

    inputs: tuple[list, list, list, list] = [key, value], [query, d_output], [statistics, mask.ranges], []
    name = "_".join((*wanted, "gradient"))
    return launch(name, compute, tiling, mask.by_key, *inputs, [key] * len(wanted), interpret)
