"""The sampler's cache: one pool for each kind of mixer. A mixer's spec says what a page of it holds."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from models.architecture import Architecture
from models.decoder import Decoder
from models.layers.base import MixerSpec

Cache = dict[str, Any]
"""Each pool's arrays `[layers, pages, …]`, by its name."""


class PoolKind(NamedTuple):
    mixer: MixerSpec
    layers: int

    def types(self, model: Decoder, pages: int, parts: int) -> Any:
        """Returns the pool's array types on one of `parts` devices that split the heads."""
        page = self.mixer.page_types(model.platform, model.dtype, parts)
        return jax.tree.map(lambda each: each.update(shape=(self.layers, pages, *each.shape)), page)

    def page_bytes(self, model: Decoder, parts: int) -> int:
        return sum(math.prod(each.shape) * each.dtype.itemsize for each in jax.tree.leaves(self.types(model, 1, parts)))


def pool_name(mixer: MixerSpec) -> str:
    """Layers with a window have a pool of their own, since they free their old pages."""
    return f"{mixer.name}/{mixer.remembers}"


def pool_rows(architecture: Architecture) -> np.ndarray:
    """Returns each layer's index in its pool. A layer without a cache gets that of the last layer with one."""
    stored = [pool_name(kind.mixer) if kind.mixer.has_cache else None for kind in architecture.layers]
    return np.array([stored[: n + 1].count(pool_name(kind.mixer)) - 1 for n, kind in enumerate(architecture.layers)])


def pool_kinds(architecture: Architecture) -> Mapping[str, PoolKind]:
    layers = zip(architecture.layers, pool_rows(architecture).tolist(), strict=True)
    return {pool_name(kind.mixer): PoolKind(kind.mixer, row + 1) for kind, row in layers}
