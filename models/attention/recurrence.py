"""The two sequential steps of the delta rule, within a chunk and from chunk to chunk, with their gradients.

Autodiff would keep every intermediate of both in float32. Each gradient here needs only the step's result.
"""

from typing import Any

import jax
import jax.numpy as jnp

from models.matmul import contract

_SMALL = 8  # products of matrices up to this size are not worth a call of the library


def times(left: jax.Array, right: jax.Array, dtype: Any = None) -> jax.Array:
    """Of stacks of matrices, by default in their own type."""
    return contract("...ij,...jk->...ik", left, right, dtype or left.dtype)


@jax.custom_vjp
def invert_triangle(matrix: jax.Array) -> jax.Array:
    """The inverse of 1 plus the part of `matrix` below its diagonal. Its size is a power of 2."""
    return _by_halves(matrix)


def _by_halves(matrix: jax.Array) -> jax.Array:
    if (half := matrix.shape[-1] // 2) == 0:
        return jnp.ones_like(matrix)
    product = times if half > _SMALL else lambda left, right: (left[..., None] * right[..., None, :, :]).sum(axis=-2)
    first, second = _by_halves(jnp.stack([matrix[..., :half, :half], matrix[..., half:, half:]]))
    corner = -product(product(second, matrix[..., half:, :half]), first)
    return jnp.block([[first, jnp.zeros_like(first)], [corner, second]])


invert_triangle.defvjp(
    lambda matrix: (_by_halves(matrix),) * 2,
    lambda inverse, gradient: (-jnp.tril(times(times(inverse.mT, gradient), inverse.mT), -1),),
)


@jax.custom_vjp
def carry_states(fresh: jax.Array, probes: jax.Array, keys: jax.Array, kept: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The states before each chunk, `[chunks, …, states * key_dim, value_dim]`, and what its tokens write.

    With the states `S` on top of each other, a chunk writes `U = fresh - probes @ S`, and leaves
    `kept @ S + keys.T @ U`. `kept` is `[chunks, …, states, states]`, and mixes whole states.
    """
    return _sweep(fresh, probes, keys, kept)


def _sweep(
    fresh: jax.Array, probes: jax.Array, keys: jax.Array, kept: jax.Array, more: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """With `more`, it runs from the last chunk to the first, and each adds its entry of that to the states."""

    def advance(states: jax.Array, chunk: tuple) -> tuple[jax.Array, tuple]:
        (fresh, probes, keys, kept, more), rounded = chunk, states.astype(chunk[0].dtype)
        written = fresh - times(probes, rounded)
        apart = states.reshape(*kept.shape[:-2], 1, kept.shape[-1], -1)
        mixed = sum(kept[..., state, None] * apart[..., state, :] for state in range(kept.shape[-1]))
        states = jnp.reshape(mixed, states.shape) + times(keys.mT, written, jnp.float32)
        return states if more is None else states + more, (rounded, written)

    start = jnp.zeros((*keys.shape[1:-2], keys.shape[-1], fresh.shape[-1]))
    return jax.lax.scan(advance, start, (fresh, probes, keys, kept, more), reverse=more is not None)[1]


def _forward(*inputs: jax.Array) -> tuple[tuple, tuple]:
    outputs = _sweep(*inputs)
    return outputs, (*inputs[1:], *outputs)


def _backward(saved: tuple, gradients: tuple) -> tuple[jax.Array, ...]:
    """The gradient of the states after each chunk follows the same recurrence, transposed."""
    (probes, keys, kept, states, written), (d_states, d_written) = saved, gradients
    d_after, d_fresh = _sweep(d_written, -keys, -probes, kept.mT, d_states)
    after, before = (each.reshape(*kept.shape[:-1], -1).astype(jnp.float32) for each in (d_after, states))
    d_kept = (after[..., :, None, :] * before[..., None, :, :]).sum(axis=-1)
    return d_fresh, -times(d_fresh, states.mT), times(written, d_after.mT), d_kept


carry_states.defvjp(_forward, _backward)
