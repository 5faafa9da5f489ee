"""Drawing tokens from logits, with a temperature, top-k, top-p and min-p."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sharding import hosts

_BLOCK = 256


class Filters(NamedTuple):
    """They apply in this order, as in `transformers`. `Sampling` explains them."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


class Drawn(NamedTuple):
    tokens: Any
    log_probs: Any
    """They are taken before the filters and at the temperature (1 if that is 0), as training computes them."""
    entropies: Any


def random_keys(identities: Iterable[Sequence[int]]) -> np.ndarray:
    """Returns a key `[answers, 2]` for each answer, which depends only on the numbers that identify it."""
    states = [np.random.SeedSequence([part % 2**64 for part in each]).generate_state(2) for each in identities]
    return np.array(states, np.uint32).reshape(-1, 2)


def draw(logits: jax.Array, keys: jax.Array, steps: jax.Array, filters: Filters) -> Drawn:
    """Draws one token for each answer, from `logits` `[answers, vocabulary]`, `keys` and the tokens it has drawn."""
    temperature, top_k, top_p, min_p = filters

    def draw_one(logits: jax.Array, key: jax.Array, step: jax.Array) -> Drawn:
        padded = jnp.pad(logits, (0, -len(logits) % _BLOCK), constant_values=jnp.finfo(logits.dtype).min / 2)
        shifted = (padded - logits.max()).reshape(-1, _BLOCK)
        weights = jnp.exp(shifted)
        total = weights.sum(axis=-1).sum()
        if temperature:
            key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), step)
            kept = (
                jnp.where(shifted >= _kth_largest(shifted, top_k), weights, 0) if 0 < top_k < len(logits) else weights
            )
            mass = top_p * kept.sum(axis=-1).sum()
            kept = jnp.where(kept >= min_p, kept, 0) if min_p else kept  # The largest weight is 1.
            token = _from_nucleus(kept, mass, key) if top_p < 1 else _by_weight(kept, key)
        else:
            token = logits.argmax()
        entropy = jnp.log(total) - (weights * shifted).sum(axis=-1).sum() / total
        token = jnp.minimum(token, len(logits) - 1)  # logits that are not finite could choose the padding
        return Drawn(token, logits[token] - logits.max() - jnp.log(total), entropy)

    return jax.vmap(draw_one)(logits / (temperature or 1), keys, steps)


def require_finite(log_probs: np.ndarray) -> None:
    if not np.isfinite(log_probs).all():
        raise hosts.SharedError(
            "The model's probabilities are not finite, so it cannot answer: its weights hold NaN, or they overflow. "
            "Take an earlier checkpoint, or train again with a lower learning rate."
        )


def _kth_largest(blocks: jax.Array, k: int) -> jax.Array:
    """The `k` largest values lie in the `k` blocks with the largest maxima, so only those are sorted."""
    _, best = jax.lax.top_k(blocks.max(axis=-1), min(k, len(blocks)))
    return jax.lax.top_k(blocks[best].ravel(), k)[0][-1]


def _by_weight(weights: jax.Array, key: jax.Array) -> jax.Array:
    """Draws a block and then a token in it, which needs few random numbers and is seldom changed by rounding."""
    for_block, for_token = jax.random.split(key)
    block = jax.random.categorical(for_block, jnp.log(weights.sum(axis=-1)))
    return block * _BLOCK + jax.random.categorical(for_token, jnp.log(weights[block]))


def _from_nucleus(weights: jax.Array, mass: jax.Array, key: jax.Array) -> jax.Array:
    """Samples top-p by rejection, without a sort. A rejected token also rules out all that are no likelier."""

    def redraw(state: tuple) -> tuple:
        attempt, _, floor, _ = state
        token = _by_weight(jnp.where(weights > floor, weights, 0), jax.random.fold_in(key, attempt))
        own = weights[token // _BLOCK, token % _BLOCK]
        return attempt + 1, token, own, jnp.where(weights > own, weights, 0).sum(axis=-1).sum()

    start: tuple = 0, 0, 0.0, math.inf  # the attempt, its token, that token's weight, and the weight above it
    # The likeliest token always passes, also if weights that are not finite have left no mass.
    return jax.lax.while_loop(lambda state: (state[3] >= mass) & (state[3] > 0), redraw, start)[1]
