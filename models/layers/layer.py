"""A layer: a block that mixes tokens and a feed-forward one, each added to the hidden states."""

from dataclasses import dataclass
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from models.layers.attention import Attention, AttentionSpec
from models.layers.block import Block, Context, Stream
from models.layers.delta_net import DeltaNet, DeltaNetSpec
from models.layers.experts import Experts, ExpertsSpec
from models.layers.layer_inputs import LayerInputSpec
from models.layers.mlp import MLP, MLPSpec
from models.parameters import ParameterSpec, Table, norm, under

MIXER_OUTPUT, MLP_OUTPUT = "mixer_output", "mlp_output"
"""For the recomputation policy."""


class Norms(NamedTuple):
    """The names of those that a layer has."""

    before_mixer: str | None
    after_mixer: str | None
    before_mlp: str | None
    after_mlp: str | None


NORMS_BEFORE = Norms("input_layernorm", None, "post_attention_layernorm", None)
NORMS_AFTER = Norms(None, "post_attention_layernorm", None, "post_feedforward_layernorm")
NORMS_AROUND = NORMS_AFTER._replace(before_mixer="input_layernorm", before_mlp="pre_feedforward_layernorm")


@dataclass(frozen=True)
class LayerKind:
    mixer: AttentionSpec | DeltaNetSpec
    mlp: MLPSpec | ExpertsSpec
    norms: Norms = NORMS_BEFORE
    own_input: LayerInputSpec | None = None
    has_output_scale: bool = False

    @property
    def is_always_recomputed(self) -> bool:
        """Whether the backward pass would otherwise keep far too much: chunks' states, or other devices' tokens."""
        return isinstance(self.mixer, DeltaNetSpec) or isinstance(self.mlp, ExpertsSpec)

    def parameters(self, hidden: int, centred_norms: bool) -> Table:
        def norms(*names: str | None) -> Table:
            tables = (norm(name, centred_norms, hidden=hidden) for name in names if name)
            return {path: spec for table in tables for path, spec in table.items()}

        return (
            norms(self.norms.before_mixer)
            | under(self.mixer.name, self.mixer.parameters(hidden, centred_norms))
            | norms(*self.norms[1:])
            | under(self.mlp.name, self.mlp.parameters(hidden))
            | (self.own_input.layer_parameters(hidden) if self.own_input else {})
            | ({"layer_scalar": ParameterSpec.of("constant", "ones", one=1)} if self.has_output_scale else {})
        )


class Layer(Block):
    @nn.compact
    def __call__(self, stream: Stream, context: Context) -> Stream:
        kind: LayerKind = context.kind
        (hidden, shared, routing), (enter, leave, *_), norms = stream, self.setting.edges, kind.norms

        inputs = enter(self.norm(norms.before_mixer, hidden))
        if isinstance(kind.mixer, AttentionSpec):
            mixed, shared = Attention(self.setting, name=kind.mixer.name)(inputs, context, shared)
        else:
            mixed = DeltaNet(self.setting, name=kind.mixer.name)(inputs, context)
        hidden += self.norm(norms.after_mixer, checkpoint_name(leave(mixed), MIXER_OUTPUT))

        inputs = self.norm(norms.before_mlp, hidden)
        if isinstance(kind.mlp, MLPSpec):
            fed = leave(MLP(self.setting, name=kind.mlp.name)(enter(inputs), kind.mlp))
        else:
            fed, routing = Experts(self.setting, name=kind.mlp.name)(inputs, context, routing)
        hidden += self.norm(norms.after_mlp, checkpoint_name(fed, MLP_OUTPUT))

        if kind.own_input:
            hidden += kind.own_input.update(self, hidden)
        if kind.has_output_scale:
            hidden = (hidden * self.weights("layer_scalar").astype(jnp.float32)).astype(hidden.dtype)
        return Stream(hidden, shared, routing)
