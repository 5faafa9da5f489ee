"""LoRA dropout. Each mask is a hash, so it does not depend on the packing, the mesh or recomputation.

The host gives each token a key. The layer's index, the module's path and the feature's index are folded into it.
"""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

DROPOUT_KEYS = "layers/dropout_keys"
"""The keys of all layers, `[layers, batch, length]`, are passed under this path like a stacked parameter."""


def token_keys(batch: Any, seed: int, update: int) -> np.ndarray:
    """Returns uint32 keys `[rows, length]` for a `MicroBatch`, from each token's position, prompt and own branch.

    A group of answers is cut into examples wherever a row ends, and only some cuts keep the answers' last tokens. So
    the key ignores the other branches, and an answer's tokens that predict nothing.
    """
    ids, positions, segments, branches = (
        np.asarray(field).astype(np.uint32) for field in (batch.tokens, batch.positions, batch.segments, batch.branches)
    )
    is_content = branches == 0
    np.put_along_axis(is_content, np.asarray(batch.targets.sources), True, axis=1)
    examples = np.arange(len(ids))[:, None] * (int(segments.max()) + 1) + segments
    places = examples, branches
    contents = np.zeros((examples.max() + 1, int(branches.max()) + 1), np.uint32)
    np.add.at(contents, places, fold(_scramble(ids + 1), positions) * is_content)
    start = fold(_scramble(np.full((1, 1), seed, np.uint32)), np.full((1, 1), update, np.uint32))
    return fold(fold(fold(start, contents[examples, 0]), contents[places]), positions)


def layer_keys(keys: jax.Array, depth: int) -> jax.Array:
    """Derives each layer's keys, `[layers, batch, length]`, from the tokens' keys."""
    return fold(keys, jnp.arange(depth, dtype=jnp.uint32)[:, None, None])


def drop(inputs: jax.Array, keys: jax.Array, rate: float, module: str, first_feature: Any = 0) -> jax.Array:
    """Applies dropout to `inputs` `[…, features]` by one layer's `keys` `[…]`, and rescales what is kept."""
    features = jnp.arange(inputs.shape[-1], dtype=jnp.uint32) + jnp.asarray(first_feature, jnp.uint32)
    draws = fold(fold(keys, np.array([zlib.crc32(module.encode())], np.uint32))[..., None], features)
    return jnp.where(draws >= np.uint32(rate * 2**32), inputs.astype(jnp.float32) / (1 - rate), 0).astype(inputs.dtype)


def fold(keys: Any, numbers: Any) -> Any:
    """Hashes uint32 keys and numbers into new keys."""
    return _scramble(keys ^ _scramble(numbers + np.uint32(0x9E3779B9)))


def _scramble(bits: Any) -> Any:
    """Mixes the bits of a uint32 with MurmurHash3's finaliser, which is a bijection."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    return bits ^ (bits >> 16)
