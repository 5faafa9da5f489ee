"""The scan over the layers and its backward pass, which adds each layer's gradients to the update's totals in place.

Autodiff of a plain scan would build a second copy of all gradients for every micro-batch, and would differentiate
every layer of a stack even where only some are trained.
"""

import functools
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from configs.schema import Recompute
from models.llama import Context, Params
from models.stacks import Stack, add_at
from sharding.platforms import Platform
from trainers.step.layer_loop import Backward, LayerFunction, recomputing, separate
from trainers.step.selection import Selection


def scan_layers(
    layer: LayerFunction,
    stacks: Params,
    hidden: jax.Array,
    context: Context,
    selection: Selection,
    recompute: Recompute,
    platform: Platform,
) -> tuple[jax.Array, Backward]:
    """`layer` takes this device's shards, and gathers them itself."""
    layer = recomputing(layer, recompute)
    depth = len(next(iter(stacks.values())))
    stored = {path: Stack.of(platform, stack) for path, stack in stacks.items()}
    rebuilders = []  # tracing `forward` leaves here how to turn its results back into a pullback

    def weights_of(index: jax.Array) -> Params:
        return {path: stack[index] for path, stack in stored.items()}

    def forward(hidden: jax.Array, index: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        weights = weights_of(index)
        hidden, pullback = jax.vjp(lambda weights, hidden: layer(weights, hidden, context), weights, hidden)
        activations, rebuild = separate(pullback, (weights, context))
        rebuilders.append(rebuild)
        return hidden, list(map(platform.as_bits, activations))

    def forward_only(hidden: jax.Array, index: jax.Array) -> tuple[jax.Array, None]:
        return layer(weights_of(index), hidden, context), None

    lowest = selection.lowest_layer(depth)
    if lowest > 0:
        hidden, _ = jax.lax.scan(forward_only, hidden, jnp.arange(lowest))
    output, activations = jax.lax.scan(forward, hidden, jnp.arange(lowest, depth)) if lowest < depth else (hidden, [])

    def backward_step(row_offsets: dict[str, int], carry: tuple, index: jax.Array) -> tuple[tuple, None]:
        d_hidden, totals = carry
        kept = [Stack.of(platform, stack)[index - lowest] for stack in activations]
        d_weights, d_hidden = rebuilders[-1](kept, (weights_of(index), context))(d_hidden)
        added = {path: add_at(totals[path], index - skip, d_weights[path], 1) for path, skip in row_offsets.items()}
        return (d_hidden, totals | added), None

    def backward(d_hidden: jax.Array, totals: Params) -> tuple[jax.Array, Params]:
        # One loop for each run of layers that train the same parameters. The compiler drops the unused gradients.
        for layers, row_offsets in reversed(list(_uniform_runs(selection, list(totals), depth))):
            step = functools.partial(backward_step, row_offsets)
            (d_hidden, totals), _ = jax.lax.scan(step, (d_hidden, totals), jnp.array(layers), reverse=True)
        return d_hidden, totals

    return output, backward


def _uniform_runs(selection: Selection, paths: list[str], depth: int) -> Iterator[tuple[list[int], dict[str, int]]]:
    """Consecutive layers that train the same stacks, and for each of those how many frozen layers lie below."""
    trained = {path: selection.trained_layers(path, depth) for path in paths}
    needed = range(selection.lowest_layer(depth), depth)
    for own, run in itertools.groupby(needed, lambda layer: [path for path in paths if layer in trained[path]]):
        layers = list(run)
        yield layers, {path: layers[0] - trained[path].index(layers[0]) for path in own}
