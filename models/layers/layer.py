"""A decoder layer: a mixer and a feed-forward block, each added to the residual stream."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from models.layers.base import Block, BlockConfig, Context, FeedForwardSpec, MixerSpec, Stream
from models.layers.mlp import Activation, gated
from models.matmul import project
from models.parameters import ParameterSpec, Table, norm, prefixed, projection

LAYER_INPUT = "layers/input"
"""The per-layer inputs, `[layers, batch, length, width]`, are passed under this path like a stacked parameter."""
_TABLE = "embed_tokens_per_layer/embedding"
_PROJECTION, _NORM = "per_layer_model_projection", "per_layer_projection_norm"
MIXER_OUTPUT, MLP_OUTPUT = "mixer_output", "mlp_output"
"""The `checkpoint_name`s of the two blocks' outputs."""


class Norms(NamedTuple):
    """The module name of the norm at each place in a layer, or `None` where it has none."""

    before_mixer: str | None
    after_mixer: str | None
    before_mlp: str | None
    after_mlp: str | None


NORMS_BEFORE = Norms("input_layernorm", None, "post_attention_layernorm", None)
NORMS_AFTER = Norms(None, "post_attention_layernorm", None, "post_feedforward_layernorm")
NORMS_AROUND = NORMS_AFTER._replace(before_mixer="input_layernorm", before_mlp="pre_feedforward_layernorm")


@dataclass(frozen=True)
class LayerKind:
    """The blocks and norms that make up a layer. Layers of one kind share their compiled code."""

    mixer: MixerSpec
    mlp: FeedForwardSpec
    norms: Norms = NORMS_BEFORE
    layer_input: "LayerInputSpec | None" = None
    has_output_scale: bool = False
    residual_scale: float = 1
    """The factor of what each block adds to the residual stream."""

    @property
    def is_always_recomputed(self) -> bool:
        return self.mixer.is_always_recomputed or self.mlp.is_always_recomputed

    def parameters(self, hidden: int, centred_norms: bool) -> Table:
        def norms(*names: str | None) -> Table:
            tables = (norm(name, centred_norms, hidden=hidden) for name in names if name)
            return {path: spec for table in tables for path, spec in table.items()}

        return (
            norms(self.norms.before_mixer)
            | prefixed(self.mixer.name, self.mixer.parameters(hidden, centred_norms))
            | norms(*self.norms[1:])
            | prefixed(self.mlp.name, self.mlp.parameters(hidden))
            | (self.layer_input.layer_parameters(hidden) if self.layer_input else {})
            | ({"layer_scalar": ParameterSpec.of("constant", "ones", one=1)} if self.has_output_scale else {})
        )


class Layer(Block):
    @nn.compact
    def __call__(self, stream: Stream, context: Context) -> Stream:
        kind: LayerKind = context.kind
        hidden, shared, routing = stream
        parallelism, norms = self.config.parallelism, kind.norms
        chex.assert_shape(hidden, (*context.segments.shape, None))

        def scaled(update: jax.Array) -> jax.Array:
            if kind.residual_scale == 1:
                return update
            return (update.astype(jnp.float32) * kind.residual_scale).astype(update.dtype)

        inputs = parallelism.enter(self.norm(norms.before_mixer, hidden))
        mixed, shared = kind.mixer.forward(self.config, inputs, context, shared)
        hidden += scaled(self.norm(norms.after_mixer, checkpoint_name(parallelism.leave(mixed), MIXER_OUTPUT)))

        output, routing = kind.mlp.forward(self.config, self.norm(norms.before_mlp, hidden), context, routing)
        hidden += scaled(self.norm(norms.after_mlp, checkpoint_name(output, MLP_OUTPUT)))

        if kind.layer_input:
            hidden += kind.layer_input.update(self, hidden)
        if kind.has_output_scale:
            hidden = (hidden * self.weights("layer_scalar").astype(jnp.float32)).astype(hidden.dtype)
        return Stream(hidden, shared, routing)


@dataclass(frozen=True)
class LayerInputSpec:
    """Per-layer embeddings: each token has a small input for every layer, which is gated in after the MLP."""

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
        self, config: BlockConfig, params: Mapping[str, jax.Array], rows: Mapping[str, jax.Array], hidden: jax.Array
    ) -> jax.Array:
        """Computes all layers' inputs from the tokens' embedding `rows` and the first layer's `hidden` states."""
        by_layer, kernel = (*hidden.shape[:2], -1, self.width), params[f"{_PROJECTION}/kernel"].astype(hidden.dtype)
        projected = project(config.platform, hidden.reshape(-1, len(kernel)), kernel) * len(kernel) ** -0.5
        projected = config.norm(projected.reshape(by_layer), params[f"{_NORM}/scale"])
        return jnp.moveaxis((projected + rows[_TABLE].reshape(by_layer) * self.width**0.5) * 0.5**0.5, 2, 0)

    def update(self, layer: Block, hidden: jax.Array) -> jax.Array:
        """Returns what a layer adds to its hidden states."""
        own = gated(self.activation, layer.linear("per_layer_input_gate", hidden), layer.weights("input"))
        return layer.norm("post_per_layer_input_norm", layer.linear("per_layer_projection", own))
