"""Sampling with a key/value cache."""

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from models.attention.cache import KVCache
from models.attention.layout import TokenLayout
from models.decoder import Decoder, Params
from models.matmul import contract

_LENGTH_STEP = 32  # lengths are rounded up to it, so that few shapes are compiled


class Sampling(NamedTuple):
    max_tokens: int = 256
    temperature: float = 0.0
    """0 takes the likeliest token."""
    top_p: float = 1.0
    """Sample from the fewest likeliest tokens that together have this probability."""
    seed: int = 0


def stream_tokens(
    model: Decoder,
    params: Params,
    prompts: Sequence[Sequence[int]],
    stop_ids: Collection[int],
    sampling: Sampling,
    first_number: int = 0,
) -> Iterator[tuple[int, int]]:
    """`(the prompt's index, its next token)`, up to and including a stop token.

    A prompt's randomness follows from the seed and `first_number` plus its index, so batching does not change it.
    """
    lengths = np.array([len(prompt) for prompt in prompts], np.int32)
    width, slots = (int(size + -size % _LENGTH_STEP) for size in (lengths.max(), lengths.max() + sampling.max_tokens))
    # Padding lies after a prompt, in slots that its answer overwrites before any token can see them.
    tokens = np.array([[*prompt, *[0] * (width - len(prompt))] for prompt in prompts], np.int32)
    cache: KVCache | None = KVCache.empty(model.architecture, len(prompts), slots, model.dtype)
    starts, last, unfinished = np.zeros_like(lengths), lengths - 1, list(range(len(prompts)))
    for step in range(sampling.max_tokens):
        logits, cache = _next_logits(model, params, tokens, starts, last, cache)
        chosen = np.asarray(choose_tokens(logits, sampling, first_number, step))
        yield from ((index, int(chosen[index])) for index in unfinished)
        if not (unfinished := [index for index in unfinished if chosen[index] not in stop_ids]):
            return
        tokens, starts, last = chosen[:, None], lengths + step, np.zeros_like(last)


def generate(
    model: Decoder,
    params: Params,
    prompts: Sequence[Sequence[int]],
    stop_ids: Collection[int],
    sampling: Sampling,
) -> list[list[int]]:
    answers: list[list[int]] = [[] for _ in prompts]
    for index, token in stream_tokens(model, params, prompts, stop_ids, sampling):
        answers[index].append(token)
    return answers


@functools.partial(jax.jit, static_argnames="sampling")
def choose_tokens(logits: jax.Array, sampling: Sampling, first_number: int, step: int) -> jax.Array:
    """`[batch, vocabulary]` -> `[batch]`"""
    if sampling.temperature == 0:
        return logits.argmax(axis=-1)
    logits = logits / sampling.temperature
    if sampling.top_p < 1:
        ranked = jnp.sort(logits, descending=True)
        shares = jax.nn.softmax(ranked)
        lowest = jnp.where(shares.cumsum(axis=-1) - shares < sampling.top_p, ranked, jnp.inf).min(-1, keepdims=True)
        logits = jnp.where(logits >= lowest, logits, -jnp.inf)
    key = jax.random.fold_in(jax.random.key(sampling.seed), step)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, first_number + jnp.arange(len(logits)))
    return jax.vmap(jax.random.categorical)(keys, logits)


@functools.partial(jax.jit, static_argnames="model", donate_argnames="cache")
def _next_logits(
    model: Decoder, params: Params, tokens: jax.Array, starts: jax.Array, last: jax.Array, cache: KVCache
) -> tuple[jax.Array, KVCache | None]:
    """`tokens` are `[batch, length]` from the positions `starts` on, and the logits follow those at `last`."""
    layout = TokenLayout.unpacked(*tokens.shape)
    hidden, updated = model.decode(params, tokens, layout._replace(positions=layout.positions + starts[:, None]), cache)
    return contract("bh,vh->bv", hidden[jnp.arange(len(last)), last], model.head(params)), updated
