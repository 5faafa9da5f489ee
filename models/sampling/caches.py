"""The sampler's cache for all layers. Each mixer's spec says what one layer holds."""

from typing import Any

import jax
import numpy as np

from models.architecture import Architecture
from models.kernels.attention import TOKEN_AXES, KeysValues

Cache = dict[str, Any]
"""Holds `KeysValues` or a recurrent state for each mixer name, with a leading axis over those layers."""


def cache_rows(architecture: Architecture) -> np.ndarray:
    """Returns each layer's index in its cache. A layer without a cache gets that of the last layer with one."""
    mixers = [kind.mixer for kind in architecture.layers]
    return np.array(
        [sum(each.name == own.name and each.has_cache for each in mixers[: n + 1]) - 1 for n, own in enumerate(mixers)]
    )


def cache_types(architecture: Architecture, count: int, capacity: int, dtype: Any) -> Cache:
    """Returns the array types of the cache for `count` sequences of up to `capacity` tokens."""
    types: Cache = {}
    for kind, row in zip(architecture.layers, cache_rows(architecture).tolist(), strict=True):
        leading, one = (row + 1, count), kind.mixer.cache_types(capacity, dtype)
        types[kind.mixer.name] = jax.tree.map(lambda each, n=leading: each.update(shape=(*n, *each.shape)), one)
    return types


def split(cache: Cache) -> tuple[Cache, Cache]:
    """Separates keys and values, which grow with the text, from recurrent states, which each token replaces."""
    growing = {name: own for name, own in cache.items() if isinstance(own, KeysValues)}
    return growing, {name: own for name, own in cache.items() if name not in growing}


def token_axes(cache: Cache) -> Cache:
    """Returns the token axis of each array, or 0 for a recurrent state, which has none."""
    growing, states = split(cache)
    return dict.fromkeys(growing, TOKEN_AXES) | jax.tree.map(lambda _: 0, states)
