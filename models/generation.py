"""Greedy decoding with a key/value cache."""

import functools
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from models.attention.cache import KVCache
from models.attention.layout import TokenLayout
from models.llama import LlamaForCausalLM, Params
from models.matmul import contract


def generate_greedily(
    model: LlamaForCausalLM, params: Params, prompt: Sequence[int], stop_ids: Collection[int], max_tokens: int
) -> list[int]:
    """The continuation of `prompt`, up to and including a stop token."""
    cache = KVCache.empty(model.architecture, 1, len(prompt) + max_tokens, model.dtype)
    tokens, start = list(prompt), 0
    for _ in range(max_tokens):
        token, cache = _next_token(model, params, np.array([tokens[start:]], np.int32), start, cache)
        start = len(tokens)
        tokens.append(int(token))
        if tokens[-1] in stop_ids:
            break
    return tokens[len(prompt) :]


@functools.partial(jax.jit, static_argnames="model", donate_argnames="cache")
def _next_token(
    model: LlamaForCausalLM, params: Params, tokens: jax.Array, start: int, cache: KVCache
) -> tuple[jax.Array, KVCache | None]:
    layout = TokenLayout.unpacked(*tokens.shape)
    hidden, updated = model.decode(params, tokens, layout._replace(positions=layout.positions + start), cache)
    return jnp.argmax(contract("bh,vh->bv", hidden[:, -1], model.head(params))), updated
