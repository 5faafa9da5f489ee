"""The Llama decoder: embed, scan over the layers, normalise, project."""

from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.ad_checkpoint import checkpoint_name

from configs.schema import Recompute
from models import rope
from models.architecture import EMBEDDING, HEAD, Architecture
from models.attention.blockwise import blockwise_attention
from models.attention.cache import KVCache, cached_attention
from models.attention.layout import ATTENTION_RESIDUALS, Attend, TokenLayout
from models.matmul import contract, project

Params = dict[str, jax.Array]
"""Parameters by path, such as `layers/mlp/up_proj/kernel`."""

Rotation = tuple[jax.Array, jax.Array]
_INITIALIZER = nn.initializers.normal(0.02)

# What a layer keeps for the backward pass. Elementwise results and gathered weights are never kept.
_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj", ATTENTION_RESIDUALS)
_KEPT: dict[Recompute, tuple[str, ...]] = {
    "none": (*_ATTENTION, "gate_proj", "up_proj"),
    "mlp": _ATTENTION,
    "layer": (),
}


class Linear(nn.Module):
    features: int

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        kernel = self.param("kernel", _INITIALIZER, (inputs.shape[-1], self.features))
        outputs = project(inputs.reshape(-1, inputs.shape[-1]), kernel.astype(inputs.dtype))
        return checkpoint_name(outputs, self.name).reshape(*inputs.shape[:-1], self.features)


class Attention(nn.Module):
    architecture: Architecture
    attend: Attend

    @nn.compact
    def __call__(
        self, hidden: jax.Array, cache: KVCache | None, layout: TokenLayout, rotation: Rotation
    ) -> tuple[jax.Array, KVCache | None]:
        shape = self.architecture

        def heads(count: int, name: str) -> jax.Array:  # [batch, length, count, head_dim]
            return Linear(count * shape.head_dim, name=name)(hidden).reshape(*hidden.shape[:2], count, -1)

        query = rope.rotate(heads(shape.num_attention_heads, "q_proj"), *rotation)
        key = rope.rotate(heads(shape.num_key_value_heads, "k_proj"), *rotation)
        value = heads(shape.num_key_value_heads, "v_proj")
        if cache is None:
            mixed = self.attend(query, key, value, layout)
        else:
            mixed, cache = cached_attention(query, key, value, layout.positions, cache)
        return Linear(shape.hidden_size, name="o_proj")(mixed.reshape(*hidden.shape[:2], -1)), cache


class MLP(nn.Module):
    architecture: Architecture

    @nn.compact
    def __call__(self, hidden: jax.Array) -> jax.Array:
        gate = Linear(self.architecture.intermediate_size, name="gate_proj")(hidden)
        up = Linear(self.architecture.intermediate_size, name="up_proj")(hidden)
        gated = (nn.silu(gate.astype(jnp.float32)) * up).astype(hidden.dtype)
        return Linear(self.architecture.hidden_size, name="down_proj")(gated)


class Layer(nn.Module):
    architecture: Architecture
    attend: Attend

    @nn.compact
    def __call__(
        self, hidden: jax.Array, cache: KVCache | None, layout: TokenLayout, rotation: Rotation
    ) -> tuple[jax.Array, KVCache | None]:
        def normalised(name: str) -> jax.Array:
            return nn.RMSNorm(self.architecture.rms_norm_eps, dtype=hidden.dtype, name=name)(hidden)

        attention = Attention(self.architecture, self.attend, name="self_attn")
        attended, cache = attention(normalised("input_layernorm"), cache, layout, rotation)
        hidden = hidden + attended
        hidden = hidden + MLP(self.architecture, name="mlp")(normalised("post_attention_layernorm"))
        return hidden, cache


class LlamaForCausalLM(nn.Module):
    architecture: Architecture
    dtype: Any = jnp.float32
    attend: Attend = blockwise_attention
    recompute: Recompute = "none"
    gather_layer: Callable[[Params], Params] = dict
    """Makes one layer's sharded parameters whole, just before the layer uses them."""

    @nn.compact
    def __call__(
        self, tokens: jax.Array, layout: TokenLayout, cache: KVCache | None = None
    ) -> tuple[jax.Array, KVCache | None]:
        """Tokens `[batch, length]` -> final hidden states `[batch, length, hidden]`, and the updated cache."""
        shape = self.architecture
        embed = nn.Embed(shape.vocab_size, shape.hidden_size, embedding_init=_INITIALIZER, name="embed_tokens")
        hidden = embed(tokens).astype(self.dtype)
        rotation = rope.rotation(shape.rope, shape.head_dim, layout.positions)
        hidden, cache = self._scanned(Layer)(shape, self.attend, name="layers")(hidden, cache, layout, rotation)
        hidden = nn.RMSNorm(shape.rms_norm_eps, dtype=self.dtype, name="norm")(hidden)
        if self.is_initializing() and not shape.tie_word_embeddings:
            Linear(shape.vocab_size, name="lm_head")(hidden)
        return hidden, cache

    @nn.nowrap
    def _scanned(self, layer: Any) -> Any:
        def gather(variables: Mapping[str, Any]) -> dict[str, Any]:
            return {"params": unflatten_dict(self.gather_layer(flatten_dict(variables["params"], sep="/")), sep="/")}

        if not self.is_initializing():
            layer = nn.map_variables(layer, "params", gather)
        policy = jax.checkpoint_policies.save_only_these_names(*_KEPT[self.recompute])
        return nn.scan(
            nn.remat(layer, policy=policy, prevent_cse=False),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            in_axes=(0, nn.broadcast, nn.broadcast),
            length=self.architecture.num_hidden_layers,
            check_constancy_invariants=False,
        )

    @nn.nowrap
    def initial_params(self, key: jax.Array) -> Params:
        variables = self.init(key, jnp.zeros((1, 1), jnp.int32), TokenLayout.unpacked(1, 1))
        return flatten_dict(variables["params"], sep="/")

    @nn.nowrap
    def decode(
        self, params: Params, tokens: jax.Array, layout: TokenLayout, cache: KVCache | None = None
    ) -> tuple[jax.Array, KVCache | None]:
        outputs: Any = self.apply({"params": unflatten_dict(params, sep="/")}, tokens, layout, cache)
        return outputs

    @nn.nowrap
    def head(self, params: Params) -> jax.Array:
        """The output matrix `[vocabulary, hidden]`."""
        return (params[EMBEDDING] if self.architecture.tie_word_embeddings else params[HEAD].T).astype(self.dtype)

    @nn.nowrap
    def logits(self, params: Params, tokens: jax.Array, layout: TokenLayout | None = None) -> jax.Array:
        """Float32 `[batch, length, vocabulary]`. Training never calls this: it takes logits a chunk at a time."""
        hidden, _ = self.decode(params, tokens, layout or TokenLayout.unpacked(*tokens.shape))
        return contract("blh,vh->blv", hidden, self.head(params))
