"""The decoder of every family: embed, run the layers, normalise, project."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import chex
import jax
import jax.numpy as jnp
from flax.traverse_util import unflatten_dict

from models.architecture import Architecture
from models.dora import with_gains
from models.dropout import DROPOUT_KEYS
from models.kernels.attention import Backend
from models.kernels.blockwise import blockwise_attention
from models.layers.base import BlockConfig, Context, PackedRows, Parallelism, RMSNorm, Routing, SharedKV, Stream
from models.layers.layer import LAYER_INPUT, Layer
from models.matmul import contract
from models.parameters import EMBEDDING, FINAL_NORM, initial_params
from models.stacks import periodic_blocks, stack_rows
from models.token_layout import TokenLayout
from models.vision.placement import ImageInputs
from sharding.platforms import Platform, local_platform

Params = dict[str, jax.Array]
"""A flat dict of parameters by path, such as `layers/mlp/up_proj/kernel`."""


@dataclass(frozen=True)
class Decoder:
    """The forward pass, in separate stages so that training can shard and differentiate each from outside."""

    architecture: Architecture
    dtype: Any = jnp.float32
    attention: Backend = blockwise_attention
    parallelism: Parallelism = Parallelism()  # noqa: RUF009 (a tuple)
    platform: Platform = field(default_factory=local_platform)
    lanes: int = 1
    """How many equal parts a row is cut into for attention. No example crosses from one into the next."""
    is_float8: bool = False
    """Whether the layers' projections, except those of routed experts, multiply in float8."""

    def __call__(
        self, params: Params, tokens: jax.Array, layout: TokenLayout | None = None, images: ImageInputs | None = None
    ) -> jax.Array:
        """Returns float32 logits `[batch, length, vocabulary]`. Training computes them in chunks instead."""
        chex.assert_rank(tokens, 2)
        hidden = self.hidden_states(params, tokens, layout or TokenLayout.unpacked(*tokens.shape), images)
        logits = contract("blh,vh->blv", hidden, self.head(params))
        return self.soft_cap(logits) if self.soft_cap else logits

    def hidden_states(
        self, params: Params, tokens: jax.Array, layout: TokenLayout, images: ImageInputs | None = None
    ) -> jax.Array:
        """Maps tokens `[batch, length]` to the final hidden states `[batch, length, hidden]`."""
        chex.assert_equal_shape([tokens, layout.positions, layout.segments, layout.branches])
        contexts, rows = self.contexts(layout, images), self.look_up(params, self.text_tokens(tokens, images))
        stream, inputs = self.begin(params, rows, images)
        stacks = {path: jnp.asarray(params[path]) for path in self.architecture.stacks} | inputs

        def apply_period(layers: Any, stream: Stream, rows: list[Params]) -> tuple[Stream, None]:
            for layer, own in zip(layers, rows, strict=True):
                stream = self.layer({path: stacks[path][row] for path, row in own.items()}, stream, contexts[layer])
            return stream, None

        for block in periodic_blocks(self.architecture.layers):
            stream, _ = jax.lax.scan(functools.partial(apply_period, block[0]), stream, stack_rows(self.stacks, block))
        return self.final_norm(params, stream.hidden)

    @property
    def stacks(self) -> dict[str, tuple[int, ...]]:
        """The layers in each stacked array that `layer` takes a slice of, including the inputs from `begin`."""
        layers = tuple(range(self.architecture.num_hidden_layers))
        return self.architecture.stacks | ({LAYER_INPUT: layers} if self.architecture.layer_input else {})

    def text_tokens(self, tokens: jax.Array, images: ImageInputs | None) -> jax.Array:
        """Returns the tokens to look up. An image's are the pad token, as Gemma 4's per-layer embeddings need."""
        return jnp.where(images.remaining > 0, max(0, self.architecture.pad_token_id), tokens) if images else tokens

    def look_up(self, params: Params, tokens: jax.Array) -> Params:
        """Returns the tokens' rows of each embedding table in `params`."""
        tables = (path for path in self.architecture.embeddings if path in params)
        return {path: jnp.take(params[path], tokens, axis=0).astype(self.dtype) for path in tables}

    def begin(self, params: Params, rows: Params, images: ImageInputs | None = None) -> tuple[Stream, Params]:
        """Turns the embedding `rows` into the first layer's input, and any per-layer inputs."""
        shape, hidden = self.architecture, rows[EMBEDDING]
        if (scale := shape.family.embedding_scale(shape)) != 1:
            hidden *= scale
        if images:
            is_image = images.remaining[..., None] > 0
            hidden = jnp.where(is_image, images.embeddings, hidden)
            # As in transformers, the pad token's rows learn nothing.
            rows = {path: jnp.where(is_image, jax.lax.stop_gradient(own), own) for path, own in rows.items()}
        config, shared, inputs = self.block_config(), SharedKV(), Params()
        for kind in shape.layers:
            shared |= kind.mixer.initial_shared(config, hidden)
        if shape.layer_input:
            inputs[LAYER_INPUT] = shape.layer_input.inputs(config, params, rows, hidden)
        routing = None
        if shape.experts:
            routing = Routing(jnp.zeros((len(shape.expert_layers), shape.experts.count)), jnp.zeros(()))
        return Stream(hidden, shared, routing), inputs

    def contexts(self, layout: TokenLayout, images: ImageInputs | None = None) -> list[Context]:
        """Returns each layer's context. Layers of one kind share theirs."""
        if images:
            layout = layout._replace(ahead=jnp.maximum(images.remaining - 1, 0), offsets=images.offsets)
        rows = PackedRows(layout, self.lanes, self.attention, self.architecture.sees_whole_images)
        kinds = self.architecture.layers
        by_kind = {kind: Context(kind, *kind.mixer.prepare(rows), layout.segments) for kind in dict.fromkeys(kinds)}
        return [by_kind[kind] for kind in kinds]

    def layer(self, weights: Params, stream: Stream, context: Context, keeps_mlp: bool = False) -> Stream:
        """Runs one layer on `weights`, its slice of each stacked array."""
        weights = with_gains(weights, self.architecture, self.dtype, self.parallelism.tensor_axis)
        variables = {"params": unflatten_dict(weights, sep="/")["layers"]}
        config = self.block_config(weights.get(DROPOUT_KEYS), keeps_mlp)
        outputs: Any = Layer(config, parent=None).apply(variables, stream, context)
        return outputs

    def final_norm(self, params: Params, hidden: jax.Array) -> jax.Array:
        """A factor of the logits is applied here, where it takes no pass over them."""
        norm, scale = self.block_config().norm, self.architecture.family.logit_scale(self.architecture)
        if scale == 1:
            return norm(hidden, params[FINAL_NORM])
        return (norm(hidden.astype(jnp.float32), params[FINAL_NORM]) * scale).astype(hidden.dtype)

    def head(self, params: Params) -> jax.Array:
        """Returns the output matrix `[vocabulary, hidden]`, or a reward model's `[1, hidden]`."""
        path = self.architecture.head_path
        return (params[path] if path == EMBEDDING else params[path].T).astype(self.dtype)

    @property
    def soft_cap(self) -> Callable[[jax.Array], jax.Array] | None:
        """The function that limits the logits, in a model that has one."""
        cap = None if self.architecture.has_reward_head else self.architecture.family.logit_cap(self.architecture)
        return (lambda logits: cap * jnp.tanh(logits / cap)) if cap else None

    def initial_params(self, key: jax.Array) -> Params:
        return initial_params(self.architecture.parameters, self.architecture.num_hidden_layers, key)

    def block_config(self, dropout_keys: jax.Array | None = None, keeps_mlp: bool = False) -> BlockConfig:
        shape = self.architecture
        return BlockConfig(
            self.platform,
            self.parallelism,
            RMSNorm(shape.rms_norm_eps, shape.family.has_centred_norms),
            shape.parameters,
            {adapter.module: adapter for adapter in shape.adapters},
            shape.adapter_dropout,
            dropout_keys,
            keeps_mlp,
            self.is_float8,
        )
