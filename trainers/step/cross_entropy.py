"""Chunked cross-entropy and other functions of the logits, with only one chunk of logits in memory at a time."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from models.matmul import contract, outer_sum, product_type
from sharding.platforms import Platform

LOGIT_LOOP = "logit_chunks"
"""The loop's name in a profile and in a compiled program."""

ChunkFunction = Callable[..., tuple[jax.Array, jax.Array | None]]
"""Maps logits `[chunk, vocabulary]` and further arguments to values `[chunk, k]` and the logits' gradient."""


class Chunking(NamedTuple):
    platform: Platform
    chunk: int
    adjust: Callable[[jax.Array], jax.Array] | None = None
    """A function that the logits go through first, such as a temperature or a soft cap."""


class Arguments(NamedTuple):
    """What a pass needs beside the targets' hidden states and the head. None of it has a gradient."""

    weights: jax.Array
    """Each target's weight. Chunks after the last target with a weight are skipped."""
    by_target: tuple[jax.Array, ...] = ()  # each [targets, …]
    other_models: tuple[tuple[jax.Array, jax.Array], ...] = ()
    """The hidden states `[targets, hidden]` and the head of each other model whose logits are needed."""


def _one_pass(
    chunking: Chunking,
    visit: ChunkFunction,
    rows: jax.Array,
    head: jax.Array,
    arguments: Arguments,
    wanted: tuple[bool, bool],
) -> tuple[jax.Array, Any, Any]:
    """Returns the values `[targets, k]` and the gradients of `rows` and `head`, as far as those are `wanted`."""
    (platform, chunk, adjust), (weights, by_target, other_models), count = chunking, arguments, len(rows)
    for hidden, matrix in ((rows, head), *other_models):
        chex.assert_shape(matrix, (None, None))
        chex.assert_shape(hidden, (count, matrix.shape[1]))
    chex.assert_shape(weights, (count,))
    chex.assert_tree_shape_prefix(by_target, (count,))
    live_chunks = -(-jnp.max(jnp.where(weights != 0, jnp.arange(count) + 1, 0)) // chunk)
    is_transposed = platform.is_slow_to_move(head)  # Its gradient is then transposed once, not for each chunk.

    def in_chunks(array: jax.Array) -> jax.Array:
        padded = jnp.pad(array, [(0, -count % chunk)] + [(0, 0)] * (array.ndim - 1))
        return padded.reshape(-1, chunk, *array.shape[1:])

    row_chunks, argument_chunks = in_chunks(rows), list(map(in_chunks, by_target))
    other_chunks = [(in_chunks(their_rows), their_head) for their_rows, their_head in other_models]

    def visit_chunk(i: jax.Array) -> tuple[jax.Array, Any]:
        logits, pullback = jax.vjp(adjust or (lambda logits: logits), contract("th,vh->tv", row_chunks[i], head))
        others = [contract("th,vh->tv", chunks[i], their_head) for chunks, their_head in other_chunks]
        values, d_logits = visit(logits, *others, *(chunks[i] for chunks in argument_chunks))
        return values, pullback(d_logits)[0].astype(head.dtype) if any(wanted) else None

    def add_chunk(i: jax.Array, carry: tuple) -> tuple:
        (values, d_rows, d_head), (own, d_logits) = carry, visit_chunk(i)
        if d_rows is not None:
            d_rows = d_rows.at[i].set(contract("tv,vh->th", d_logits, head, d_rows.dtype))
        if d_head is not None:
            sides = (row_chunks[i], d_logits) if is_transposed else (d_logits, row_chunks[i])
            d_head += outer_sum(platform, *sides)
        return values.at[i].set(own), d_rows, d_head

    start = (
        jnp.zeros((len(row_chunks), *jax.eval_shape(visit_chunk, 0)[0].shape)),
        jnp.zeros(row_chunks.shape, product_type(platform, rows)) if wanted[0] else None,
        jnp.zeros(head.shape[::-1] if is_transposed else head.shape) if wanted[1] else None,
    )
    with jax.named_scope(LOGIT_LOOP):
        values, d_rows, d_head = jax.lax.fori_loop(0, live_chunks, add_chunk, start)
    return (
        jnp.where(weights[:, None] != 0, values.reshape(-1, values.shape[-1])[:count], 0),
        None if d_rows is None else d_rows.reshape(-1, rows.shape[-1])[:count].astype(rows.dtype),
        None if d_head is None else (d_head.T if is_transposed else d_head).astype(head.dtype),
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def weighted_sum(
    chunking: Chunking, visit: ChunkFunction, rows: Any, head: Any, arguments: Arguments
) -> tuple[Any, Any]:
    """Returns the weighted sum of each target's first value, and all values. Only the sum has a gradient.

    `visit` gives that gradient with the values, so no logit is computed twice.
    """
    values, *_ = _one_pass(chunking, visit, rows, head, arguments, (False, False))
    return jnp.sum(values[:, 0] * arguments.weights), values


def _weighted_sum_forward(chunking: Chunking, visit: ChunkFunction, rows: Any, head: Any, arguments: Any) -> tuple:
    # `perturbed` says whether a gradient is asked for, so a frozen head costs no product.
    plain, wanted = _values_of(arguments), (rows.perturbed, head.perturbed)
    values, *gradients = _one_pass(chunking, visit, rows.value, head.value, plain, wanted)
    return (jnp.sum(values[:, 0] * plain.weights), values), gradients


def _weighted_sum_backward(_: Chunking, __: ChunkFunction, gradients: list, cotangents: tuple) -> tuple:
    return *jax.tree.map(lambda gradient: (gradient * cotangents[0]).astype(gradient.dtype), gradients), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def map_logits(chunking: Chunking, function: Callable[..., Any], rows: Any, head: Any, arguments: Arguments) -> Any:
    """Returns the values `[targets, k]` of any `function`. The backward pass computes the logits again."""
    return _one_pass(chunking, lambda *given: (function(*given), None), rows, head, arguments, (False, False))[0]


def _map_logits_forward(chunking: Chunking, function: Any, rows: Any, head: Any, arguments: Any) -> tuple:
    values = rows.value, head.value, _values_of(arguments)
    # The backward pass sees only the structure of these flags: an empty tuple for yes, None for no.
    return map_logits(chunking, function, *values), (values, [() if each.perturbed else None for each in (rows, head)])


def _map_logits_backward(chunking: Chunking, function: Any, saved: tuple, d_values: Any) -> tuple:
    (rows, head, arguments), flags = saved
    if isinstance(d_values, SymbolicZero):
        return None, None, None

    def visit(logits: jax.Array, *given: jax.Array) -> tuple[jax.Array, jax.Array]:
        values, pullback = jax.vjp(lambda logits: function(logits, *given[:-1]), logits)
        return values, pullback(given[-1])[0]

    by_target = *arguments.by_target, jnp.where(arguments.weights[:, None] != 0, d_values, 0)
    wanted = flags[0] is not None, flags[1] is not None
    return *_one_pass(chunking, visit, rows, head, arguments._replace(by_target=by_target), wanted)[1:], None


def _values_of(primals: Any) -> Any:
    return jax.tree.map(lambda primal: primal.value, primals, is_leaf=lambda node: hasattr(node, "perturbed"))


weighted_sum.defvjp(_weighted_sum_forward, _weighted_sum_backward, symbolic_zeros=True)
map_logits.defvjp(_map_logits_forward, _map_logits_backward, symbolic_zeros=True)


def cross_entropy(
    platform: Platform, z_loss: float, smoothing: float, logits: jax.Array, ids: jax.Array, weights: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A `ChunkFunction` whose values are each target's loss and its plain negative log-likelihood."""
    nll, log_totals = _nll(platform, logits, ids)
    loss, (predicted, target) = nll, _distributions(logits, log_totals, ids)
    if smoothing:
        loss += smoothing * (log_totals - logits.mean(axis=-1, keepdims=True) - nll)
        target = (1 - smoothing) * target + smoothing / logits.shape[-1]
    if z_loss:
        loss += z_loss * log_totals**2
        predicted *= 1 + 2 * z_loss * log_totals
    return jnp.concatenate([loss, nll], axis=-1), (predicted - target) * weights[:, None]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def nll_and_log_totals(platform: Platform, logits: jax.Array, ids: jax.Array) -> jax.Array:
    """Returns `[targets, 2]`. Autodiff would scatter into the logits, and cannot handle the online softmax."""
    return _nll_forward(platform, logits, ids)[0]


def _nll_forward(platform: Platform, logits: jax.Array, ids: jax.Array) -> tuple[jax.Array, tuple]:
    nll, log_totals = _nll(platform, logits, ids)
    return jnp.concatenate([nll, log_totals], axis=-1), (logits, log_totals, ids)


def _nll_backward(_: Platform, saved: tuple, d_values: jax.Array) -> tuple[jax.Array, None]:
    predicted, target = _distributions(*saved)
    return (predicted - target) * d_values[:, :1] + predicted * d_values[:, 1:], None


nll_and_log_totals.defvjp(_nll_forward, _nll_backward)


def _nll(platform: Platform, logits: jax.Array, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    log_totals = log_sum_exp(platform, logits)
    return log_totals - jnp.take_along_axis(logits, ids[:, None], axis=-1), log_totals


def _distributions(logits: jax.Array, log_totals: jax.Array, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.exp(logits - log_totals), (jnp.arange(logits.shape[-1]) == ids[:, None]).astype(jnp.float32)


def log_sum_exp(platform: Platform, logits: jax.Array) -> jax.Array:
    """Reduces `[targets, vocabulary]` to `[targets, 1]`, in one pass where the platform prefers that."""
    if not platform.online_softmax:
        return jax.nn.logsumexp(logits, axis=-1, keepdims=True)

    def merge(left: tuple, right: tuple) -> tuple:
        """Each side is a peak, and a sum of exponentials relative to it (Milakov and Gimelshein, 2018)."""
        shrink = jnp.exp(-jnp.abs(left[0] - right[0]))
        total = jnp.where(left[0] > right[0], left[1] + right[1] * shrink, right[1] + left[1] * shrink)
        return jnp.maximum(left[0], right[0]), total

    nothing = jnp.finfo(jnp.float32).min, jnp.float32(0)
    # It takes two stages, since one running sum over a whole vocabulary would round its smallest terms away.
    blocks = logits.reshape(len(logits), -1, math.gcd(logits.shape[1], 256))
    by_block = jax.lax.reduce((blocks, jnp.ones_like(blocks)), nothing, merge, [2])
    peak, total = jax.lax.reduce(by_block, nothing, merge, [1])
    return (peak + jnp.log(total))[:, None]
