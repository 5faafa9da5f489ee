"""The loop over the layers with a hand-written backward pass, as a scan or unrolled.

JAX differentiates each layer, and the loop adds its gradients to the update's totals in place. Autodiff of a plain loop
would build a second copy of all gradients for every micro-batch, and would differentiate every layer of a stack even
where only some are trained.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Layout, with_layout_constraint
from jax.lax import optimization_barrier

from configs.schema import Recompute
from models.decoder import Params
from models.dora import NORMS
from models.kernels.attention import ATTENTION_RESIDUALS
from models.kernels.cudnn import is_cudnn_forward
from models.kernels.experts import EXPERT_RESIDUALS
from models.layers.attention import NORM_INPUTS
from models.layers.base import Context, Stream, before_gains
from models.layers.experts import is_expert_matrix
from models.layers.layer import MIXER_OUTPUT, MLP_OUTPUT
from models.stacks import Stack, add_at, is_stack, periodic_blocks, stack_rows
from sharding.platforms import Platform

LayerFunction = Callable[[Params, Stream, Context], Stream]

Backward = Callable[[Stream, Params], tuple[Stream, Params]]
"""Maps the gradient of the last layer's output and the totals to that of the first one's input and new totals.

The totals hold a float32 `[1, trainable layers, …]` for each trainable stack.
"""


class Layers(NamedTuple):
    """The stacked weights and the contexts that a loop runs over."""

    stacks: Params  # this device's shards
    stored: Mapping[str, Sequence[int]]
    """The layers that each stack holds."""
    trained: Mapping[str, Sequence[int]]
    """The layers that each gradient total holds."""
    contexts: Sequence[Context]
    lowest: int
    """The backward pass ends with this layer."""


# A layer keeps these for the backward pass, beside its input, but never elementwise results or gathered weights.
_ATTENTION = (MIXER_OUTPUT, ATTENTION_RESIDUALS, NORMS, *before_gains("q_proj", "k_proj", "v_proj", "o_proj"))
_MLP = ("gate_proj", "up_proj", *before_gains("gate_proj", "up_proj", "down_proj"), EXPERT_RESIDUALS, MLP_OUTPUT)
_KEPT: dict[Recompute, tuple[str, ...]] = {
    "none": (*_ATTENTION, *_MLP, NORM_INPUTS),
    "mlp": _ATTENTION,
    "layer": (NORMS,),
}


def with_recomputation(layer: LayerFunction, recompute: Recompute) -> LayerFunction:
    """Wraps a layer in `jax.checkpoint`. The caller must keep XLA from merging the two forward passes."""
    policies = jax.checkpoint_policies
    policy = policies.save_only_these_names(*_KEPT[recompute])
    if ATTENTION_RESIDUALS in _KEPT[recompute]:
        policy = policies.save_from_both_policies(policy, is_cudnn_forward)
    return jax.checkpoint(layer, policy=policy, prevent_cse=False)


def in_context(layer: LayerFunction, context: Context, weights: Params, stream: Stream) -> Stream:
    """Calls `layer` with the context as the first argument, so that the others can be differentiated."""
    return layer(weights, stream, context)


def split_residuals(pullback: Any, inputs: Any) -> tuple[list[jax.Array], Callable[[list[jax.Array], Any], Any]]:
    """Returns the arrays that a pullback holds beside `inputs`, and a function that rebuilds it from both."""
    leaves, structure = jax.tree.flatten(pullback)
    known = {id(array): number for number, array in enumerate(jax.tree.leaves(inputs))}
    sources = [(known.get(id(leaf)), leaf.dtype) for leaf in leaves]

    def rebuild(activations: list[jax.Array], inputs: Any) -> Any:
        rest, given = iter(activations), jax.tree.leaves(inputs)
        arrays = (next(rest).view(dtype) if source is None else given[source] for source, dtype in sources)
        return jax.tree.unflatten(structure, arrays)

    return [leaf for leaf in leaves if id(leaf) not in known], rebuild


def scan_layers(
    layer: LayerFunction, layers: Layers, stream: Stream, recompute: Recompute, platform: Platform
) -> tuple[Stream, Backward]:
    """Scans over the layers, one period of their pattern per step. `layer` gathers its own weights."""
    layer, contexts = with_recomputation(layer, recompute), layers.contexts
    stored = {path: Stack.of(platform, stack) for path, stack in layers.stacks.items()}
    kinds = [context.kind for context in contexts]
    rebuilders = {}  # Tracing `forward` fills in the functions that rebuild each layer's pullback.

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
            activations, rebuilders[index] = split_residuals(pullback, (weights, context))
            kept.append(list(map(platform.as_bits, activations)))
        return stream, kept

    for block in periodic_blocks(kinds[: layers.lowest]):
        stream, _ = jax.lax.scan(functools.partial(forward_only, block[0]), stream, stack_rows(layers.stored, block))
    blocks = []
    for block in periodic_blocks(kinds, layers.lowest):
        stream, activations = jax.lax.scan(
            functools.partial(forward, block[0]), stream, stack_rows(layers.stored, block)
        )
        blocks.append((block, activations))

    def backward_step(period: np.ndarray, activations: list, carry: tuple, places: tuple) -> tuple[tuple, None]:
        (d_stream, totals), (turn, rows, trained) = carry, places
        for slot, index in reversed(list(enumerate(period))):
            kept = [Stack.of(platform, stack)[turn] for stack in activations[slot]]
            d_weights, d_stream = rebuilders[index](kept, (weights_of(rows[slot]), contexts[index]))(d_stream)
            totals = totals | {path: add_at(totals[path], at, d_weights[path], 1) for path, at in trained[slot].items()}
        return (d_stream, totals), None

    def backward(d_stream: Stream, totals: Params) -> tuple[Stream, Params]:
        # Each run of periods that train the same parameters gets a loop. The compiler drops the unused gradients.
        for block, activations in reversed(blocks):
            step = functools.partial(backward_step, block[0], activations)
            for turns in reversed(list(_uniform_runs(layers.trained, block))):
                places = turns, stack_rows(layers.stored, block[turns]), stack_rows(layers.trained, block[turns])
                (d_stream, totals), _ = jax.lax.scan(step, (d_stream, totals), places, reverse=True)
        return d_stream, totals

    return stream, backward


def _uniform_runs(trained: Mapping[str, Sequence[int]], block: np.ndarray) -> Iterator[Any]:
    """Yields the indices of each run of consecutive periods in `block` that train the same stacks."""

    def trained_in(turn: int) -> list[list[str]]:
        return [[path for path, layers in trained.items() if layer in layers] for layer in block[turn]]

    return (np.array(list(run)) for _, run in itertools.groupby(range(len(block)), trained_in))


def unroll_layers(
    layer: LayerFunction,
    gather: Callable[[Params], Params],
    layers: Layers,
    stream: Stream,
    recompute: Recompute,
) -> tuple[Stream, Backward]:
    """Unrolls the layers, with weights gathered one layer ahead and gradients reduced one layer behind.

    `gather` turns this device's shards of a layer into its weights. Barriers cut the program into one stage per layer,
    in which the scheduler overlaps the neighbours' collectives with the layer's products. Without them it could gather
    all weights at the start, or keep them for the backward pass.
    """
    stacks, contexts, depth = layers.stacks, layers.contexts, len(layers.contexts)
    needed = range(layers.lowest, depth)
    is_recomputed = [recompute != "none" or context.kind.is_always_recomputed for context in contexts]
    functions = layer, with_recomputation(layer, recompute)

    def layer_of(stacks: Params, index: int) -> Params:
        return {path: stacks[path][own.index(index)] for path, own in sorted(layers.stored.items()) if index in own}

    def fetch(stacks: Params, index: int) -> Params:
        """Returns the weights that come from other devices. The rest skip the barriers, to be read in place."""
        shards = layer_of(stacks, index)
        return {path: weight for path, weight in gather(shards).items() if weight is not shards[path]}

    def weights_of(stacks: Params, index: int, fetched: Params, totals: Params) -> dict[str, Any]:
        """Experts stay in their stacks, and their gradients go straight into the totals: a slice would be a copy."""
        weights: dict[str, Any] = layer_of(stacks, index)
        for path in [path for path in weights if is_expert_matrix(path) and path not in fetched]:
            weights[path] = _entry(stacks[path], layers.stored[path].index(index))
            if index in layers.trained.get(path, ()):
                total = _entry(jax.lax.collapse(totals[path], 0, 2), layers.trained[path].index(index))
                weights[path] = dataclasses.replace(weights[path], total=total)
        return weights | fetched

    # The forward pass reads no totals, and each pullback is rebuilt with the real ones.
    stand_ins = {
        path: jnp.zeros((1, len(own), *stacks[path].shape[1:]))
        for path, own in layers.trained.items()
        if is_expert_matrix(path)
    }
    kept, fetched = {}, fetch(stacks, 0)
    for index in range(depth):
        stacks, stream, fetched = optimization_barrier((stacks, _row_major(stream), fetched))
        weights = weights_of(stacks, index, fetched, stand_ins)
        layer, context = functions[is_recomputed[index]], contexts[index]
        if index in needed:
            stream, pullback = jax.vjp(functools.partial(in_context, layer, context), weights, stream)
            kept[index] = split_residuals(pullback, (weights, context))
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
            else:  # The compiler cannot see through the barrier, so it really recomputes the rest.
                stage, activations = optimization_barrier((stage, activations))
            stored, d_stream, totals, ahead, behind = stage
            totals = add_gradients(totals, index + 1, behind)
            inputs = weights_of(stored, index, ahead, totals), contexts[index]
            d_weights, d_stream = rebuild(activations, inputs)(d_stream)
            trained = {path: d_weights[path] for path in totals if index in layers.trained[path]}
            for path in [path for path in trained if is_stack(trained[path])]:
                totals = totals | {path: trained.pop(path).total.bits.reshape(totals[path].shape)}
            behind = {path: gradient for path, gradient in trained.items() if path in ahead}
            totals = add_gradients(totals, index, {path: trained[path] for path in trained if path not in behind})
            if index - 1 in needed:
                ahead = fetch(stored, index - 1)
        d_stream, totals, behind = optimization_barrier((d_stream, totals, behind))
        return d_stream, add_gradients(totals, needed.start, behind)

    return _row_major(stream), backward


def _entry(stack: jax.Array, index: int) -> Stack:
    """The index is an array, so that all layers share one trace and one compiled kernel."""
    return Stack(stack, stack.dtype).within(jnp.int32(index))


def _row_major(arrays: Any) -> Any:
    """Fixes the memory layout. XLA would pick one to suit a single product, and copy the array for other uses."""
    return jax.tree.map(lambda array: with_layout_constraint(array, Layout(tuple(range(array.ndim)))), arrays)
