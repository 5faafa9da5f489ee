"""Dropout on the adapters' inputs. A mask is a hash of what it belongs to, so nothing depends on where it is computed.

The host gives each token a key. A layer folds its number into that, a module its path, and a feature its index.
"""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

DROPOUT_KEYS = "layers/dropout_keys"
"""The keys of all layers, `[layers, batch, length]`, travel under this path as if they were weights."""


def token_keys(batch: Any, seed: int, update: int) -> np.ndarray:
    """Uint32 `[rows, length]` for a `MicroBatch`, from a token's position and the content of branch 0 and of its own.

    A group of answers is cut into examples wherever a row ends, and only some cuts keep the answers' last tokens. So
    the other branches have no part, nor have an answer's tokens that predict nothing.
    """
    ids, positions, segments, branches = (
        np.asarray(field).astype(np.uint32) for field in (batch.tokens, batch.positions, batch.segments, batch.branches)
    )
    is_content = branches == 0
    np.put_along_axis(is_content, np.asarray(batch.targets.sources), True, axis=1)
    examples = np.arange(len(ids))[:, None] * (int(segments.max()) + 1) + segments
    places = examples, branches
    contents = np.zeros((examples.max() + 1, int(branches.max()) + 1), np.uint32)
    np.add.at(contents, places, _fold(_scramble(ids + 1), positions) * is_content)
    start = _fold(_scramble(np.full((1, 1), seed, np.uint32)), np.full((1, 1), update, np.uint32))
    return _fold(_fold(_fold(start, contents[examples, 0]), contents[places]), positions)


def layer_keys(keys: jax.Array, depth: int) -> jax.Array:
    """`[batch, length]` -> `[layers, batch, length]`"""
    return _fold(keys, jnp.arange(depth, dtype=jnp.uint32)[:, None, None])


def drop(inputs: jax.Array, keys: jax.Array, rate: float, module: str, first_feature: Any = 0) -> jax.Array:
    """`inputs` are `[…, features]`, and a layer's `keys` `[…]`. What is kept grows, so that the mean stays."""
    features = jnp.arange(inputs.shape[-1], dtype=jnp.uint32) + jnp.asarray(first_feature, jnp.uint32)
    draws = _fold(_fold(keys, np.array([zlib.crc32(module.encode())], np.uint32))[..., None], features)
    return jnp.where(draws >= np.uint32(rate * 2**32), inputs.astype(jnp.float32) / (1 - rate), 0).astype(inputs.dtype)


def _fold(keys: Any, numbers: Any) -> Any:
    return _scramble(keys ^ _scramble(numbers + np.uint32(0x9E3779B9)))


def _scramble(bits: Any) -> Any:
    """A bijection of uint32 in which each bit changes half of the others. The constants are MurmurHash3's."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    return bits ^ (bits >> 16)
