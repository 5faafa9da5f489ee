"""Softmax attention, with grouped queries."""

from dataclasses import dataclass
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from models.attention.layout import ATTENTION_RESIDUALS
from models.layers.block import Block, Context, rms_norm
from models.parameters import ParameterSpec, Table, norm, projection
from models.rope import Rotary, rotate

NORM_INPUTS = "qk_norm_inputs"
"""For the recomputation policy."""


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    """Of the scores, before the softmax."""
    window: int | None
    """How many tokens each sees, itself included."""
    rotary: Rotary | None
    name: str = "self_attn"
    """Of the module. Layers whose attention has one name have parameters of one shape."""
    has_bias: bool = False
    """In queries, keys and values."""
    qk_norm: Literal["head", "projection"] | None = None
    """What a norm of the queries and of the keys spans."""
    has_value_norm: bool = False
    """It has no scale."""
    keys_are_values: bool = False
    """Before their norms."""
    has_output_gate: bool = False
    """`q_proj` gives each head's query and then its gate."""
    sharing: Literal["lends", "borrows"] | None = None
    """A layer that borrows uses the keys and values of the one of its name that lends."""

    def parameters(self, hidden: int, centred_norms: bool) -> Table:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        widths = {"q": {"heads": queries * (1 + self.has_output_gate)}}
        if self.sharing != "borrows":
            widths |= {letter: {"kv_heads": keys} for letter in ("k" if self.keys_are_values else "kv")}
        table: Table = {}
        for letter, width in widths.items():
            table |= projection(f"{letter}_proj", hidden=hidden, **width)
            if self.has_bias:
                table[f"{letter}_proj/bias"] = ParameterSpec.of("bias", "zeros", **width)
            if self.qk_norm and letter != "v":
                span = {"head_dim": self.head_dim} if self.qk_norm == "head" else width
                table |= norm(f"{letter}_norm", centred_norms, **span)
        return table | projection("o_proj", heads=queries, hidden=hidden)

    @property
    def kept_features(self) -> int:
        """Of each token, for the backward pass."""
        return 2 * self.head_dim * (self.heads + self.kv_heads * (self.sharing != "borrows"))


class Attention(Block):
    @nn.compact
    def __call__(self, hidden: jax.Array, context: Context, shared: dict) -> tuple[jax.Array, dict]:
        """`shared` is as in `Stream`."""
        spec: AttentionSpec = context.kind.mixer

        def in_heads(features: jax.Array, width: int = spec.head_dim) -> jax.Array:  # [batch, length, heads, width]
            return features.reshape(*hidden.shape[:2], -1, width)

        def prepared(features: jax.Array, name: str) -> jax.Array:
            if spec.qk_norm:  # its gradient needs them
                features = checkpoint_name(features, NORM_INPUTS)
            if spec.qk_norm == "projection":
                features = self.norm(name, features, self.setting.edges.axis)
            heads = self.norm(name if spec.qk_norm == "head" else None, in_heads(features))
            return rotate(heads, *context.rotation) if context.rotation else heads

        query = self.linear("q_proj", hidden)
        if spec.has_output_gate:
            query, gate = jnp.split(in_heads(query, 2 * spec.head_dim), 2, axis=-1)
        if spec.sharing == "borrows":
            key, value = shared[spec.name]
        else:
            key = self.linear("k_proj", hidden)
            key, value = (
                prepared(key, "k_norm"),
                in_heads(key if spec.keys_are_values else self.linear("v_proj", hidden)),
            )
            if spec.has_value_norm:
                value = rms_norm(value, 1.0, self.setting.architecture.rms_norm_eps)
        if spec.sharing == "lends":
            shared = shared | {spec.name: (key, value)}
        mixed = context.mix(prepared(query, "q_norm"), key, value, spec.scale)
        if spec.has_output_gate:
            gate = checkpoint_name(gate, ATTENTION_RESIDUALS)
            mixed = (mixed * nn.sigmoid(gate.astype(jnp.float32))).astype(hidden.dtype)
        return self.linear("o_proj", mixed.reshape(*hidden.shape[:2], -1)), shared
