"""The scan over the layers and its backward pass, which adds each layer's gradients to the update's totals in place.

Autodiff of a plain scan would build a second copy of all gradients for every micro-batch, and would differentiate
every layer of a stack even where only some are trained.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from configs.schema import Recompute
from models.attention.layout import ATTENTION_RESIDUALS
from models.llama import Context, Params
from models.stacks import Stack, add_at
from sharding.cpu import as_bits
from trainers.step.selection import Selection

LayerFunction = Callable[[Params, jax.Array, Context], jax.Array]
"""One layer's weights, its input and the context -> its output."""

# What a layer keeps for the backward pass, beside its input. Elementwise results and gathered weights never are.
_ATTENTION = ("self_attn", ATTENTION_RESIDUALS)
_KEPT: dict[Recompute, tuple[str, ...]] = {
    "none": (*_ATTENTION, "gate_proj", "up_proj"),
    "mlp": _ATTENTION,
    "layer": (),
}


def scan_layers(
    layer: LayerFunction,
    stacks: Params,
    hidden: jax.Array,
    context: Context,
    selection: Selection,
    recompute: Recompute,
) -> tuple[jax.Array, Callable[[jax.Array, Params], tuple[jax.Array, Params]]]:
    """The last layer's output, and `backward(its gradient, totals) -> (the input's gradient, new totals)`.

    `totals` holds a float32 `[1, trainable layers, …]` for each trainable stack.
    """
    policy = jax.checkpoint_policies.save_only_these_names(*_KEPT[recompute])
    layer = jax.checkpoint(layer, policy=policy, prevent_cse=False)
    depth = len(next(iter(stacks.values())))
    stored = {path: Stack.of(stack) for path, stack in stacks.items()}
    rebuilders = []  # tracing `forward` leaves here how to turn its results back into a pullback

    def weights_of(index: jax.Array) -> Params:
        return {path: stack[index] for path, stack in stored.items()}

    def forward(hidden: jax.Array, index: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        weights = weights_of(index)
        hidden, pullback = jax.vjp(lambda weights, hidden: layer(weights, hidden, context), weights, hidden)
        activations, rebuild = _separate(pullback, (weights, context))
        rebuilders.append(rebuild)
        return hidden, activations

    output, activations = jax.lax.scan(forward, hidden, jnp.arange(depth))

    def backward_step(row_offsets: dict[str, int], carry: tuple, index: jax.Array) -> tuple[tuple, None]:
        d_hidden, totals = carry
        kept = [Stack.of(stack)[index] for stack in activations]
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


def _separate(pullback: Any, inputs: Any) -> tuple[list[jax.Array], Callable[[list[jax.Array], Any], Any]]:
    """A pullback's arrays other than `inputs`, which need no second copy, and a function that reassembles it."""
    leaves, structure = jax.tree.flatten(pullback)
    known = {id(array): number for number, array in enumerate(jax.tree.leaves(inputs))}
    sources = [(known.get(id(leaf)), leaf.dtype) for leaf in leaves]

    def rebuild(activations: list[jax.Array], inputs: Any) -> Any:
        rest, given = iter(activations), jax.tree.leaves(inputs)
        arrays = (next(rest).view(dtype) if source is None else given[source] for source, dtype in sources)
        return jax.tree.unflatten(structure, arrays)

    return [as_bits(leaf) for leaf in leaves if id(leaf) not in known], rebuild


def _uniform_runs(selection: Selection, paths: list[str], depth: int) -> Iterator[tuple[list[int], dict[str, int]]]:
    """Consecutive layers that train the same stacks, and for each of those how many frozen layers lie below."""
    trained = {path: list(selection.layers[path] or range(depth)) for path in paths}
    needed = range(selection.lowest_layer(depth), depth)
    for own, run in itertools.groupby(needed, lambda layer: [path for path in paths if layer in trained[path]]):
        layers = list(run)
        yield layers, {path: layers[0] - trained[path].index(layers[0]) for path in own}
