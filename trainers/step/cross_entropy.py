"""Cross-entropy over a list of targets, with only a chunk of logits alive at a time."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from collators.examples import Targets
from models.matmul import contract, outer_sum


class _Options(NamedTuple):
    chunk: int
    z_loss: float = 0.0
    label_smoothing: float = 0.0


@dataclass(frozen=True)
class Predictions:
    """One packed row's predictions. Targets are `[targets]`, with those of weight 0 last; they cost nothing."""

    hidden: jax.Array
    """`[tokens, hidden]`"""
    head: jax.Array
    """`[vocabulary, hidden]`"""
    targets: Targets
    chunk: int

    def weighted_nll(self, z_loss: float = 0.0, label_smoothing: float = 0.0) -> tuple[jax.Array, jax.Array]:
        """The weighted sum of the targets' losses, and each target's plain negative log-likelihood.

        A target's loss is `(1 - label_smoothing) * its NLL + label_smoothing * the mean NLL of the vocabulary +
        z_loss * log(the softmax's denominator) ** 2`.

        Only the sum has a gradient. It is taken in the same pass, so no logit is computed twice.
        """
        total, each = _weighted_nll(_Options(self.chunk, z_loss, label_smoothing), *self._arguments())
        return total, jax.lax.stop_gradient(each)

    def group_log_probs(self, groups: int) -> jax.Array:
        """`[groups]` weighted sums of log-probabilities, for a loss that is not linear in them."""
        each = _nll(_Options(self.chunk), *self._arguments())
        return -jax.ops.segment_sum(each * self.targets.weights, self.targets.groups, groups)

    def _arguments(self) -> tuple[jax.Array, ...]:
        return self.hidden[self.targets.sources], self.head, self.targets.ids, self.targets.weights


def _run_chunks(
    options: _Options, rows: jax.Array, head: jax.Array, ids: jax.Array, weights: jax.Array, wanted: tuple[bool, bool]
) -> tuple[tuple[jax.Array, jax.Array], Any, Any]:
    """The weighted loss and each target's NLL, and the loss's float32 gradients for the wanted of `(rows, head)`."""
    count, (chunk, z_loss, smoothing) = len(ids), options
    live_chunks = -(-jnp.max(jnp.where(weights != 0, jnp.arange(count) + 1, 0)) // chunk)

    def in_chunks(array: jax.Array) -> jax.Array:
        padded = jnp.pad(array, [(0, -count % chunk)] + [(0, 0)] * (array.ndim - 1))
        return padded.reshape(-1, chunk, *array.shape[1:])

    row_chunks, id_chunks, weight_chunks = in_chunks(rows), in_chunks(ids), in_chunks(weights)

    def add_chunk(i: jax.Array, carry: tuple) -> tuple:
        losses, d_rows, d_head = carry
        logits = contract("th,vh->tv", row_chunks[i], head)
        log_totals = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
        right = id_chunks[i][:, None]
        loss = nll = log_totals - jnp.take_along_axis(logits, right, axis=-1)
        predicted, wished = jnp.exp(logits - log_totals), (jnp.arange(len(head)) == right).astype(jnp.float32)
        if smoothing:
            loss += smoothing * (log_totals - logits.mean(axis=-1, keepdims=True) - nll)
            wished = (1 - smoothing) * wished + smoothing / len(head)
        if z_loss:
            loss += z_loss * log_totals**2
            predicted *= 1 + 2 * z_loss * log_totals
        losses = losses.at[i].set(jnp.concatenate([loss, nll], axis=-1))
        d_logits = ((predicted - wished) * weight_chunks[i][:, None]).astype(head.dtype)
        if d_rows is not None:
            d_rows = d_rows.at[i].set(contract("tv,vh->th", d_logits, head))
        if d_head is not None:
            d_head += outer_sum(d_logits, row_chunks[i])
        return losses, d_rows, d_head

    gradients = (
        jnp.zeros(array.shape) if want else None for array, want in zip((row_chunks, head), wanted, strict=True)
    )
    losses, d_rows, d_head = jax.lax.fori_loop(
        0, live_chunks, add_chunk, (jnp.zeros((*id_chunks.shape, 2)), *gradients)
    )
    loss, nll = jnp.where(weights != 0, losses.reshape(-1, 2)[:count].T, 0)
    return (
        (jnp.sum(loss * weights), nll),
        None if d_rows is None else d_rows.reshape(-1, rows.shape[-1])[:count],
        d_head,
    )


def _cast(gradient: jax.Array | None, like: jax.Array) -> jax.Array | None:
    return None if gradient is None else gradient.astype(like.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _weighted_nll(options: _Options, rows: Any, head: Any, ids: Any, weights: Any) -> tuple[jax.Array, jax.Array]:
    return _run_chunks(options, rows, head, ids, weights, (False, False))[0]


def _weighted_nll_forward(options: _Options, rows: Any, head: Any, ids: Any, weights: Any) -> tuple[tuple, tuple]:
    # `perturbed` says whether a gradient is asked for, so a frozen head costs no product.
    wanted = rows.perturbed, head.perturbed
    losses, d_rows, d_head = _run_chunks(options, rows.value, head.value, ids.value, weights.value, wanted)
    return losses, (_cast(d_rows, rows.value), _cast(d_head, head.value))


def _weighted_nll_backward(_: _Options, gradients: tuple, cotangents: tuple) -> tuple:
    return *jax.tree.map(lambda gradient: _cast(gradient * cotangents[0], gradient), gradients), None, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _nll(options: _Options, rows: Any, head: Any, ids: Any, weights: Any) -> jax.Array:
    return _run_chunks(options, rows, head, ids, weights, (False, False))[0][1]


def _nll_forward(options: _Options, rows: Any, head: Any, ids: Any, weights: Any) -> tuple[jax.Array, tuple]:
    values = rows.value, head.value, ids.value, weights.value
    # The backward pass sees only the structure of these flags: an empty tuple for yes, None for no.
    return _nll(options, *values), (values, [() if argument.perturbed else None for argument in (rows, head)])


def _nll_backward(options: _Options, saved: tuple, d_nll: jax.Array) -> tuple:
    (rows, head, ids, weights), flags = saved
    wanted = flags[0] is not None, flags[1] is not None
    _, d_rows, d_head = _run_chunks(options, rows, head, ids, jnp.where(weights != 0, d_nll, 0), wanted)
    return _cast(d_rows, rows), _cast(d_head, head), None, None


_weighted_nll.defvjp(_weighted_nll_forward, _weighted_nll_backward, symbolic_zeros=True)
_nll.defvjp(_nll_forward, _nll_backward, symbolic_zeros=True)
