"""The decoder of every family: embed, run the layers, normalise, project."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import unflatten_dict

from models.architecture import Architecture
from models.attention.blockwise import blockwise_attention
from models.attention.delta_rule import delta_rule
from models.attention.lanes import in_lanes
from models.attention.layout import Backend, TokenLayout
from models.dropout import DROPOUT_KEYS
from models.initialization import initial_params
from models.layers.attention import AttentionSpec
from models.layers.block import BlockEdges, Context, Routing, Setting, Stream
from models.layers.layer import Layer, LayerKind
from models.layers.layer_inputs import LAYER_INPUT
from models.matmul import contract
from models.parameters import EMBEDDING, FINAL_NORM
from models.stacks import in_periods, rows_in
from sharding.platforms import Platform, local_platform

Params = dict[str, jax.Array]
"""Parameters by path, such as `layers/mlp/up_proj/kernel`."""


@dataclass(frozen=True)
class Decoder:
    """The stages are separate methods, so that training can shard and differentiate them from outside."""

    architecture: Architecture
    dtype: Any = jnp.float32
    attention: Backend = blockwise_attention
    edges: BlockEdges = BlockEdges()  # noqa: RUF009 (a tuple)
    platform: Platform = field(default_factory=local_platform)
    lanes: int = 1
    """Equal parts of a row, each of whole examples."""

    def __call__(self, params: Params, tokens: jax.Array, layout: TokenLayout | None = None) -> jax.Array:
        """Float32 logits `[batch, length, vocabulary]`. Training takes them a chunk at a time instead."""
        hidden = self.hidden_states(params, tokens, layout or TokenLayout.unpacked(*tokens.shape))
        logits = contract("blh,vh->blv", hidden, self.head(params))
        return self.soft_cap(logits) if self.soft_cap else logits

    def hidden_states(self, params: Params, tokens: jax.Array, layout: TokenLayout) -> jax.Array:
        """Tokens `[batch, length]` -> the final ones, `[batch, length, hidden]`."""
        contexts, (stream, inputs) = self.contexts(layout), self.begin(params, self.look_up(params, tokens))
        stacks = {path: jnp.asarray(params[path]) for path in self.architecture.stacks} | inputs

        def apply_period(layers: Any, stream: Stream, rows: list[Params]) -> tuple[Stream, None]:
            for layer, own in zip(layers, rows, strict=True):
                stream = self.layer({path: stacks[path][row] for path, row in own.items()}, stream, contexts[layer])
            return stream, None

        for block in in_periods(self.architecture.layers):
            stream, _ = jax.lax.scan(functools.partial(apply_period, block[0]), stream, rows_in(self.stacks, block))
        return self.final_norm(params, stream.hidden)

    @property
    def stacks(self) -> dict[str, tuple[int, ...]]:
        """The layers of each stack that `layer` takes a slice of: the parameters, and the inputs from `begin`."""
        layers = tuple(range(self.architecture.num_hidden_layers))
        return self.architecture.stacks | ({LAYER_INPUT: layers} if self.architecture.layer_input else {})

    def look_up(self, params: Params, tokens: jax.Array) -> Params:
        """The tokens' rows of each embedding in `params`."""
        tables = (path for path in self.architecture.embeddings if path in params)
        return {path: jnp.take(params[path], tokens, axis=0).astype(self.dtype) for path in tables}

    def begin(self, params: Params, rows: Params) -> tuple[Stream, Params]:
        """From those rows, what the first layer gets, and any stack of inputs for all layers."""
        shape, hidden = self.architecture, rows[EMBEDDING]
        if shape.family.scales_embedding:
            hidden *= shape.hidden_size**0.5

        def placeholder(spec: AttentionSpec) -> jax.Array:
            """Until a layer lends its own. A scan's carry needs it from the start."""
            tokens = self.edges.enter(hidden).shape[:2]
            return jnp.zeros((*tokens, spec.kv_heads // self.edges.parts, spec.head_dim), self.dtype)

        shared = {spec.name: (placeholder(spec),) * 2 for spec in shape.attentions if spec.sharing == "lends"}
        inputs = (
            {LAYER_INPUT: shape.layer_input.inputs(self._setting, params, rows, hidden)} if shape.layer_input else {}
        )
        routing = None
        if shape.experts:
            routing = Routing(jnp.zeros((len(shape.expert_layers), shape.experts.count)), jnp.zeros(()))
        return Stream(hidden, shared, routing), inputs

    def contexts(self, layout: TokenLayout) -> list[Context]:
        """For each layer. What several have in common is computed once."""
        attend = functools.cache(lambda window: in_lanes(self.attention, self.lanes)(layout.within_window(window)))
        rotation = functools.cache(lambda rotary: rotary and rotary.rotation(layout))

        @functools.cache
        def of_kind(kind: LayerKind) -> Context:
            if isinstance(kind.mixer, AttentionSpec):
                return Context(kind, attend(kind.mixer.window), rotation(kind.mixer.rotary), layout.segments)
            return Context(kind, in_lanes(delta_rule, self.lanes)(layout), None, layout.segments)

        return list(map(of_kind, self.architecture.layers))

    def layer(self, weights: Params, stream: Stream, context: Context, keeps_mlp: bool = False) -> Stream:
        """`weights` holds one layer's slice of each of its stacks."""
        variables = {"params": unflatten_dict(weights, sep="/")["layers"]}
        setting = self._setting._replace(dropout_keys=weights.get(DROPOUT_KEYS), keeps_mlp=keeps_mlp)
        outputs: Any = Layer(setting).apply(variables, stream, context)
        return outputs

    def final_norm(self, params: Params, hidden: jax.Array) -> jax.Array:
        return self.architecture.normalise(hidden, params[FINAL_NORM])

    def head(self, params: Params) -> jax.Array:
        """The output matrix `[vocabulary, hidden]`, or a reward model's `[1, hidden]`."""
        path = self.architecture.head_path
        return (params[path] if path == EMBEDDING else params[path].T).astype(self.dtype)

    @property
    def soft_cap(self) -> Callable[[jax.Array], jax.Array] | None:
        """What the head's logits go through, in a model that limits them."""
        cap = None if self.architecture.has_reward_head else self.architecture.family.logit_cap(self.architecture)
        return (lambda logits: cap * jnp.tanh(logits / cap)) if cap else None

    def initial_params(self, key: jax.Array) -> Params:
        return initial_params(self.architecture.parameters, self.architecture.num_hidden_layers, key)

    @property
    def _setting(self) -> Setting:
        return Setting(self.architecture, self.platform, self.edges)
