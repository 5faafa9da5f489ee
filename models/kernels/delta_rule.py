"""The gated delta rule on packed rows, in plain XLA, in time and memory that are linear in the length.

For each head, a token decays the state `S`, `[key_dim, value_dim]`, writes `u = beta * (v - k @ S)` under its key, so
that `S += outer(k, u)`, and reads `q @ S`. Within a chunk that is solved with products (Yang et al., 2024), under the
mask of attention, so that examples and branches stay apart.

Two states go from chunk to chunk: the *tip's*, after the last token, and the *trunk's*, after the last one on branch 0
of that token's example. A later branch starts from the second, so a shared prompt is computed once.

Below, `n` runs over chunks, `b` over the batch, `h` over heads, `t` and `j` over a chunk's tokens, and `s` over the two
states.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from models.matmul import contract
from models.token_layout import MaskInputs, TokenLayout, can_attend

CHUNK = 64
_EPSILON = 1e-6

Filters = Sequence[jax.Array]
"""The convolution filters of queries, keys and values, each `[heads, dim, taps]` with the oldest tap first."""


class DeltaInputs(NamedTuple):
    features: tuple[jax.Array, ...]
    """Queries, keys and values before their convolution, `[batch, length, heads, dim]`."""
    log_decay: jax.Array  # float32 [batch, length, heads]
    beta: jax.Array


class RecurrentState(NamedTuple):
    """All that the next token needs from the earlier ones, for `n` prompts or answers."""

    matrix: Any  # float32 [n, heads, key_dim, value_dim]
    recent: tuple[Any, ...]
    """The last inputs of each convolution, `[n, heads, taps - 1, dim]`, in float32."""


def delta_rule(layout: TokenLayout) -> Partial:
    """Returns the kernel `(inputs, filters) -> [batch, length, heads, value_dim]`."""
    return Partial(lambda *arguments: _in_chunks(*arguments)[0], layout)


def with_final_states(
    layout: TokenLayout, segments: jax.Array, inputs: DeltaInputs, filters: Filters
) -> tuple[jax.Array, RecurrentState]:
    """Runs the rule on one row without branches, and also returns the state after each of `segments`."""
    output, keys, written = _in_chunks(layout, inputs, filters)
    indices, taps = jnp.arange(keys.shape[1]), filters[0].shape[-1]

    def after(segment: jax.Array) -> RecurrentState:
        is_own = layout.segments[0] == segment
        log_decay = jnp.where(is_own[:, None], inputs.log_decay[0], 0)
        lasting = jnp.exp(jax.lax.cumsum(log_decay, reverse=True) - log_decay) * is_own[:, None]
        matrix = contract("thk,thv->hkv", (keys[0] * lasting[..., None]).astype(keys.dtype), written[0])
        last = jnp.max(jnp.where(is_own, indices, 0)) + jnp.arange(2 - taps, 1)
        is_there = ((last >= 0) & is_own[last])[:, None, None]
        recent = (jnp.where(is_there, each[0, last], 0).swapaxes(0, 1).astype(jnp.float32) for each in inputs.features)
        return RecurrentState(matrix, tuple(recent))

    return output, jax.lax.map(after, segments)


def next_token(state: RecurrentState, inputs: DeltaInputs, filters: Filters) -> tuple[jax.Array, RecurrentState]:
    """Applies the rule to one new token of each sequence."""
    dtype = inputs.features[0].dtype
    windows = [
        jnp.concatenate([recent, new.swapaxes(1, 2)], axis=2)
        for recent, new in zip(state.recent, inputs.features, strict=True)
    ]
    convolved = ((window * taps.mT).sum(axis=2) for window, taps in zip(windows, filters, strict=True))
    query, key, value = _activated(*convolved)
    matrix = state.matrix * jnp.exp(inputs.log_decay[:, 0, :, None, None])
    written = inputs.beta[:, 0, :, None] * (value - (key[..., None] * matrix).sum(axis=2))
    matrix += key[..., None] * written[:, :, None]
    output = (query[..., None] * matrix).sum(axis=2)[:, None].astype(dtype)
    return output, RecurrentState(matrix, tuple(window[:, :, 1:] for window in windows))


def _activated(*convolved: jax.Array) -> tuple[jax.Array, ...]:
    """Applies SiLU, normalises queries and keys, and repeats them to as many heads as the values have."""
    query, key, value = map(jax.nn.silu, convolved)

    def unit(heads: jax.Array) -> jax.Array:
        heads *= jax.lax.rsqrt(jnp.square(heads).sum(axis=-1, keepdims=True) + _EPSILON)
        return jnp.repeat(heads, value.shape[-2] // heads.shape[-2], axis=-2)

    return unit(query) * query.shape[-1] ** -0.5, unit(key), value


def _parents(layout: TokenLayout) -> jax.Array:
    """Returns the index of each token's predecessor in its own text, or the row's length where it has none."""
    segments, branches, (_, length) = layout.segments, layout.branches, layout.segments.shape
    indices = jnp.broadcast_to(jnp.arange(length), segments.shape)
    trunk_ends = jax.lax.cummax(jnp.where(branches == 0, indices, -1), axis=1)
    parents = jnp.where((branches == 0) | (branches == jnp.roll(branches, 1, axis=1)), indices - 1, trunk_ends)
    return jnp.where((parents >= 0) & (jnp.take_along_axis(segments, parents, axis=1) == segments), parents, length)


def _convolve(parents: jax.Array, features: jax.Array, taps: jax.Array) -> jax.Array:
    def of_parents(row: jax.Array, parents: jax.Array) -> jax.Array:
        return row.at[parents].get(mode="fill", fill_value=0)

    total, ancestors = features * taps[..., -1], parents
    for tap in reversed(range(taps.shape[-1] - 1)):
        total += jax.vmap(of_parents)(features, ancestors) * taps[..., tap]
        ancestors = jnp.take_along_axis(parents, ancestors, axis=1, mode="fill", fill_value=parents.shape[1])
    return total


def _in_chunks(layout: TokenLayout, inputs: DeltaInputs, filters: Filters) -> tuple[jax.Array, ...]:
    """Returns what each token reads, its key, and what it writes, each `[batch, length, heads, dim]`."""
    (batch, length), dtype = layout.segments.shape, inputs.features[0].dtype
    convolved = map(functools.partial(_convolve, _parents(layout)), inputs.features, filters)
    queries, keys, values = (each.astype(dtype) for each in _activated(*convolved))

    def chunked(array: jax.Array) -> jax.Array:  # [batch, length, h, …] -> [n, b, h, t, …]
        array = jnp.pad(array, [(0, 0), (0, -length % CHUNK), *[(0, 0)] * (array.ndim - 2)])
        return jnp.moveaxis(array.reshape(batch, -1, CHUNK, *array.shape[2:]), (1, 2), (0, 3))

    def joined(array: jax.Array) -> jax.Array:
        return jnp.moveaxis(array, (0, 3), (1, 2)).reshape(batch, -1, array.shape[2], array.shape[4])[:, :length]

    query, key, value, log_decay = map(chunked, (queries, keys, values, inputs.log_decay))
    beta = chunked(inputs.beta * (layout.segments > 0)[..., None])[..., None]
    places = jax.tree.map(lambda array: chunked(array[..., None]), MaskInputs.of(layout))
    visible = can_attend(places.at(jnp.s_[..., :, None]), places.at(jnp.s_[..., None, :])) & np.tri(CHUNK, dtype=bool)

    # The decays accumulate along each token's own text: since the chunk began, and since each token `j` in it.
    so_far = (visible * log_decay[..., None, :]).sum(axis=-1, keepdims=True)
    decays = jnp.exp(jnp.where(visible, so_far - so_far.mT, -jnp.inf))
    solution = invert_triangle(beta * times(key, key.mT, jnp.float32) * decays).astype(dtype)

    def for_each_state(weights: jax.Array, rows: jax.Array) -> jax.Array:  # [n, b, h, s, t] and keys -> […, t, s * dim]
        return jax.lax.collapse(weights.mT[..., None] * rows[..., None, :], -2).astype(dtype)

    sources = _sources(places)  # [n, b, 1, s, t]
    on_paths = visible[..., None, -1, :] & jnp.stack([places.branches >= 0, places.branches == 0], axis=-2)
    totals = (on_paths * log_decay[..., None, :]).sum(axis=-1, keepdims=True)  # [n, b, h, s, 1]
    # The tip goes on from the state of the last token's choice, and the trunk from itself while its example lasts.
    goes_on = jnp.stack([sources[..., -1], sources[..., -1].any(axis=-1, keepdims=True) & np.array([False, True])], -2)
    states, written = carry_states(
        fresh=times(solution, (beta * value).astype(dtype)),
        probes=for_each_state(sources, times(solution, (beta * jnp.exp(so_far) * key).astype(dtype))),
        keys=for_each_state(jnp.exp(jnp.where(on_paths, totals - so_far.mT, -jnp.inf)), key),
        kept=jnp.exp(totals) * goes_on,
    )
    earlier = times(for_each_state(sources * jnp.exp(so_far.mT), query), states)
    return joined(earlier + times((times(query, key.mT) * decays).astype(dtype), written)), keys, joined(written)


def _sources(places: MaskInputs) -> jax.Array:
    """Says whether each token continues the previous chunk's tip or its trunk. A new example does neither."""
    before = jax.tree.map(lambda array: jnp.roll(array[..., -1:], 1, axis=0), places)  # both states begin as 0
    goes_on, is_on_tip = places.segments == before.segments, places.branches == before.branches
    return jnp.stack([goes_on & is_on_tip, goes_on & ~is_on_tip], axis=-2)


_SMALL = 8  # Matrices up to this size are multiplied elementwise, which beats a library call.


def times(left: jax.Array, right: jax.Array, dtype: Any = None) -> jax.Array:
    """Multiplies stacks of matrices, by default in their own type."""
    return contract("...ij,...jk->...ik", left, right, dtype or left.dtype)


@jax.custom_vjp
def invert_triangle(matrix: jax.Array) -> jax.Array:
    """Inverts the identity plus the strictly lower triangle of `matrix`, whose size is a power of 2.

    Like `carry_states` it has its own gradient, since autodiff would keep every intermediate in float32.
    """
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
    """Returns the states before each chunk, `[chunks, …, states * key_dim, value_dim]`, and what its tokens write.

    With the states `S` on top of each other, a chunk writes `U = fresh - probes @ S`, and leaves
    `kept @ S + keys.T @ U`. `kept` is `[chunks, …, states, states]`, and mixes whole states.
    """
    return _sweep(fresh, probes, keys, kept)


def _sweep(
    fresh: jax.Array, probes: jax.Array, keys: jax.Array, kept: jax.Array, more: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """Scans over the chunks. Given `more`, it runs in reverse, and adds each chunk's entry of that to the states."""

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
