"""The decoder's forward pass on one device, noting what each layer adds to its cache."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from models.decoder import Decoder, Params
from models.layers.base import Context, Stream
from models.sampling.caches import Cache, cache_rows
from models.stacks import Stack, periodic_blocks, stack_rows
from models.token_layout import CachingMix, TokenLayout
from sharding.collectives import gather_own_part

Mixing = Callable[[Context, Any, Cache], CachingMix]
"""Gives a layer's kernel from its context, its index in its cache, and the recurrent states."""


class CachingPass:
    def __init__(
        self, model: Decoder, shards: Params, specs: Mapping[str, PartitionSpec], top: Params, unroll: bool
    ) -> None:
        """`top` holds the parameters outside the layers, unsharded."""
        self._model, self._specs, self._top, self._unroll = model, specs, top, unroll
        self._stacks = {path: Stack.of(model.platform, shards[path]) for path in model.architecture.stacks}

    def __call__(
        self, tokens: jax.Array, layout: TokenLayout, mixing: Mixing, states: Cache
    ) -> tuple[jax.Array, Cache]:
        """Returns the final hidden states and the new cache entries. Recurrent `states` are updated in place."""
        model = self._model
        contexts, (stream, inputs) = model.contexts(layout), model.begin(self._top, model.look_up(self._top, tokens))

        def period(layers: np.ndarray, carry: tuple[Stream, Cache], places: tuple) -> tuple[tuple, Cache]:
            (stream, states), news = carry, dict[str, list]()
            for layer, rows, row in zip(layers, *places, strict=True):
                mixer, mix = contexts[layer].kind.mixer, mixing(contexts[layer], row, states)
                weights = {
                    path: inputs[path][at] if path in inputs else self._weight(path, at) for path, at in rows.items()
                }
                stream, new = self._layer(weights, stream, contexts[layer], mix)
                if mixer.name in states:
                    put = functools.partial(jax.lax.dynamic_update_index_in_dim, index=row, axis=0)
                    states = states | {mixer.name: jax.tree.map(put, states[mixer.name], new)}
                elif mixer.has_cache:
                    news.setdefault(mixer.name, []).append(new)
            return (stream, states), {name: _joined(jnp.stack, own) for name, own in news.items()}

        carry, parts = (stream, states), list[Cache]()
        for block in periodic_blocks(model.architecture.layers):
            apply = functools.partial(period, block[0])
            places = stack_rows(model.stacks, block), list(cache_rows(model.architecture)[block.T])
            if self._unroll:
                for turn in range(len(block)):
                    carry, news = apply(carry, jax.tree.map(lambda rows, turn=turn: int(rows[turn]), places))
                    parts.append(news)
            else:
                carry, news = jax.lax.scan(apply, carry, places)
                parts.append(jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), news))
        names = sorted({name for part in parts for name in part})
        news = {name: _joined(jnp.concatenate, [part[name] for part in parts if name in part]) for name in names}
        return model.final_norm(self._top, carry[0].hidden), news | carry[1]

    def _weight(self, path: str, row: Any) -> Any:
        spec, stack = self._model.architecture.parameters[path], self._stacks[path]
        own = gather_own_part(shard := stack[row], self._specs[path][1:], spec.shared_axes)
        # Experts that are all here stay where they lie, so that only the chosen ones are read.
        return stack.within(row) if "expert" in spec.axes and own is shard else own

    def _layer(
        self, weights: Params, stream: Stream, context: Context, mix: Callable[..., tuple]
    ) -> tuple[Stream, Any]:
        noted = []

        def mix_and_note(*inputs: Any) -> jax.Array:
            output, new = mix(*inputs)
            noted.append(new)
            return output

        return self._model.layer(weights, stream, dataclasses.replace(context, mix=mix_and_note)), noted[0]


def _joined(join: Callable[..., jax.Array], trees: list) -> Any:
    return jax.tree.map(lambda *arrays: join(arrays), *trees)
