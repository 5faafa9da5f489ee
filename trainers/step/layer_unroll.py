"""The layers written out one by one, with weights gathered a layer ahead and gradients reduced a layer behind.

Barriers cut the program into one stage a layer. Within a stage the scheduler runs the neighbours' collectives beside
the layer's products. Without them it could gather all weights at the start, or keep them for the backward pass.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.lax import optimization_barrier

from configs.schema import Recompute
from models.decoder import Params
from models.layers.block import Stream
from models.stacks import add_at
from trainers.step.layer_loop import Backward, LayerFunction, Layers, in_context, recomputing, separate


def unroll_layers(
    layer: LayerFunction,
    gather: Callable[[Params], Params],
    layers: Layers,
    stream: Stream,
    recompute: Recompute,
) -> tuple[Stream, Backward]:
    """`gather` turns this device's shards of one layer into the weights that `layer` takes."""
    stacks, contexts, depth = layers.stacks, layers.contexts, len(layers.contexts)
    needed = range(layers.lowest, depth)
    is_recomputed = [recompute != "none" or context.kind.is_always_recomputed for context in contexts]
    functions = layer, recomputing(layer, recompute)

    def layer_of(stacks: Params, index: int) -> Params:
        return {path: stacks[path][own.index(index)] for path, own in sorted(layers.stored.items()) if index in own}

    def fetch(stacks: Params, index: int) -> Params:
        """The weights that come from other devices. The rest must pass no barrier, so that they are read in place."""
        shards = layer_of(stacks, index)
        return {path: weight for path, weight in gather(shards).items() if weight is not shards[path]}

    kept, fetched = {}, fetch(stacks, 0)
    for index in range(depth):
        stacks, stream, fetched = optimization_barrier((stacks, _row_major(stream), fetched))
        weights = layer_of(stacks, index) | fetched
        layer, context = functions[is_recomputed[index]], contexts[index]
        if index in needed:
            stream, pullback = jax.vjp(functools.partial(in_context, layer, context), weights, stream)
            kept[index] = separate(pullback, (weights, context))
        else:
            stream = layer(weights, stream, context)
        if index + 1 < depth:
            fetched = fetch(stacks, index + 1)

    def add_gradients(totals: Params, index: int, d_weights: Params) -> Params:
        shards = {path: jax.ShapeDtypeStruct(stacks[path].shape[1:], stacks[path].dtype) for path in d_weights}
        (d_shards,) = jax.linear_transpose(gather, shards)(d_weights)
        rows = {path: layers.trained[path].index(index) for path in d_shards}
        return totals | {path: _row_major(add_at(totals[path], row, d_shards[path], 1)) for path, row in rows.items()}

    def backward(d_stream: Stream, totals: Params) -> tuple[Stream, Params]:
        stored, ahead = stacks, fetched
        behind: Params = {}
        for index in reversed(needed):
            activations, rebuild = kept[index]
            stage = stored, _row_major(d_stream), totals, ahead, behind
            if not is_recomputed[index]:
                stage = optimization_barrier(stage)
            else:  # what comes through a barrier is new to the compiler, so it does compute the rest again
                stage, activations = optimization_barrier((stage, activations))
            stored, d_stream, totals, ahead, behind = stage
            totals = add_gradients(totals, index + 1, behind)
            inputs = layer_of(stored, index) | ahead, contexts[index]
            d_weights, d_stream = rebuild(activations, inputs)(d_stream)
            trained = {path: d_weights[path] for path in totals if index in layers.trained[path]}
            behind = {path: gradient for path, gradient in trained.items() if path in ahead}
            totals = add_gradients(totals, index, {path: trained[path] for path in trained if path not in behind})
            if index - 1 in needed:
                ahead = fetch(stored, index - 1)
        d_stream, totals, behind = optimization_barrier((d_stream, totals, behind))
        return d_stream, add_gradients(totals, needed.start, behind)

    return _row_major(stream), backward


def _row_major(arrays: Any) -> Any:
    """XLA would lay an array out to suit one product or collective, and copy it for every other use."""
    return jax.tree.map(lambda array: with_layout_constraint(array, Layout(tuple(range(array.ndim)))), arrays)
