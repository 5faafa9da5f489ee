"""The decoder of every family: embed, scan over the layers, normalise, project."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.ad_checkpoint import checkpoint_name

from models import rope
from models.architecture import Architecture
from models.attention.blockwise import blockwise_attention
from models.attention.layout import Attend, Backend, TokenLayout
from models.families import AttentionSpec
from models.matmul import contract, project
from models.parameters import EMBEDDING, FINAL_NORM, LORA_A, LORA_B, NORMAL_DEVIATION, Initializer
from models.stacks import in_periods
from sharding.platforms import Platform, local_platform

Params = dict[str, jax.Array]
"""Parameters by path, such as `layers/mlp/up_proj/kernel`."""

_INITIALIZERS: dict[Initializer, Any] = {
    "normal": nn.initializers.normal(NORMAL_DEVIATION),
    "fan_in": nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform"),
    "zeros": nn.initializers.zeros,
    "ones": nn.initializers.ones,
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Context:
    """What follows from the tokens' layout, and is the same in every layer of one kind."""

    attend: Attend
    rotation: tuple[jax.Array, jax.Array]
    layout: TokenLayout
    scale: float = field(metadata={"static": True})


class BlockEdges(NamedTuple):
    """Applied to the input and the output of attention and of the MLP, where devices share those blocks."""

    enter: Callable[[jax.Array], jax.Array] = lambda hidden: hidden
    leave: Callable[[jax.Array], jax.Array] = lambda hidden: hidden


class Linear(nn.Module):
    """Its width, and whether it has a bias or an adapter, are in the architecture's table."""

    architecture: Architecture
    platform: Platform

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        table, module = self.architecture.parameters, "/".join(("layers", *self.path))

        def parameter(name: str) -> jax.Array:
            spec = table[f"{module}/{name}"]
            return self.param(name, _INITIALIZERS[spec.initializer], spec.shape[1:])

        def times(rows: jax.Array, name: str) -> jax.Array:
            return project(self.platform, rows, parameter(name).astype(rows.dtype))

        rows = inputs.reshape(-1, inputs.shape[-1])
        outputs = times(rows, "kernel")
        if adapter := self.architecture.adapter(str(self.name)):
            outputs += times(times(rows, LORA_A) * adapter.scale, LORA_B)
        if f"{module}/bias" in table:
            outputs = (outputs + parameter("bias").astype(jnp.float32)).astype(rows.dtype)
        # Named, so that training can choose to keep it for the backward pass or to compute it again.
        return checkpoint_name(outputs, self.name).reshape(*inputs.shape[:-1], -1)


def _normalise(architecture: Architecture, inputs: jax.Array, name: str) -> jax.Array:
    return nn.RMSNorm(architecture.rms_norm_eps, dtype=inputs.dtype, name=name)(inputs)


class Attention(nn.Module):
    architecture: Architecture
    platform: Platform

    @nn.compact
    def __call__(self, hidden: jax.Array, context: Context) -> jax.Array:
        shape = self.architecture

        def heads(name: str) -> jax.Array:  # [batch, length, heads, head_dim]
            return Linear(shape, self.platform, name=name)(hidden).reshape(*hidden.shape[:2], -1, shape.head_dim)

        query, key, value = map(heads, ("q_proj", "k_proj", "v_proj"))
        if shape.family.has_qk_norm:
            query, key = _normalise(shape, query, "q_norm"), _normalise(shape, key, "k_norm")
        query, key = rope.rotate(query, *context.rotation), rope.rotate(key, *context.rotation)
        mixed = context.attend(query, key, value, context.scale)
        return Linear(shape, self.platform, name="o_proj")(mixed.reshape(*hidden.shape[:2], -1))


class MLP(nn.Module):
    architecture: Architecture
    platform: Platform

    @nn.compact
    def __call__(self, hidden: jax.Array) -> jax.Array:
        shape = self.architecture
        gate = Linear(shape, self.platform, name="gate_proj")(hidden)
        up = Linear(shape, self.platform, name="up_proj")(hidden)
        gated = (nn.silu(gate.astype(jnp.float32)) * up).astype(hidden.dtype)
        return Linear(shape, self.platform, name="down_proj")(gated)


class Layer(nn.Module):
    architecture: Architecture
    platform: Platform
    edges: BlockEdges

    @nn.compact
    def __call__(self, hidden: jax.Array, context: Context) -> jax.Array:
        shape, (enter, leave) = self.architecture, self.edges
        attention, mlp = Attention(shape, self.platform, name="self_attn"), MLP(shape, self.platform, name="mlp")
        attended = attention(enter(_normalise(shape, hidden, "input_layernorm")), context)
        hidden = hidden + checkpoint_name(leave(attended), "self_attn")
        return hidden + leave(mlp(enter(_normalise(shape, hidden, "post_attention_layernorm"))))


@dataclass(frozen=True)
class Decoder:
    """The stages are separate methods, so that training can shard and differentiate them from outside."""

    architecture: Architecture
    dtype: Any = jnp.float32
    attention: Backend = blockwise_attention
    edges: BlockEdges = BlockEdges()  # noqa: RUF009 (a tuple)
    platform: Platform = field(default_factory=local_platform)

    def __call__(self, params: Params, tokens: jax.Array, layout: TokenLayout | None = None) -> jax.Array:
        """Float32 logits `[batch, length, vocabulary]`. Training takes them a chunk at a time instead."""
        hidden = self.hidden_states(params, tokens, layout or TokenLayout.unpacked(*tokens.shape))
        return contract("blh,vh->blv", hidden, self.head(params))

    def hidden_states(self, params: Params, tokens: jax.Array, layout: TokenLayout) -> jax.Array:
        """Tokens `[batch, length]` -> the final ones, `[batch, length, hidden]`."""
        contexts, hidden = self.contexts(layout), self.embed(params, tokens)
        stacks = {path: jnp.asarray(params[path]) for path in self.architecture.stacks}

        def apply_period(hidden: jax.Array, layers: Any) -> tuple[jax.Array, None]:
            for index, context in zip(layers, contexts, strict=False):
                hidden = self.layer({path: stack[index] for path, stack in stacks.items()}, hidden, context)
            return hidden, None

        for block in in_periods(range(self.architecture.num_hidden_layers), len(contexts)):
            hidden, _ = jax.lax.scan(apply_period, hidden, block)
        return self.final_norm(params, hidden)

    def embed(self, params: Params, tokens: jax.Array) -> jax.Array:
        return jnp.take(params[EMBEDDING], tokens, axis=0).astype(self.dtype)

    def contexts(self, layout: TokenLayout) -> list[Context]:
        """For each layer of the architecture's pattern. Those of one kind share theirs."""

        @functools.cache
        def of_kind(kind: AttentionSpec) -> Context:
            rotation = rope.rotation(kind.rope, self.architecture.head_dim, layout.positions)
            windowed = layout.within_window(kind.window)
            return Context(self.attention(windowed), rotation, windowed, kind.scale)

        return list(map(of_kind, self.architecture.layer_pattern))

    def layer(self, weights: Params, hidden: jax.Array, context: Context) -> jax.Array:
        """`weights` holds one layer's slice of each stacked parameter."""
        variables = {"params": unflatten_dict(weights, sep="/")["layers"]}
        outputs: Any = Layer(self.architecture, self.platform, self.edges).apply(variables, hidden, context)
        return outputs

    def final_norm(self, params: Params, hidden: jax.Array) -> jax.Array:
        norm: Any = nn.RMSNorm(self.architecture.rms_norm_eps, dtype=self.dtype)
        return norm.apply({"params": {"scale": params[FINAL_NORM]}}, hidden)

    def head(self, params: Params) -> jax.Array:
        """The output matrix `[vocabulary, hidden]`, or a reward model's `[1, hidden]`."""
        path = self.architecture.head_path
        return (params[path] if path == EMBEDDING else params[path].T).astype(self.dtype)

    def initial_params(self, key: jax.Array) -> Params:
        table, (context, *_) = self.architecture.parameters, self.contexts(TokenLayout.unpacked(1, 1))
        layer = Layer(self.architecture, self.platform, self.edges)
        hidden = jnp.zeros((1, 1, self.architecture.hidden_size))
        keys = jax.random.split(key, 2 + self.architecture.num_hidden_layers)
        stacks = jax.vmap(lambda key: layer.init(key, hidden, context))(keys[2:])
        others = {
            path: _INITIALIZERS[spec.initializer](keys[int(spec.role == "head")], spec.shape)
            for path, spec in table.items()
            if not spec.is_stacked
        }
        return flatten_dict({"layers": stacks["params"]}, sep="/") | others
