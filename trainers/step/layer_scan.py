"""The scan over the layers and its backward pass, which adds each layer's gradients to the update's totals in place.

Autodiff of a plain scan would build a second copy of all gradients for every micro-batch, and would differentiate
every layer of a stack even where only some are trained. Each turn of a loop takes one period of the layers' pattern.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from configs.schema import Recompute
from models.decoder import Context, Params
from models.stacks import Stack, add_at, in_periods
from sharding.platforms import Platform
from trainers.step.layer_loop import Backward, LayerFunction, in_context, recomputing, separate
from trainers.step.selection import Selection


def scan_layers(
    layer: LayerFunction,
    stacks: Params,
    hidden: jax.Array,
    contexts: Sequence[Context],
    selection: Selection,
    recompute: Recompute,
    platform: Platform,
) -> tuple[jax.Array, Backward]:
    """`layer` takes this device's shards, and gathers them itself."""
    layer, depth = recomputing(layer, recompute), len(next(iter(stacks.values())))
    stored = {path: Stack.of(platform, stack) for path, stack in stacks.items()}
    lowest = selection.lowest_layer(depth)
    rebuilders = {}  # tracing `forward` leaves here how to turn its results back into each kind's pullback

    def weights_of(index: jax.Array) -> Params:
        return {path: stack[index] for path, stack in stored.items()}

    def forward_only(kinds: list[int], hidden: jax.Array, indices: jax.Array) -> tuple[jax.Array, None]:
        for kind, index in zip(kinds, indices, strict=True):
            hidden = layer(weights_of(index), hidden, contexts[kind])
        return hidden, None

    def forward(kinds: list[int], hidden: jax.Array, indices: jax.Array) -> tuple[jax.Array, list]:
        kept = []
        for kind, index in zip(kinds, indices, strict=True):
            weights, context = weights_of(index), contexts[kind]
            hidden, pullback = jax.vjp(functools.partial(in_context, layer, context), weights, hidden)
            activations, rebuilders[kind] = separate(pullback, (weights, context))
            kept.append(list(map(platform.as_bits, activations)))
        return hidden, kept

    def kinds_in(block: np.ndarray) -> list[int]:
        return (block[0] % len(contexts)).tolist()

    for block in in_periods(range(lowest), len(contexts)):
        hidden, _ = jax.lax.scan(functools.partial(forward_only, kinds_in(block)), hidden, block)
    blocks = []
    for block in in_periods(range(lowest, depth), len(contexts)):
        hidden, activations = jax.lax.scan(functools.partial(forward, kinds_in(block)), hidden, block)
        blocks.append((block, activations))

    def backward_step(kinds: list[int], activations: list, carry: tuple, period: tuple) -> tuple[tuple, None]:
        (d_hidden, totals), (turn, indices, rows) = carry, period
        for slot, kind in reversed(list(enumerate(kinds))):
            kept = [Stack.of(platform, stack)[turn] for stack in activations[slot]]
            d_weights, d_hidden = rebuilders[kind](kept, (weights_of(indices[slot]), contexts[kind]))(d_hidden)
            totals = totals | {path: add_at(totals[path], row, d_weights[path], 1) for path, row in rows[slot].items()}
        return (d_hidden, totals), None

    def backward(d_hidden: jax.Array, totals: Params) -> tuple[jax.Array, Params]:
        # One loop for each run of periods that train the same parameters. The compiler drops the unused gradients.
        for block, activations in reversed(blocks):
            step = functools.partial(backward_step, kinds_in(block), activations)
            for periods in reversed(list(_uniform_runs(selection, list(totals), block, depth))):
                (d_hidden, totals), _ = jax.lax.scan(step, (d_hidden, totals), periods, reverse=True)
        return d_hidden, totals

    return hidden, backward


def _uniform_runs(selection: Selection, paths: list[str], block: np.ndarray, depth: int) -> Iterator[tuple[Any, ...]]:
    """Consecutive periods of `block` that train the same stacks: their turns, their layers, and for each layer of a
    period its rows in the totals of those stacks."""
    trained = {path: selection.trained_layers(path, depth) for path in paths}

    def trained_in(turn: int) -> list[list[str]]:
        return [[path for path in paths if layer in trained[path]] for layer in block[turn].tolist()]

    for own, run in itertools.groupby(range(len(block)), trained_in):
        layers = block[turns := np.array(list(run))]
        rows = [
            {path: np.array([trained[path].index(layer) for layer in column.tolist()]) for path in own[slot]}
            for slot, column in enumerate(layers.T)
        ]
        yield turns, layers, rows
