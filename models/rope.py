"""Rotary position embedding, in the half-split layout of Hugging Face weights.

Each step rounds to float32, as in `transformers`: at far positions the last bit of a frequency shows in the logits.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from horizonlm_base.errors import UserError
from configs.schema import RopeConfig
from models.token_layout import TokenLayout


class Rotation(NamedTuple):
    cos: jax.Array  # [batch, length, 1, width / 2]
    sin: jax.Array
    query_scale: jax.Array | None = None  # [batch, length, 1, 1]

    def of_queries(self) -> "Rotation":
        return self if self.query_scale is None else Rotation(self.cos * self.query_scale, self.sin * self.query_scale)


@dataclass(frozen=True)
class Rotary:
    config: RopeConfig
    width: int
    """How many of a head's first features are rotated, in pairs."""
    share: float = 1.0
    """The fraction of those pairs that rotates. The rest, with the lowest frequencies, get a frequency of 0."""
    query_growth: float = 0.0
    """A query that has `n` whole original contexts before it is multiplied by `1 + query_growth * log(1 + n)`."""
    sections: tuple[int, ...] | None = None
    """How many pairs turn with an image token's time, row and column. They take turns, and time gets the rest."""

    def __post_init__(self) -> None:
        factors = self.config.short_factor, self.config.long_factor
        if self.width % 2:
            raise UserError("model.head_dim must be even, as must its turned part: rotary embedding turns pairs.")
        if self.config.type == "longrope" and any(len(each or ()) != self.width // 2 for each in factors):
            raise UserError(f"model.rope.short_factor and long_factor need {self.width // 2} numbers each.")

    def rotation(self, layout: TokenLayout) -> Rotation:
        rope, is_turned = self.config, np.arange(self.width // 2) < int(self.share * self.width // 2)
        frequencies: np.ndarray | jax.Array = inverse_frequencies(rope, self.width) * is_turned
        if rope.long_from is not None:
            is_long = _last_positions(layout)[..., None, None] >= rope.long_from
            frequencies = jnp.where(is_long, inverse_frequencies(rope, self.width, is_long=True), frequencies)
        positions = layout.positions[..., None, None]
        if self.sections and layout.offsets is not None:
            turn, coordinate = np.divmod(np.arange(self.width // 2), 3)
            positions += layout.offsets[..., None, coordinate * (turn < np.take(self.sections, coordinate))]
        angles = positions.astype(jnp.float32) * frequencies
        contexts = layout.positions[..., None, None] // rope.original_context_len
        query_scale = 1 + self.query_growth * jnp.log1p(contexts) if self.query_growth else None
        return Rotation(jnp.cos(angles) * amplitude(rope), jnp.sin(angles) * amplitude(rope), query_scale)


def inverse_frequencies(rope: RopeConfig, width: int, is_long: bool = False) -> np.ndarray:
    """Returns the radians per position, `[width / 2]`. LongRoPE has a second set for long examples."""
    exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
    periods = (rope.theta ** exponents.astype(np.float64)).astype(np.float32)
    frequencies = 1 / periods
    if rope.factor is None:
        return frequencies
    if rope.type == "linear":
        return frequencies / rope.factor
    if rope.type == "longrope":
        return 1 / (np.array(rope.long_factor if is_long else rope.short_factor, np.float32) * periods)
    # Long waves are slowed by `factor`, short ones are kept, and those between are blended.
    if rope.type == "yarn":
        kept = 1 - _yarn_ramp(rope, width)
        return 1 / (rope.factor * periods) * (1 - kept) + frequencies * kept
    wavelengths = (1 / frequencies) * (2 * np.pi)
    turns_in_context = (1 / wavelengths) * rope.original_context_len
    kept = np.clip((turns_in_context - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor), 0, 1)
    return (1 - kept) * frequencies / rope.factor + kept * frequencies


def rotate(heads: jax.Array, rotation: Rotation) -> jax.Array:
    """Rotates `[batch, length, heads, head_dim]`, pairing feature `i` with feature `i + width / 2`."""
    cos, sin, pairs = rotation.cos, rotation.sin, rotation.cos.shape[-1]
    first, second, rest = jnp.split(heads.astype(jnp.float32), [pairs, 2 * pairs], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1).astype(heads.dtype)


def yarn_amplitude(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def amplitude(rope: RopeConfig) -> float:
    """Returns the factor of queries and keys that keeps attention as sharp over a stretched context."""
    if rope.factor is None or rope.type not in ("yarn", "longrope"):
        return 1.0
    if rope.attention_factor is not None:
        return rope.attention_factor
    if rope.type == "yarn":
        return yarn_amplitude(rope.factor)
    return math.sqrt(1 + math.log(max(rope.factor, 1), rope.original_context_len))


def _yarn_ramp(rope: RopeConfig, width: int) -> np.ndarray:
    """Rises from 0 at the pair that turns `beta_fast` times in the original context to 1 at that of `beta_slow`."""

    def pair_with(turns: float) -> float:
        return width / 2 * math.log(rope.original_context_len / (2 * math.pi * turns), rope.theta)

    first, last = pair_with(rope.beta_fast), pair_with(rope.beta_slow)
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    return np.clip((np.arange(width // 2, dtype=np.float32) - first) / (last - first or 1), 0, 1)


def _last_positions(layout: TokenLayout) -> jax.Array:
    """Returns, for each token, the highest position in its example."""

    def in_row(positions: jax.Array, segments: jax.Array) -> jax.Array:
        # Segments are counted anew, since a sampler's row numbers them by its prompts.
        numbers = jnp.cumsum(segments != jnp.roll(segments, 1))
        return jax.ops.segment_max(positions, numbers, len(segments) + 1)[numbers]

    return jax.vmap(in_row)(layout.positions, layout.segments)
