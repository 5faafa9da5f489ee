"""Attention within a tile of an image, where every patch attends to every other.

Queries, keys and values are `[lanes, length, heads, dim]`. Only a lane's first `lengths` keys count, by default all.
"""

import functools
import math

import jax
import jax.numpy as jnp

from models.kernels.attention import MASKED
from models.matmul import contract


def fused_patch_attention(
    query: jax.Array, key: jax.Array, value: jax.Array, scale: float, lengths: jax.Array | None
) -> jax.Array:
    if lengths is not None:  # cuDNN leaves the gradient of the other keys unwritten.
        is_real = jnp.arange(key.shape[1]) < lengths[:, None]
        key, value = (jnp.where(is_real[..., None, None], each, 0) for each in (key, value))
    return jax.nn.dot_product_attention(
        query, key, value, scale=scale, key_value_seq_lengths=lengths, implementation="cudnn"
    )


def plain_patch_attention(
    query: jax.Array, key: jax.Array, value: jax.Array, scale: float, lengths: jax.Array | None, most_scores: int
) -> jax.Array:
    """Holds about `most_scores` at a time in either pass: those of several heads, or of a block of one's queries."""
    lanes, length, heads, dim = query.shape
    block = length if length**2 <= most_scores else math.gcd(length, 1 << (most_scores // length).bit_length() - 1)

    def by_head(array: jax.Array) -> jax.Array:  # [lanes * heads, length, dim]
        return jnp.repeat(array, heads // array.shape[2], axis=2).swapaxes(1, 2).reshape(-1, length, dim)

    def attend_head(head: tuple) -> jax.Array:
        queries, keys, values, count = head

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def attend_block(own: jax.Array) -> jax.Array:
            scores = contract("qd,kd->qk", own, keys) * scale
            scores = scores if count is None else jnp.where(jnp.arange(length) < count, scores, MASKED)
            weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
            mixed = contract("qk,kd->qd", weights.astype(values.dtype), values)
            return (mixed / weights.sum(axis=-1, keepdims=True)).astype(values.dtype)

        return jax.lax.map(attend_block, queries.reshape(-1, block, dim))

    inputs = *map(by_head, (query, key, value)), None if lengths is None else jnp.repeat(lengths, heads)
    at_once = math.gcd(lanes * heads, 1 << max(1, most_scores // (block * length)).bit_length() - 1)
    outputs = jax.lax.map(attend_head, inputs, batch_size=at_once if at_once > 1 else None)
    return outputs.reshape(lanes, heads, length, dim).swapaxes(1, 2)
