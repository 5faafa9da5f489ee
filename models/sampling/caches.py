"""What the sampler keeps of earlier tokens, for each kind of layer."""

from typing import Any

import jax
import numpy as np

from models.architecture import Architecture
from models.attention.cache import SLOT_AXES, KeysValues
from models.attention.delta_rule import RecurrentState
from models.layers.attention import AttentionSpec

Cache = dict[str, Any]
"""By the name of the layers' mixer: `KeysValues` or a `RecurrentState`, with those layers as a further first axis."""


def has_cache(mixer: Any) -> bool:
    return not (isinstance(mixer, AttentionSpec) and mixer.sharing == "borrows")


def cache_rows(architecture: Architecture) -> np.ndarray:
    """Each layer's place on the first axis of its cache. One that borrows reads that of the last one that has one."""
    mixers = [kind.mixer for kind in architecture.layers]
    return np.array(
        [sum(each.name == own.name and has_cache(each) for each in mixers[: n + 1]) - 1 for n, own in enumerate(mixers)]
    )


def cache_types(architecture: Architecture, count: int, slots: int, dtype: Any) -> Cache:
    """For `count` prompts or answers."""
    types: Cache = {}
    for kind, row in zip(architecture.layers, cache_rows(architecture).tolist(), strict=True):

        def array(*shape: int, dtype: Any = np.float32, layers: int = row + 1) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((layers, count, *shape), dtype)

        if isinstance(mixer := kind.mixer, AttentionSpec):
            ends = (mixer.head_dim, slots), (slots, mixer.head_dim)
            types[mixer.name] = KeysValues(*(array(mixer.kv_heads, *end, dtype=dtype) for end in ends))
        else:
            recent = tuple(array(heads, mixer.taps - 1, width) for heads, width in mixer.inputs.values())
            types[mixer.name] = RecurrentState(array(mixer.heads, mixer.key_dim, mixer.value_dim), recent)
    return types


def split(cache: Cache) -> tuple[Cache, Cache]:
    """Keys and values, which grow with the text, and recurrent states, which each token replaces."""
    growing = {name: own for name, own in cache.items() if isinstance(own, KeysValues)}
    return growing, {name: own for name, own in cache.items() if name not in growing}


def slot_axes(cache: Cache) -> Cache:
    """For each array. A recurrent state has none, and gets 0."""
    growing, states = split(cache)
    return dict.fromkeys(growing, SLOT_AXES) | jax.tree.map(lambda _: 0, states)
