"""Attention in plain XLA, a block of scores at a time, that visits only the blocks in which a token sees another.

The forward pass keeps a running softmax and the backward pass recomputes each block from the log-sum-exp, as in
FlashAttention (Dao et al., 2022), so memory is linear in the length.
"""

import functools

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from models.attention.layout import ATTENTION_RESIDUALS, TokenLayout, visibility
from models.matmul import contract

_MASKED = -1e30  # finite, so that a block in which a query sees nothing gives no NaN


def blockwise_attention(
    query: jax.Array, key: jax.Array, value: jax.Array, layout: TokenLayout, block: int = 128
) -> jax.Array:
    batch, length, heads, dim = query.shape
    kv_heads, padding = key.shape[2], -length % block
    blocks = (length + padding) // block

    def into_blocks(array: jax.Array) -> jax.Array:
        # A key head's queries go on one axis, so that a block is one batched product.
        array = jnp.pad(array, ((0, 0), (0, padding), (0, 0), (0, 0))).reshape(batch, blocks, block, kv_heads, -1, dim)
        array = array.transpose(1, 0, 3, 4, 2, 5)  # [blocks, batch, kv_heads, group, block, dim]
        return array.reshape(blocks, batch * kv_heads, -1, dim)

    layout = jax.tree.map(lambda array: jnp.pad(array, ((0, 0), (0, padding))), layout)
    output = _attend(into_blocks(query), into_blocks(key), into_blocks(value), layout)
    output = output.reshape(blocks, batch, kv_heads, -1, block, dim).transpose(1, 0, 4, 2, 3, 5)
    return output.reshape(batch, -1, heads, dim)[:, :length]


def _first_live_blocks(layout: TokenLayout, block: int) -> jax.Array:
    """`[blocks]`: for each block of queries, the earliest block of keys that it can see."""
    segments = layout.segments
    starts_here = (segments != jnp.roll(segments, 1, axis=1)) | (segments == 0)
    segment_starts = jax.lax.cummax(jnp.where(starts_here, jnp.arange(segments.shape[1]), 0), axis=1)
    return segment_starts[:, ::block].min(axis=0) // block


def _scores(query: jax.Array, key: jax.Array, layout: TokenLayout, row: jax.Array, column: jax.Array) -> jax.Array:
    """The masked scores `[batch * kv_heads, group * block, block]` of one pair of blocks."""
    _, block, dim = key.shape
    visible = visibility(layout, row * block + jnp.arange(block), column * block + jnp.arange(block))
    scores = contract("hqd,hkd->hqk", query, key) * dim**-0.5
    by_row = scores.reshape(len(visible), -1, block, block)
    return jnp.where(visible[:, None], by_row, _MASKED).reshape(scores.shape)


@jax.custom_vjp
def _attend(query: jax.Array, key: jax.Array, value: jax.Array, layout: TokenLayout) -> jax.Array:
    """Queries `[blocks, batch * kv_heads, group * block, dim]`; keys and values the same with a group of 1."""
    return _forward(query, key, value, layout)[0]


def _forward(query: jax.Array, key: jax.Array, value: jax.Array, layout: TokenLayout) -> tuple[jax.Array, tuple]:
    def attend_row(inputs: tuple) -> tuple[jax.Array, jax.Array]:
        row, first, queries = inputs

        def add_column(column: jax.Array, carry: tuple) -> tuple:
            peak, total, output = carry
            scores = _scores(queries, key[column], layout, row, column)
            new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
            weights, shrink = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            output = output * shrink + contract("hqk,hkd->hqd", weights.astype(value.dtype), value[column])
            return new_peak, total * shrink + weights.sum(axis=-1, keepdims=True), output

        zeros = jnp.zeros((*queries.shape[:2], 1))
        start = (zeros + _MASKED, zeros, jnp.zeros(queries.shape))
        peak, total, output = jax.lax.fori_loop(first, row + 1, add_column, start)
        return (output / total).astype(query.dtype), peak + jnp.log(total)

    rows = (jnp.arange(len(query)), _first_live_blocks(layout, key.shape[2]), query)
    mark = functools.partial(checkpoint_name, name=ATTENTION_RESIDUALS)
    output, log_totals = map(mark, jax.lax.map(attend_row, rows))
    return output, (query, key, value, layout, output, log_totals)


def _backward(saved: tuple, d_output: jax.Array) -> tuple:
    query, key, value, layout, output, log_totals = saved
    mean_d_weight = (output.astype(jnp.float32) * d_output).sum(axis=-1, keepdims=True)

    def differentiate_row(d_keys_values: tuple, inputs: tuple) -> tuple:
        row, first, queries, d_out, log_total, mean = inputs

        def add_column(column: jax.Array, carry: tuple) -> tuple:
            d_queries, d_key, d_value = carry
            weights = jnp.exp(_scores(queries, key[column], layout, row, column) - log_total)
            d_weights = contract("hqd,hkd->hqk", d_out, value[column])
            d_scores = (weights * (d_weights - mean) * key.shape[-1] ** -0.5).astype(key.dtype)
            return (
                d_queries + contract("hqk,hkd->hqd", d_scores, key[column]),
                d_key.at[column].add(contract("hqk,hqd->hkd", d_scores, queries)),
                d_value.at[column].add(contract("hqk,hqd->hkd", weights.astype(value.dtype), d_out)),
            )

        d_queries, *d_rest = jax.lax.fori_loop(first, row + 1, add_column, (jnp.zeros(queries.shape), *d_keys_values))
        return tuple(d_rest), d_queries.astype(query.dtype)

    rows = (
        jnp.arange(len(query)),
        _first_live_blocks(layout, key.shape[2]),
        query,
        d_output,
        log_totals,
        mean_d_weight,
    )
    (d_key, d_value), d_query = jax.lax.scan(differentiate_row, (jnp.zeros(key.shape), jnp.zeros(value.shape)), rows)
    return d_query, d_key.astype(key.dtype), d_value.astype(value.dtype), None


_attend.defvjp(_forward, _backward)
