"""What the two loops over the layers, the scan and the unrolled one, have in common."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from configs.schema import Recompute
from models.attention.cudnn import is_cudnn_forward
from models.attention.layout import ATTENTION_RESIDUALS
from models.decoder import Params
from models.layers.attention import NORM_INPUTS
from models.layers.block import Context, Stream
from models.layers.dispatch import EXPERT_RESIDUALS
from models.layers.layer import MIXER_OUTPUT, MLP_OUTPUT

LayerFunction = Callable[[Params, Stream, Context], Stream]
"""One layer's weights, its input and the context -> its output."""

Backward = Callable[[Stream, Params], tuple[Stream, Params]]
"""The gradient of the last layer's output, and the totals -> that of the first one's input, and the new totals.

The totals hold a float32 `[1, trainable layers, …]` for each trainable stack.
"""


class Layers(NamedTuple):
    """What a loop runs over."""

    stacks: Params
    """This device's shards."""
    stored: Mapping[str, Sequence[int]]
    """The layers that each stack holds."""
    trained: Mapping[str, Sequence[int]]
    """The layers that each total holds."""
    contexts: Sequence[Context]
    """Of each layer."""
    lowest: int
    """The backward pass ends with this layer."""


# What a layer keeps for the backward pass, beside its input. Elementwise results and gathered weights never are.
_ATTENTION = (MIXER_OUTPUT, ATTENTION_RESIDUALS)
_KEPT: dict[Recompute, tuple[str, ...]] = {
    "none": (*_ATTENTION, "gate_proj", "up_proj", EXPERT_RESIDUALS, MLP_OUTPUT, NORM_INPUTS),
    "mlp": _ATTENTION,
    "layer": (),
}


def recomputing(layer: LayerFunction, recompute: Recompute) -> LayerFunction:
    """The caller must keep the compiler from merging the second forward pass with the first."""
    policies = jax.checkpoint_policies
    policy = policies.save_only_these_names(*_KEPT[recompute])
    if ATTENTION_RESIDUALS in _KEPT[recompute]:
        policy = policies.save_from_both_policies(policy, is_cudnn_forward)
    return jax.checkpoint(layer, policy=policy, prevent_cse=False)


def in_context(layer: LayerFunction, context: Context, weights: Params, stream: Stream) -> Stream:
    """With the context first, so that the rest can be differentiated."""
    return layer(weights, stream, context)


def separate(pullback: Any, inputs: Any) -> tuple[list[jax.Array], Callable[[list[jax.Array], Any], Any]]:
    """A pullback's arrays other than `inputs`, which need no second copy, and a function that reassembles it."""
    leaves, structure = jax.tree.flatten(pullback)
    known = {id(array): number for number, array in enumerate(jax.tree.leaves(inputs))}
    sources = [(known.get(id(leaf)), leaf.dtype) for leaf in leaves]

    def rebuild(activations: list[jax.Array], inputs: Any) -> Any:
        rest, given = iter(activations), jax.tree.leaves(inputs)
        arrays = (next(rest).view(dtype) if source is None else given[source] for source, dtype in sources)
        return jax.tree.unflatten(structure, arrays)

    return [leaf for leaf in leaves if id(leaf) not in known], rebuild
