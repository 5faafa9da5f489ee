"""The gated delta rule on packed rows, in plain XLA, in time and memory that are linear in the length.

For each head, a token decays the state `S`, `[key_dim, value_dim]`, writes `u = beta * (v - k @ S)` under its key, so
that `S += outer(k, u)`, and reads `q @ S`. `next_token` does just that, and whole rows are solved in chunks.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from models.kernels.delta_chunks import Chunks, read_and_written, read_in_chunks
from models.kernels.short_convolution import ancestors_of, convolve, convolve_with_few_scatters
from models.matmul import contract
from models.token_layout import MaskInputs, TokenLayout
from sharding.platforms import Platform

_EPSILON = 1e-6


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DeltaSettings:
    """What is the same for all tokens."""

    filters: tuple[jax.Array, ...]
    """The convolution filters of queries, keys and values, each `[heads, dim, taps]` with the oldest tap first."""
    platform: Platform = field(metadata={"static": True})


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
    """Returns the kernel `(inputs, settings) -> [batch, length, heads, value_dim]`."""
    return Partial(_read, layout)


def _read(layout: TokenLayout, inputs: DeltaInputs, settings: DeltaSettings) -> jax.Array:
    return _joined(read_in_chunks(*_in_chunks(layout, inputs, settings)), layout)


def with_final_states(
    layout: TokenLayout, segments: jax.Array, inputs: DeltaInputs, settings: DeltaSettings
) -> tuple[jax.Array, RecurrentState]:
    """Runs the rule on one row without branches, and also returns the state after each of `segments`."""
    places, chunks = _in_chunks(layout, inputs, settings)
    output, written, keys = (_joined(each, layout) for each in (*read_and_written(places, chunks), chunks.key))
    keys = jnp.repeat(keys, written.shape[2] // keys.shape[2], axis=2)
    indices, taps = jnp.arange(keys.shape[1]), settings.filters[0].shape[-1]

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


def next_token(
    states: RecurrentState, layer: Any, is_live: jax.Array, inputs: DeltaInputs, settings: DeltaSettings
) -> tuple[jax.Array, RecurrentState]:
    """Applies the rule to one new token of each live sequence. Sequence `n` updates `states[layer, n]` in place."""
    dtype = inputs.features[0].dtype

    def own(array: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice(array, (layer, *[0] * (array.ndim - 1)), (1, len(is_live), *array.shape[2:]))[0]

    def put(array: jax.Array, new: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice(array, new[None], (layer, *[0] * (array.ndim - 1)))

    windows = [
        jnp.concatenate([own(recent), new.swapaxes(1, 2)], axis=2)
        for recent, new in zip(states.recent, inputs.features, strict=True)
    ]
    convolved = ((window * taps.mT).sum(axis=2) for window, taps in zip(windows, settings.filters, strict=True))
    query, key, value = _activated(*convolved)
    query, key = (jnp.repeat(each, value.shape[1] // each.shape[1], axis=1) for each in (query, key))
    decay, beta = (jnp.where(is_live[:, None], each[:, 0], 0)[..., None] for each in (inputs.log_decay, inputs.beta))
    decay = jnp.exp(decay)
    products = contract("nhjk,nhkv->nhjv", jnp.stack([key, query], axis=2), own(states.matrix))
    written = beta * (value - decay * products[:, :, 0])
    output = decay * products[:, :, 1] + (query * key).sum(axis=-1, keepdims=True) * written
    # The barrier makes the states wait for that product, which XLA would otherwise give a copy.
    before, written = jax.lax.optimization_barrier((states.matrix, written))
    decay, added, rows = decay[..., None], key[..., None] * written[:, :, None], jnp.arange(len(is_live))
    if settings.platform.copies_updated_slices:
        decayed = before.at[layer, rows].multiply(decay, unique_indices=True)
        matrix = decayed.at[layer, rows].add(added, unique_indices=True)
    else:
        matrix = put(before, decay * own(before) + added)
    recent = (jnp.where(is_live[:, None, None, None], each[:, :, 1:], each[:, :, :-1]) for each in windows)
    return output[:, None].astype(dtype), RecurrentState(matrix, tuple(map(put, states.recent, recent)))


def _activated(*convolved: jax.Array) -> tuple[jax.Array, ...]:
    """Applies SiLU, and normalises queries and keys."""
    query, key, value = map(jax.nn.silu, convolved)

    def unit(heads: jax.Array) -> jax.Array:
        return heads * jax.lax.rsqrt(jnp.square(heads).sum(axis=-1, keepdims=True) + _EPSILON)

    return unit(query) * query.shape[-1] ** -0.5, unit(key), value


def _in_chunks(layout: TokenLayout, inputs: DeltaInputs, settings: DeltaSettings) -> tuple[MaskInputs, Chunks]:
    """Convolves and activates the features, and cuts all into chunks. Padding at the end writes nothing."""
    (batch, length, key_heads, _), dtype = inputs.features[0].shape, inputs.features[0].dtype
    size = min(settings.platform.delta_chunk, 1 << (length - 1).bit_length())
    ancestors = ancestors_of(layout, settings.filters[0].shape[-1] - 1)

    def convolved(heads: jax.Array, taps: jax.Array) -> jax.Array:
        apply = convolve_with_few_scatters if settings.platform.scatters_slowly else convolve
        return apply(ancestors, heads.reshape(batch * length, -1), jax.lax.collapse(taps, 0, 2)).reshape(heads.shape)

    features = (each.astype(dtype) for each in _activated(*map(convolved, inputs.features, settings.filters)))

    def chunked(array: jax.Array) -> jax.Array:  # [batch, length, heads, …] -> [chunks, batch, key heads, group, t, …]
        heads, rest = array.shape[2], array.shape[3:]
        groups = min(heads, key_heads)
        array = jnp.pad(array, [(0, 0), (0, -length % size), *[(0, 0)] * (array.ndim - 2)])
        return jnp.moveaxis(array.reshape(batch, -1, size, groups, heads // groups, *rest), (1, 2), (0, 4))

    places = jax.tree.map(lambda array: chunked(array[..., None]), MaskInputs.of(layout))
    beta = inputs.beta * (layout.segments > 0)[..., None]
    return places._replace(indices=jnp.arange(size)), Chunks(*map(chunked, (*features, inputs.log_decay, beta)))


def _joined(array: jax.Array, layout: TokenLayout) -> jax.Array:
    """Turns chunks back into `[batch, length, heads, dim]`."""
    (batch, length), (_, _, key_heads, group, _, dim) = layout.segments.shape, array.shape
    return jnp.moveaxis(array, (0, 4), (1, 2)).reshape(batch, -1, key_heads * group, dim)[:, :length]
