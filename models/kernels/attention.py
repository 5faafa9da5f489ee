"""The interface of attention kernels, the reference that all must match, and attention over a KV cache."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.tree_util import Partial

from models.matmul import contract
from models.token_layout import TokenLayout, visibility

ATTENTION_RESIDUALS = "attention_residuals"
"""The `checkpoint_name` of what a kernel's backward pass needs from its forward pass."""
MASKED = -1e30  # A masked score is finite, so that a query that sees no key in a block gives no NaN.

Attend = Callable[[jax.Array, jax.Array, jax.Array, float], jax.Array]
"""Takes queries `[batch, length, heads, dim]`, keys and values `[batch, length, kv_heads, dim]`, and the scale."""
Backend = Callable[[TokenLayout], Attend]
"""Prepares what all layers share, such as a mask. The result is a pytree, so that it can be passed to a scan."""


@dataclass(frozen=True)
class AttentionShape:
    """All that a kernel needs to know about a layer's attention."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    """The factor of the scores, before the softmax."""
    window: int | None
    """How many tokens a token attends to, itself included."""


def plain_attention(layout: TokenLayout) -> Attend:
    """Computes attention by its formula, in float32 and with the whole matrix of scores."""
    return Partial(_masked_attention, visibility(layout))


def _masked_attention(
    visible: jax.Array, query: jax.Array, key: jax.Array, value: jax.Array, scale: float
) -> jax.Array:
    query, key, value = checkpoint_name((query, key, value), ATTENTION_RESIDUALS)
    batch, length, _, dim = query.shape
    grouped = query.reshape(batch, length, key.shape[2], -1, dim)  # [batch, queries, kv_heads, group, dim]
    scores = contract("bqhgd,bkhd->bhgqk", grouped.astype(jnp.float32), key.astype(jnp.float32)) * scale
    weights = jax.nn.softmax(jnp.where(visible[:, None, None], scores, -jnp.inf))
    return contract("bhgqk,bkhd->bqhgd", weights, value.astype(jnp.float32)).reshape(query.shape).astype(query.dtype)


class KeysValues(NamedTuple):
    """A layer's KV cache for `n` prompts or answers, each array laid out as its product reads it."""

    keys: Any  # [n, kv_heads, dim, capacity]
    values: Any  # [n, kv_heads, capacity, dim]


TOKEN_AXES = KeysValues(-1, -2)


class Groups(NamedTuple):
    """Which answers share a prompt. All prompts have equally many slots, and an answer keeps its slot."""

    prompt_lengths: Any  # [prompts]
    slots: Any
    """Each answer's slot: its prompt's index times the slots per prompt, plus its number among those answers."""
    occupants: Any
    """Each slot's answer. An empty slot names an arbitrary one."""


class _Part(NamedTuple):
    """A softmax over some of the keys. `total` and `output` are relative to the highest score, `peak`."""

    peak: jax.Array
    total: jax.Array
    output: jax.Array


def cached_attention(
    prompts: KeysValues,
    answers: KeysValues,
    groups: Groups,
    filled: jax.Array,
    window: int | None,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    scale: float,
) -> jax.Array:
    """Attends from each answer's new token, `[answers, 1, heads, dim]`, to its prompt and `filled` earlier tokens.

    A prompt's keys are stored once, and read once for all of its answers.
    """
    count, kv_heads, _, dim = prompts.values.shape
    grouped = query.reshape(len(query), kv_heads, -1, dim)  # [answers, kv_heads, queries of a key head, dim]

    def attend(queries: jax.Array, cache: KeysValues, ends: jax.Array, position: jax.Array) -> _Part:
        indices = jnp.arange(cache.keys.shape[-1])
        visible = (indices < ends) & (indices > position - window) if window else indices < ends
        scores = jnp.where(visible, contract("nhqd,nhdk->nhqk", queries, cache.keys) * scale, MASKED)
        weights = jnp.exp(scores - (peak := scores.max(axis=-1, keepdims=True)))
        output = contract("nhqk,nhkd->nhqd", weights.astype(query.dtype), cache.values)
        return _Part(peak, weights.sum(axis=-1, keepdims=True), output)

    def by_answer(array: jax.Array) -> jax.Array:  # [prompts, kv_heads, slots * queries, …] -> [answers, …]
        by_slot = array.reshape(count, kv_heads, -1, grouped.shape[2], array.shape[-1]).swapaxes(1, 2)
        return by_slot.reshape(-1, *by_slot.shape[2:])[groups.slots]

    in_slots = grouped[groups.occupants].reshape(count, -1, *grouped.shape[1:]).swapaxes(1, 2)
    lengths = groups.prompt_lengths[:, None, None, None]
    shared = attend(in_slots.reshape(count, kv_heads, -1, dim), prompts, lengths, lengths + filled)
    # The new token is a part of its own, so the layers only read the cache, and one write a step serves them all.
    own_score = (grouped.astype(jnp.float32) * key.swapaxes(1, 2)).sum(axis=-1, keepdims=True) * scale
    parts = [
        _Part(*map(by_answer, shared)),
        attend(grouped, answers, filled, filled),
        _Part(own_score, jnp.ones_like(own_score), value.swapaxes(1, 2)),
    ]
    peak = jnp.max(jnp.stack([part.peak for part in parts]), axis=0)
    total = sum(jnp.exp(part.peak - peak) * part.total for part in parts)
    output = sum(jnp.exp(part.peak - peak) * part.output for part in parts)
    return jnp.reshape(output / total, query.shape).astype(query.dtype)
