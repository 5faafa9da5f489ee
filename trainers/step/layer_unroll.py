"""The layers written out one by one, with weights gathered a layer ahead and gradients reduced a layer behind.

Barriers cut the program into one stage a layer. Within a stage the scheduler runs the neighbours' collectives beside
the layer's products. Without them it could gather all weights at the start, or keep them for the backward pass.
"""

import functools
from collections.abc import Callable, Sequence

import jax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.lax import optimization_barrier

from configs.schema import Recompute
from models.decoder import Context, Params
from models.stacks import add_at
from trainers.step.layer_loop import Backward, LayerFunction, in_context, recomputing, separate
from trainers.step.selection import Selection


def unroll_layers(
    layer: LayerFunction,
    gather: Callable[[Params], Params],
    stacks: Params,
    hidden: jax.Array,
    contexts: Sequence[Context],
    selection: Selection,
    recompute: Recompute,
) -> tuple[jax.Array, Backward]:
    """`gather` turns this device's shards of one layer into the weights that `layer` takes."""
    depth = len(next(iter(stacks.values())))
    needed = range(selection.lowest_layer(depth), depth)
    layer = layer if recompute == "none" else recomputing(layer, recompute)

    def fetch(stacks: Params, index: int) -> Params:
        """The weights that come from other devices. The rest must pass no barrier, so that they are read in place."""
        shards = _layer_of(stacks, index)
        return {path: weight for path, weight in gather(shards).items() if weight is not shards[path]}

    kept, fetched = {}, fetch(stacks, 0)
    for index in range(depth):
        stacks, hidden, fetched = optimization_barrier((stacks, _row_major(hidden), fetched))
        weights = _layer_of(stacks, index) | fetched
        context = contexts[index % len(contexts)]
        if index in needed:
            hidden, pullback = jax.vjp(functools.partial(in_context, layer, context), weights, hidden)
            kept[index] = separate(pullback, (weights, context))
        else:
            hidden = layer(weights, hidden, context)
        if index + 1 < depth:
            fetched = fetch(stacks, index + 1)

    def add_gradients(totals: Params, index: int, d_weights: Params) -> Params:
        shards = {path: jax.ShapeDtypeStruct(stacks[path].shape[1:], stacks[path].dtype) for path in d_weights}
        (d_shards,) = jax.linear_transpose(gather, shards)(d_weights)
        rows = {path: selection.trained_layers(path, depth).index(index) for path in d_shards}
        return totals | {path: _row_major(add_at(totals[path], row, d_shards[path], 1)) for path, row in rows.items()}

    def backward(d_hidden: jax.Array, totals: Params) -> tuple[jax.Array, Params]:
        stored, ahead = stacks, fetched
        behind: Params = {}
        for index in reversed(needed):
            activations, rebuild = kept[index]
            stage = stored, _row_major(d_hidden), totals, ahead, behind
            if recompute == "none":
                stage = optimization_barrier(stage)
            else:  # what comes through a barrier is new to the compiler, so it does compute the rest again
                stage, activations = optimization_barrier((stage, activations))
            stored, d_hidden, totals, ahead, behind = stage
            totals = add_gradients(totals, index + 1, behind)
            inputs = _layer_of(stored, index) | ahead, contexts[index % len(contexts)]
            d_weights, d_hidden = rebuild(activations, inputs)(d_hidden)
            trained = {path: d_weights[path] for path in totals if index in selection.trained_layers(path, depth)}
            behind = {path: gradient for path, gradient in trained.items() if path in ahead}
            totals = add_gradients(totals, index, {path: trained[path] for path in trained if path not in behind})
            if index - 1 in needed:
                ahead = fetch(stored, index - 1)
        d_hidden, totals, behind = optimization_barrier((d_hidden, totals, behind))
        return d_hidden, add_gradients(totals, needed.start, behind)

    return _row_major(hidden), backward


def _layer_of(stacks: Params, index: int) -> Params:
    return {path: stack[index] for path, stack in stacks.items()}


def _row_major(array: jax.Array) -> jax.Array:
    """XLA would lay an array out to suit one product or collective, and copy it for every other use."""
    return with_layout_constraint(array, Layout(tuple(range(array.ndim))))
