"""The decoder's forward pass on one device, in which each layer stores its new tokens in the cache."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from models.decoder import Decoder, Params
from models.kernels.experts import LOOP
from models.layers.base import Context, Stream
from models.layers.experts import is_expert_matrix
from models.sampling.caches import Cache, pool_name, pool_rows
from models.stacks import Stack, periodic_blocks, stack_rows
from models.token_layout import CachingMix, TokenLayout
from models.vision.placement import ImageInputs
from sharding.collectives import gather_own_part

Mixing = Callable[[Context, Any, Any], CachingMix]
"""Gives a layer's kernel from its context, its pool, and its index in that."""


class CachingPass:
    def __init__(
        self, model: Decoder, shards: Params, specs: Mapping[str, PartitionSpec], top: Params, unroll: bool
    ) -> None:
        """`top` holds the parameters outside the layers, unsharded."""
        self._model, self._specs, self._top, self._unroll = model, specs, top, unroll
        self._stacks = {path: Stack.of(model.platform, shards[path]) for path in model.architecture.stacks}

    def __call__(
        self, tokens: jax.Array, layout: TokenLayout, mixing: Mixing, cache: Cache, images: ImageInputs | None = None
    ) -> tuple[jax.Array, Cache]:
        """Returns the final hidden states and the updated cache."""
        model = self._model
        contexts, embedded = model.contexts(layout, images), model.look_up(self._top, model.text_tokens(tokens, images))
        stream, inputs = model.begin(self._top, embedded, images)

        def period(layers: np.ndarray, carry: tuple[Stream, Cache], places: tuple) -> tuple[tuple, None]:
            stream, cache = carry
            for layer, rows, row in zip(layers, *places, strict=True):
                context, name = contexts[layer], pool_name(contexts[layer].kind.mixer)
                weights = {
                    path: inputs[path][at] if path in inputs else self._weight(path, at) for path, at in rows.items()
                }
                stream, pool = self._layer(weights, stream, context, mixing(context, cache[name], row))
                cache = cache | {name: pool}
            return (stream, cache), None

        carry = stream, cache
        for block in periodic_blocks(model.architecture.layers):
            apply = functools.partial(period, block[0])
            places = stack_rows(model.stacks, block), list(pool_rows(model.architecture)[block.T])
            if self._unroll:
                for turn in range(len(block)):
                    carry, _ = apply(carry, jax.tree.map(lambda rows, turn=turn: int(rows[turn]), places))
            else:
                carry, _ = jax.lax.scan(apply, carry, places)
        return model.final_norm(self._top, carry[0].hidden), carry[1]

    def _weight(self, path: str, row: Any) -> Any:
        spec, stack = self._model.architecture.parameters[path], self._stacks[path]
        own = gather_own_part(shard := stack[row], self._specs[path][1:], spec.shared_axes)
        # Experts that are all here stay where they lie, so that only the chosen ones are read.
        is_in_place = own is shard and (self._model.platform.expert_kernel == LOOP or is_expert_matrix(path))
        return stack.within(row) if "expert" in spec.axes and is_in_place else own

    def _layer(self, weights: Params, stream: Stream, context: Context, mix: CachingMix) -> tuple[Stream, Any]:
        pools = []

        def mix_and_note(*inputs: Any, **by_head: Any) -> jax.Array:
            output, pool = mix(*inputs, **by_head)
            pools.append(pool)
            return output

        return self._model.layer(weights, stream, dataclasses.replace(context, mix=mix_and_note)), pools[0]
