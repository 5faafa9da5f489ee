"""The decoder of Llama, Mistral and Qwen: embed, scan over the layers, normalise, project."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.ad_checkpoint import checkpoint_name

from models import rope
from models.architecture import EMBEDDING, HEAD, LORA_A, LORA_B, Architecture, is_stacked
from models.attention.blockwise import blockwise_attention
from models.attention.cache import KVCache, cached_attention
from models.attention.layout import Attend, Backend, TokenLayout
from models.matmul import contract, project
from sharding.platforms import Platform, local_platform

Params = dict[str, jax.Array]
"""Parameters by path, such as `layers/mlp/up_proj/kernel`."""

_INITIALIZER = nn.initializers.normal(0.02)


class Context(NamedTuple):
    """What follows from the tokens' layout, and is the same in every layer."""

    attend: Attend
    rotation: tuple[jax.Array, jax.Array]
    layout: TokenLayout


class BlockEdges(NamedTuple):
    """Applied to the input and the output of attention and of the MLP, where devices share those blocks."""

    enter: Callable[[jax.Array], jax.Array] = lambda hidden: hidden
    leave: Callable[[jax.Array], jax.Array] = lambda hidden: hidden


class Linear(nn.Module):
    architecture: Architecture
    platform: Platform
    features: int
    has_bias: bool = False

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        def times(rows: jax.Array, name: str, width: int) -> jax.Array:
            kernel = self.param(name, _INITIALIZER, (rows.shape[-1], width))
            return project(self.platform, rows, kernel.astype(rows.dtype))

        rows = inputs.reshape(-1, inputs.shape[-1])
        outputs = times(rows, "kernel", self.features)
        if adapter := self.architecture.adapter(str(self.name)):
            outputs += times(times(rows, LORA_A, adapter.rank) * adapter.scale, LORA_B, self.features)
        if self.has_bias:
            bias = self.param("bias", nn.initializers.zeros, (self.features,))
            outputs = (outputs + bias.astype(jnp.float32)).astype(rows.dtype)
        # Named, so that training can choose to keep it for the backward pass or to compute it again.
        return checkpoint_name(outputs, self.name).reshape(*inputs.shape[:-1], self.features)


def _normalise(architecture: Architecture, inputs: jax.Array, name: str) -> jax.Array:
    return nn.RMSNorm(architecture.rms_norm_eps, dtype=inputs.dtype, name=name)(inputs)


class Attention(nn.Module):
    architecture: Architecture
    platform: Platform

    @nn.compact
    def __call__(self, hidden: jax.Array, context: Context, cache: KVCache | None) -> tuple[jax.Array, KVCache | None]:
        shape = self.architecture

        def heads(count: int, name: str) -> jax.Array:  # [batch, length, count, head_dim]
            projection = Linear(shape, self.platform, count * shape.head_dim, shape.has_qkv_bias, name=name)
            return projection(hidden).reshape(*hidden.shape[:2], count, -1)

        query = heads(shape.num_attention_heads, "q_proj")
        key, value = heads(shape.num_key_value_heads, "k_proj"), heads(shape.num_key_value_heads, "v_proj")
        if shape.has_qk_norm:
            query, key = _normalise(shape, query, "q_norm"), _normalise(shape, key, "k_norm")
        query, key = rope.rotate(query, *context.rotation), rope.rotate(key, *context.rotation)
        if cache is None:
            mixed = context.attend(query, key, value)
        else:
            mixed, cache = cached_attention(query, key, value, context.layout, cache)
        output = Linear(shape, self.platform, shape.hidden_size, name="o_proj")
        return output(mixed.reshape(*hidden.shape[:2], -1)), cache


class MLP(nn.Module):
    architecture: Architecture
    platform: Platform

    @nn.compact
    def __call__(self, hidden: jax.Array) -> jax.Array:
        shape = self.architecture
        gate = Linear(shape, self.platform, shape.intermediate_size, name="gate_proj")(hidden)
        up = Linear(shape, self.platform, shape.intermediate_size, name="up_proj")(hidden)
        gated = (nn.silu(gate.astype(jnp.float32)) * up).astype(hidden.dtype)
        return Linear(shape, self.platform, shape.hidden_size, name="down_proj")(gated)


class Layer(nn.Module):
    architecture: Architecture
    platform: Platform
    edges: BlockEdges

    @nn.compact
    def __call__(self, hidden: jax.Array, context: Context, cache: KVCache | None) -> tuple[jax.Array, KVCache | None]:
        shape, (enter, leave) = self.architecture, self.edges
        attention, mlp = Attention(shape, self.platform, name="self_attn"), MLP(shape, self.platform, name="mlp")
        attended, cache = attention(enter(_normalise(shape, hidden, "input_layernorm")), context, cache)
        hidden = hidden + checkpoint_name(leave(attended), "self_attn")
        hidden = hidden + leave(mlp(enter(_normalise(shape, hidden, "post_attention_layernorm"))))
        return hidden, cache


@dataclass(frozen=True)
class LlamaForCausalLM:
    """The stages are separate methods, so that training can shard and differentiate them from outside."""

    architecture: Architecture
    dtype: Any = jnp.float32
    attention: Backend = blockwise_attention
    edges: BlockEdges = BlockEdges()  # noqa: RUF009 (a tuple)
    platform: Platform = field(default_factory=local_platform)

    def __call__(self, params: Params, tokens: jax.Array, layout: TokenLayout | None = None) -> jax.Array:
        """Float32 logits `[batch, length, vocabulary]`. Training takes them a chunk at a time instead."""
        hidden, _ = self.decode(params, tokens, layout or TokenLayout.unpacked(*tokens.shape))
        return contract("blh,vh->blv", hidden, self.head(params))

    def decode(
        self, params: Params, tokens: jax.Array, layout: TokenLayout, cache: KVCache | None = None
    ) -> tuple[jax.Array, KVCache | None]:
        """Tokens `[batch, length]` -> final hidden states `[batch, length, hidden]`, and the updated cache."""
        context = self.context(layout)

        def apply_layer(hidden: jax.Array, own: tuple[Params, KVCache | None]) -> tuple[jax.Array, KVCache | None]:
            return self.layer(own[0], hidden, context, own[1])

        stacks = {path: array for path, array in params.items() if is_stacked(path)}
        hidden, cache = jax.lax.scan(apply_layer, self.embed(params, tokens), (stacks, cache))
        return self.final_norm(params, hidden), cache

    def embed(self, params: Params, tokens: jax.Array) -> jax.Array:
        return jnp.take(params[EMBEDDING], tokens, axis=0).astype(self.dtype)

    def context(self, layout: TokenLayout) -> Context:
        rotation = rope.rotation(self.architecture.rope, self.architecture.head_dim, layout.positions)
        layout = layout.within_window(self.architecture.sliding_window)
        return Context(self.attention(layout), rotation, layout)

    def layer(
        self, weights: Params, hidden: jax.Array, context: Context, cache: KVCache | None = None
    ) -> tuple[jax.Array, KVCache | None]:
        """`weights` holds one layer's slice of each stacked parameter."""
        variables = {"params": unflatten_dict(weights, sep="/")["layers"]}
        outputs: Any = Layer(self.architecture, self.platform, self.edges).apply(variables, hidden, context, cache)
        return outputs

    def final_norm(self, params: Params, hidden: jax.Array) -> jax.Array:
        norm: Any = nn.RMSNorm(self.architecture.rms_norm_eps, dtype=self.dtype)
        return norm.apply({"params": {"scale": params["norm/scale"]}}, hidden)

    def head(self, params: Params) -> jax.Array:
        """The output matrix `[vocabulary, hidden]`."""
        return (params[EMBEDDING] if self.architecture.tie_word_embeddings else params[HEAD].T).astype(self.dtype)

    def initial_params(self, key: jax.Array) -> Params:
        shapes, layout = self.architecture.parameter_shapes(), TokenLayout.unpacked(1, 1)
        layer = Layer(self.architecture, self.platform, self.edges)
        hidden = jnp.zeros((1, 1, self.architecture.hidden_size))
        keys = jax.random.split(key, 2 + self.architecture.num_hidden_layers)
        stacks = jax.vmap(lambda key: layer.init(key, hidden, self.context(layout), None))(keys[2:])
        matrices = {
            path: _INITIALIZER(keys[i], shapes[path]) for i, path in enumerate((EMBEDDING, HEAD)) if path in shapes
        }
        return (
            flatten_dict({"layers": stacks["params"]}, sep="/") | matrices | {"norm/scale": jnp.ones(hidden.shape[-1])}
        )
