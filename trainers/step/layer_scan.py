"""The scan over the layers and its backward pass, which adds each layer's gradients to the update's totals in place.

Autodiff of a plain scan would build a second copy of all gradients for every micro-batch, and would differentiate
every layer of a stack even where only some are trained. Each turn of a loop takes one period of the layers' pattern.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from configs.schema import Recompute
from models.decoder import Params
from models.layers.block import Stream
from models.stacks import Stack, add_at, in_periods, rows_in
from sharding.platforms import Platform
from trainers.step.layer_loop import Backward, LayerFunction, Layers, in_context, recomputing, separate


def scan_layers(
    layer: LayerFunction, layers: Layers, stream: Stream, recompute: Recompute, platform: Platform
) -> tuple[Stream, Backward]:
    """`layer` takes this device's shards, and gathers them itself. Below, `period` is a block's first one."""
    layer, contexts = recomputing(layer, recompute), layers.contexts
    stored = {path: Stack.of(platform, stack) for path, stack in layers.stacks.items()}
    kinds = [context.kind for context in contexts]
    rebuilders = {}  # tracing `forward` leaves here how to turn its results back into each layer's pullback

    def weights_of(rows: Params) -> Params:
        return {path: stored[path][row] for path, row in rows.items()}

    def forward_only(period: np.ndarray, stream: Stream, rows: list[Params]) -> tuple[Stream, None]:
        for index, own in zip(period, rows, strict=True):
            stream = layer(weights_of(own), stream, contexts[index])
        return stream, None

    def forward(period: np.ndarray, stream: Stream, rows: list[Params]) -> tuple[Stream, list]:
        kept = []
        for index, own in zip(period, rows, strict=True):
            weights, context = weights_of(own), contexts[index]
            stream, pullback = jax.vjp(functools.partial(in_context, layer, context), weights, stream)
            activations, rebuilders[index] = separate(pullback, (weights, context))
            kept.append(list(map(platform.as_bits, activations)))
        return stream, kept

    for block in in_periods(kinds[: layers.lowest]):
        stream, _ = jax.lax.scan(functools.partial(forward_only, block[0]), stream, rows_in(layers.stored, block))
    blocks = []
    for block in in_periods(kinds, layers.lowest):
        stream, activations = jax.lax.scan(functools.partial(forward, block[0]), stream, rows_in(layers.stored, block))
        blocks.append((block, activations))

    def backward_step(period: np.ndarray, activations: list, carry: tuple, places: tuple) -> tuple[tuple, None]:
        (d_stream, totals), (turn, rows, trained) = carry, places
        for slot, index in reversed(list(enumerate(period))):
            kept = [Stack.of(platform, stack)[turn] for stack in activations[slot]]
            d_weights, d_stream = rebuilders[index](kept, (weights_of(rows[slot]), contexts[index]))(d_stream)
            totals = totals | {path: add_at(totals[path], at, d_weights[path], 1) for path, at in trained[slot].items()}
        return (d_stream, totals), None

    def backward(d_stream: Stream, totals: Params) -> tuple[Stream, Params]:
        # One loop for each run of periods that train the same parameters. The compiler drops the unused gradients.
        for block, activations in reversed(blocks):
            step = functools.partial(backward_step, block[0], activations)
            for turns in reversed(list(_uniform_runs(layers.trained, block))):
                places = turns, rows_in(layers.stored, block[turns]), rows_in(layers.trained, block[turns])
                (d_stream, totals), _ = jax.lax.scan(step, (d_stream, totals), places, reverse=True)
        return d_stream, totals

    return stream, backward


def _uniform_runs(trained: Mapping[str, Sequence[int]], block: np.ndarray) -> Iterator[Any]:
    """The turns of consecutive periods of `block` that train the same stacks."""

    def trained_in(turn: int) -> list[list[str]]:
        return [[path for path, layers in trained.items() if layer in layers] for layer in block[turn]]

    return (np.array(list(run)) for _, run in itertools.groupby(range(len(block)), trained_in))
