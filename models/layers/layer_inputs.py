"""Per-layer embeddings: each token has a small input of its own for every layer, which is gated in after the MLP."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from models.layers.block import Block, Setting
from models.layers.mlp import Activation, gated
from models.matmul import project
from models.parameters import ParameterSpec, Table, norm, projection

LAYER_INPUT = "layers/input"
"""The inputs of all layers, `[layers, batch, length, width]`, travel under this path as if they were weights."""
_TABLE, _PROJECTION, _NORM = (
    "embed_tokens_per_layer/embedding",
    "per_layer_model_projection",
    "per_layer_projection_norm",
)


@dataclass(frozen=True)
class LayerInputSpec:
    vocab_size: int
    width: int
    activation: Activation

    def model_parameters(self, hidden: int, layers: int) -> Table:
        table = ParameterSpec.of("embedding", "normal", vocabulary=self.vocab_size, inputs=layers * self.width)
        return (
            {_TABLE: table}
            | projection(_PROJECTION, hidden=hidden, inputs=layers * self.width)
            | norm(_NORM, input=self.width)
        )

    def layer_parameters(self, hidden: int) -> Table:
        return (
            projection("per_layer_input_gate", hidden=hidden, input=self.width)
            | projection("per_layer_projection", input=self.width, hidden=hidden)
            | norm("post_per_layer_input_norm", hidden=hidden)
        )

    def inputs(
        self, setting: Setting, params: Mapping[str, jax.Array], rows: Mapping[str, jax.Array], hidden: jax.Array
    ) -> jax.Array:
        """From the tokens' `rows` of each embedding, and the first layer's `hidden` states."""
        by_layer, kernel = (*hidden.shape[:2], -1, self.width), params[f"{_PROJECTION}/kernel"].astype(hidden.dtype)
        projected = project(setting.platform, hidden.reshape(-1, len(kernel)), kernel) * len(kernel) ** -0.5
        projected = setting.architecture.normalise(projected.reshape(by_layer), params[f"{_NORM}/scale"])
        return jnp.moveaxis((projected + rows[_TABLE].reshape(by_layer) * self.width**0.5) * 0.5**0.5, 2, 0)

    def update(self, layer: Block, hidden: jax.Array) -> jax.Array:
        """What a layer adds to its hidden states."""
        own = gated(self.activation, layer.linear("per_layer_input_gate", hidden), layer.weights("input"))
        return layer.norm("post_per_layer_input_norm", layer.linear("per_layer_projection", own))
