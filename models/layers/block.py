"""What every part of a layer is made of: projections and norms, on the weights that it is given."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from models.dropout import drop
from models.matmul import project, project_quantized
from models.parameters import LORA_A, LORA_B
from models.quantization import CODES, SCALES
from models.rope import Rotation
from sharding.platforms import Platform

if TYPE_CHECKING:
    from models.architecture import Architecture


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Context:
    """What follows from the tokens' layout, and is the same in every layer of one kind."""

    kind: Any = field(metadata={"static": True})
    """A `LayerKind`."""
    mix: Callable[..., jax.Array]
    """The one place where tokens meet: attention, or the delta rule."""
    rotation: Rotation | None
    segments: jax.Array
    """`[batch, length]`, of the hidden states' tokens."""


class Routing(NamedTuple):
    """What the routers have done so far."""

    loads: jax.Array
    """`[layers with experts, experts]`: the tokens that chose each. Every such layer pushes its row in from the end."""
    imbalance: jax.Array
    """The balancing loss, summed over the tokens."""


class Stream(NamedTuple):
    """What a layer hands to the next."""

    hidden: jax.Array
    """`[batch, length, hidden]`"""
    shared: dict[str, tuple[jax.Array, jax.Array]]
    """Keys and values that later layers use as their own, by the name of their attention."""
    routing: Routing | None = None


class BlockEdges(NamedTuple):
    """Applied to the input and the output of attention and of the MLP, where devices share those blocks."""

    enter: Callable[[jax.Array], jax.Array] = lambda hidden: hidden
    leave: Callable[[jax.Array], jax.Array] = lambda hidden: hidden
    axis: str | None = None
    """Of the mesh, along which they share them."""
    expert_axis: str | None = None
    sequence_axis: str | None = None
    """The mesh's axes along which devices share the experts, and the tokens of a row."""

    @property
    def parts(self) -> int:
        return jax.lax.axis_size(self.axis) if self.axis else 1


class Setting(NamedTuple):
    architecture: "Architecture"
    platform: Platform
    edges: BlockEdges
    dropout_keys: jax.Array | None = None
    """One layer's, `[batch, length]` as attention and the MLP see the tokens. Without them nothing is dropped."""
    keeps_mlp: bool = False
    """Whether a backward pass will keep the MLP's inner features. The experts' loop then has to store them."""


class Block(nn.Module):
    """It takes its sizes from its weights, which may be a device's share. The architecture's table creates them."""

    setting: Setting

    @nn.nowrap
    def weights(self, name: str) -> Any:
        return self.get_variable("params", name)

    @nn.nowrap
    def linear(self, name: str, inputs: jax.Array) -> jax.Array:
        weights, rows = self.weights(name), inputs.reshape(-1, inputs.shape[-1])
        with jax.named_scope(name):
            outputs = self.apply_projection(name, weights, rows, self.setting.dropout_keys)
        # Named, so that training can choose to keep it for the backward pass or to compute it again.
        return checkpoint_name(outputs, name).reshape(*inputs.shape[:-1], -1)

    @nn.nowrap
    def apply_projection(self, name: str, weights: Any, rows: jax.Array, keys: jax.Array | None) -> jax.Array:
        """`[tokens, in]` -> `[tokens, out]`, by the `weights` of one projection, with a dropout key for each token."""
        architecture, platform = self.setting.architecture, self.setting.platform

        def times(rows: jax.Array, matrix: jax.Array) -> jax.Array:
            return project(platform, rows, matrix.astype(rows.dtype))

        def dropped_times(rows: jax.Array, matrix: jax.Array, keys: jax.Array) -> jax.Array:
            module, axis = "/".join(("layers", *self.path, name)), self.setting.edges.axis
            is_share = axis and architecture.parameters[f"{module}/{LORA_A}"].tensor_axis is not None
            first = jax.lax.axis_index(axis) * rows.shape[-1] if is_share else 0
            return times(drop(rows, keys.reshape(-1), architecture.adapter_dropout, module, first), matrix)

        if CODES in weights:
            outputs = project_quantized(platform, rows, weights[CODES], weights[SCALES])
        else:
            outputs = times(rows, weights["kernel"])
        if LORA_A in weights and (adapter := architecture.adapter(name.rpartition("/")[2])):
            if keys is None:
                narrow = times(rows, weights[LORA_A])
            else:  # the backward pass draws the mask again, or each adapter would keep a copy of its inputs
                narrow = jax.checkpoint(dropped_times, prevent_cse=False)(rows, weights[LORA_A], keys)
            outputs += times(narrow * adapter.scale, weights[LORA_B])
        if "bias" in weights:
            outputs = (outputs + weights["bias"].astype(jnp.float32)).astype(rows.dtype)
        return outputs

    @nn.nowrap
    def norm(self, name: str | None, inputs: jax.Array, axis: str | None = None) -> jax.Array:
        """With no name there is no norm."""
        if name is None:
            return inputs
        return self.setting.architecture.normalise(inputs, self.weights(name)["scale"], axis)


def rms_norm(inputs: jax.Array, scale: Any, epsilon: float, axis: str | None = None) -> jax.Array:
    """In float32. The devices along the mesh's `axis` each hold a share of the features."""
    wide = inputs.astype(jnp.float32)
    mean_square = jnp.square(wide).mean(axis=-1, keepdims=True)
    if axis:
        mean_square = jax.lax.pmean(mean_square, axis)
    return (wide * (jax.lax.rsqrt(mean_square + epsilon) * scale)).astype(inputs.dtype)
