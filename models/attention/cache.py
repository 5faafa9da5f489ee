"""Attention of each answer's newest token, over its prompt's keys and values and over its own earlier ones."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from models.matmul import contract

_MASKED = -1e30  # finite, so that a part of which nothing is seen gives no NaN


class KeysValues(NamedTuple):
    """In a layer's cache, each is stored as its product reads it. `n` counts prompts, or answers."""

    keys: Any
    """`[n, kv_heads, dim, slots]`"""
    values: Any
    """`[n, kv_heads, slots, dim]`"""


SLOT_AXES = KeysValues(-1, -2)


class Groups(NamedTuple):
    """Which answers share a prompt. Each prompt has as many seats, and an answer keeps its seat."""

    prompt_lengths: Any
    """`[prompts]`"""
    seats: Any
    """`[answers]`: the prompt's index times the seats of a prompt, plus the answer's number."""
    occupants: Any
    """`[prompts * seats]`: the answer in each seat, or any answer where it is empty."""


class _Part(NamedTuple):
    """A softmax over some of the keys: `[…, 1]`, `[…, 1]` and `[…, dim]`, with the last two relative to the first."""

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
    """The new tokens are `[answers, 1, heads, dim]`, and come after the `filled` slots of every answer.

    A prompt's keys are stored once, and read once for all of its answers.
    """
    count, kv_heads, _, dim = prompts.values.shape
    grouped = query.reshape(len(query), kv_heads, -1, dim)  # [answers, kv_heads, queries of a key head, dim]

    def attend(queries: jax.Array, cache: KeysValues, ends: jax.Array, position: jax.Array) -> _Part:
        slots = jnp.arange(cache.keys.shape[-1])
        visible = (slots < ends) & (slots > position - window) if window else slots < ends
        scores = jnp.where(visible, contract("nhqd,nhdk->nhqk", queries, cache.keys) * scale, _MASKED)
        weights = jnp.exp(scores - (peak := scores.max(axis=-1, keepdims=True)))
        output = contract("nhqk,nhkd->nhqd", weights.astype(query.dtype), cache.values)
        return _Part(peak, weights.sum(axis=-1, keepdims=True), output)

    def by_answer(array: jax.Array) -> jax.Array:  # [prompts, kv_heads, seats * queries, …] -> [answers, …]
        by_seat = array.reshape(count, kv_heads, -1, grouped.shape[2], array.shape[-1]).swapaxes(1, 2)
        return by_seat.reshape(-1, *by_seat.shape[2:])[groups.seats]

    seated = grouped[groups.occupants].reshape(count, -1, *grouped.shape[1:]).swapaxes(1, 2)
    lengths = groups.prompt_lengths[:, None, None, None]
    shared = attend(seated.reshape(count, kv_heads, -1, dim), prompts, lengths, lengths + filled)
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
