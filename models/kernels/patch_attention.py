"""Attention within a tile of an image, where every patch attends to every other."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from models.kernels.attention import MASKED
from models.matmul import contract

_MOST_SCORES = 2**20
"""The plain form holds this many scores of each head at a time."""


def attend_to_patches(
    query: jax.Array, key: jax.Array, value: jax.Array, scale: float, lengths: jax.Array | None, is_fused: Any
) -> jax.Array:
    """The arrays are `[lanes, length, heads, dim]`. Only a lane's first `lengths` keys count, by default all."""
    is_real = None if lengths is None else jnp.arange(key.shape[1]) < lengths[:, None]
    if is_fused:
        if is_real is not None:  # cuDNN leaves the gradient of the other keys unwritten.
            key, value = (jnp.where(is_real[..., None, None], each, 0) for each in (key, value))
        return jax.nn.dot_product_attention(
            query, key, value, scale=scale, key_value_seq_lengths=lengths, implementation="cudnn"
        )
    lanes, length, heads, dim = query.shape
    key, value = (jnp.repeat(each, heads // key.shape[2], axis=2).swapaxes(1, 2) for each in (key, value))
    block = (
        length
        if length**2 <= _MOST_SCORES
        else math.gcd(length, max(128, 1 << (_MOST_SCORES // length).bit_length() - 1))
    )

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def attend(own: jax.Array) -> jax.Array:
        scores = contract("lhqd,lhkd->lhqk", own, key) * scale
        scores = scores if is_real is None else jnp.where(is_real[:, None, None], scores, MASKED)
        weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
        mixed = contract("lhqk,lhkd->lhqd", weights.astype(value.dtype), value)
        return (mixed / weights.sum(axis=-1, keepdims=True)).astype(value.dtype)

    blocks = query.reshape(lanes, -1, block, heads, dim).transpose(1, 0, 3, 2, 4)
    return jax.lax.map(attend, blocks).transpose(1, 0, 3, 2, 4).reshape(query.shape)
