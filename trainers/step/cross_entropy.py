"""Cross-entropy over a list of targets, with only a chunk of logits alive at a time."""

import functools
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from collators.examples import Targets
from models.matmul import contract, outer_sum, product_type
from sharding.collectives import gather, own_part
from sharding.mesh import SEQUENCE
from sharding.platforms import Platform, local_platform

LOGIT_LOOP = "logit_chunks"
"""Its name in a profile and in a compiled program."""


class _Options(NamedTuple):
    platform: Platform
    chunk: int
    z_loss: float = 0.0
    label_smoothing: float = 0.0
    collisions: bool = False


class TargetScores(NamedTuple):
    """`[targets]` each, and 0 where a target has no weight."""

    nll: jax.Array
    log_totals: jax.Array
    """Of the softmax's denominator."""
    log_collisions: jax.Array
    """Of the sum of the squared probabilities, if that was asked for. It has no gradient."""


@dataclass(frozen=True)
class Predictions:
    """One packed row's predictions. Targets are `[targets]`, with those of weight 0 last; they cost nothing."""

    hidden: jax.Array
    """`[tokens, hidden]`"""
    head: jax.Array
    """`[vocabulary, hidden]`"""
    targets: Targets
    chunk: int
    segments: Any = None
    """`[tokens]`"""
    reference: Any = None
    """This row of `MicroBatch.reference`."""
    platform: Platform = field(default_factory=local_platform)
    parts: int = 1
    """The devices that share the row. They take its targets in turn, and each gets the scores of all."""

    def weighted_nll(self, z_loss: float = 0.0, label_smoothing: float = 0.0) -> tuple[jax.Array, jax.Array]:
        """The weighted sum of the targets' losses, and each target's plain negative log-likelihood.

        A target's loss is `(1 - label_smoothing) * its NLL + label_smoothing * the mean NLL of the vocabulary +
        z_loss * log(the softmax's denominator) ** 2`.

        Only the sum has a gradient. It is taken in the same pass, so no logit is computed twice.
        """
        total, each = _weighted_nll(_Options(self.platform, self.chunk, z_loss, label_smoothing), *self._arguments())
        return self._of_all(total[None]).sum(), self._of_all(jax.lax.stop_gradient(each))

    def scores(self, collisions: bool = False) -> TargetScores:
        """For a loss that is not linear in the log-probabilities. The backward pass computes the logits again."""
        own = _scores(_Options(self.platform, self.chunk, collisions=collisions), *self._arguments())
        return jax.tree.map(self._of_all, own)

    def _arguments(self) -> tuple[jax.Array, ...]:
        sources, ids, weights = map(self._own_turns, (self.targets.sources, self.targets.ids, self.targets.weights))
        return self.hidden[sources], self.head, ids, weights

    def _own_turns(self, values: jax.Array) -> jax.Array:
        """`[targets]` -> `[targets / parts]`"""
        return values if self.parts == 1 else own_part(values.reshape(-1, self.parts), 1, SEQUENCE).ravel()

    def _of_all(self, own: jax.Array) -> jax.Array:
        """`[targets / parts]` -> `[targets]`"""
        return own if self.parts == 1 else gather(own[None], [SEQUENCE]).T.ravel()


def _run_chunks(
    options: _Options,
    rows: jax.Array,
    head: jax.Array,
    ids: jax.Array,
    weights: jax.Array,
    wanted: tuple[bool, bool] = (False, False),
    cotangents: TargetScores | None = None,
) -> tuple[jax.Array, TargetScores, Any, Any]:
    """The weighted loss, each target's scores, and gradients for the wanted of `(rows, head)`.

    The gradients are the weighted loss's or, with `cotangents`, the scores'.
    """
    count, (platform, chunk, z_loss, smoothing, collisions) = len(ids), options
    live_chunks = -(-jnp.max(jnp.where(weights != 0, jnp.arange(count) + 1, 0)) // chunk)
    is_turned = platform.is_slow_to_move(head)  # the head's gradient is then transposed once, and not once a chunk

    def in_chunks(array: jax.Array) -> jax.Array:
        padded = jnp.pad(array, [(0, -count % chunk)] + [(0, 0)] * (array.ndim - 1))
        return padded.reshape(-1, chunk, *array.shape[1:])

    scales = cotangents[:2] if cotangents else [weights]
    row_chunks, id_chunks = in_chunks(rows), in_chunks(ids)
    loss_scales, *total_scales = (in_chunks(jnp.where(weights != 0, scale, 0)[:, None]) for scale in scales)

    def add_chunk(i: jax.Array, carry: tuple) -> tuple:
        losses, d_rows, d_head = carry
        logits = contract("th,vh->tv", row_chunks[i], head)
        log_totals = _log_sum_exp(platform, logits)
        right = id_chunks[i][:, None]
        loss = nll = log_totals - jnp.take_along_axis(logits, right, axis=-1)
        predicted, wished = jnp.exp(logits - log_totals), (jnp.arange(len(head)) == right).astype(jnp.float32)
        if smoothing:
            loss += smoothing * (log_totals - logits.mean(axis=-1, keepdims=True) - nll)
            wished = (1 - smoothing) * wished + smoothing / len(head)
        if z_loss:
            loss += z_loss * log_totals**2
            predicted *= 1 + 2 * z_loss * log_totals
        squares = _log_sum_exp(platform, 2 * (logits - log_totals)) if collisions else 0 * nll
        losses = losses.at[i].set(jnp.concatenate([loss, nll, log_totals, squares], axis=-1))
        d_logits = (predicted - wished) * loss_scales[i]
        d_logits = sum((predicted * scale[i] for scale in total_scales), d_logits).astype(head.dtype)
        if d_rows is not None:
            d_rows = d_rows.at[i].set(contract("tv,vh->th", d_logits, head, d_rows.dtype))
        if d_head is not None:
            sides = (row_chunks[i], d_logits) if is_turned else (d_logits, row_chunks[i])
            d_head += outer_sum(platform, *sides)
        return losses, d_rows, d_head

    gradients = (
        jnp.zeros(row_chunks.shape, product_type(platform, rows)) if wanted[0] else None,
        jnp.zeros(head.shape[::-1] if is_turned else head.shape) if wanted[1] else None,
    )
    with jax.named_scope(LOGIT_LOOP):
        start = jnp.zeros((*id_chunks.shape, 4)), *gradients
        losses, d_rows, d_head = jax.lax.fori_loop(0, live_chunks, add_chunk, start)
    loss, *scores = jnp.where(weights != 0, losses.reshape(-1, 4)[:count].T, 0)
    return (
        jnp.sum(loss * weights),
        TargetScores(*scores),
        None if d_rows is None else d_rows.reshape(-1, rows.shape[-1])[:count],
        d_head.T if is_turned and d_head is not None else d_head,
    )


def _log_sum_exp(platform: Platform, logits: jax.Array) -> jax.Array:
    """`[targets, vocabulary]` -> `[targets, 1]`"""
    if not platform.online_softmax:
        return jax.nn.logsumexp(logits, axis=-1, keepdims=True)

    def merge(left: tuple, right: tuple) -> tuple:
        """Each side is a peak, and a sum of exponentials relative to it (Milakov and Gimelshein, 2018)."""
        shrink = jnp.exp(-jnp.abs(left[0] - right[0]))
        total = jnp.where(left[0] > right[0], left[1] + right[1] * shrink, right[1] + left[1] * shrink)
        return jnp.maximum(left[0], right[0]), total

    nothing = jnp.finfo(jnp.float32).min, jnp.float32(0)
    # In two stages, since one running sum over a whole vocabulary would round its smallest terms away.
    blocks = logits.reshape(len(logits), -1, math.gcd(logits.shape[1], 256))
    by_block = jax.lax.reduce((blocks, jnp.ones_like(blocks)), nothing, merge, [2])
    peak, total = jax.lax.reduce(by_block, nothing, merge, [1])
    return (peak + jnp.log(total))[:, None]


def _cast(gradient: jax.Array | None, like: jax.Array) -> jax.Array | None:
    return None if gradient is None else gradient.astype(like.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _weighted_nll(options: _Options, rows: Any, head: Any, ids: Any, weights: Any) -> tuple[jax.Array, jax.Array]:
    total, scores, *_ = _run_chunks(options, rows, head, ids, weights)
    return total, scores.nll


def _weighted_nll_forward(options: _Options, rows: Any, head: Any, ids: Any, weights: Any) -> tuple[tuple, tuple]:
    # `perturbed` says whether a gradient is asked for, so a frozen head costs no product.
    wanted = rows.perturbed, head.perturbed
    total, scores, d_rows, d_head = _run_chunks(options, rows.value, head.value, ids.value, weights.value, wanted)
    return (total, scores.nll), (_cast(d_rows, rows.value), _cast(d_head, head.value))


def _weighted_nll_backward(_: _Options, gradients: tuple, cotangents: tuple) -> tuple:
    return *jax.tree.map(lambda gradient: _cast(gradient * cotangents[0], gradient), gradients), None, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scores(options: _Options, rows: Any, head: Any, ids: Any, weights: Any) -> TargetScores:
    return _run_chunks(options, rows, head, ids, weights)[1]


def _scores_forward(options: _Options, rows: Any, head: Any, ids: Any, weights: Any) -> tuple[TargetScores, tuple]:
    values = rows.value, head.value, ids.value, weights.value
    # The backward pass sees only the structure of these flags: an empty tuple for yes, None for no.
    return _scores(options, *values), (values, [() if argument.perturbed else None for argument in (rows, head)])


def _scores_backward(options: _Options, saved: tuple, cotangents: TargetScores) -> tuple:
    (rows, head, ids, weights), flags = saved
    wanted = flags[0] is not None, flags[1] is not None
    arrays = (jnp.zeros(each.shape) if isinstance(each, SymbolicZero) else each for each in cotangents)
    *_, d_rows, d_head = _run_chunks(options, rows, head, ids, weights, wanted, TargetScores(*arrays))
    return _cast(d_rows, rows), _cast(d_head, head), None, None


_weighted_nll.defvjp(_weighted_nll_forward, _weighted_nll_backward, symbolic_zeros=True)
_scores.defvjp(_scores_forward, _scores_backward, symbolic_zeros=True)
