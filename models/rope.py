"""Rotary position embedding, in the half-split layout of Hugging Face weights."""

import jax
import jax.numpy as jnp
import numpy as np

from configs.schema import RopeConfig


def inverse_frequencies(rope: RopeConfig, head_dim: int) -> np.ndarray:
    """Radians a position, `[head_dim / 2]`.

    Each step rounds to float32, as in `transformers`: at far positions the last bit of a frequency shows in the logits.
    """
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    frequencies = 1 / (rope.theta ** exponents.astype(np.float64)).astype(np.float32)
    if rope.factor is None:
        return frequencies
    # llama3: long waves are slowed by `factor`, short ones are kept, and those between are blended.
    wavelengths = (1 / frequencies) * (2 * np.pi)
    turns_in_context = (1 / wavelengths) * rope.original_context_len
    kept = np.clip((turns_in_context - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor), 0, 1)
    return (1 - kept) * frequencies / rope.factor + kept * frequencies


def rotation(rope: RopeConfig, head_dim: int, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Cosines and sines `[batch, length, 1, head_dim / 2]` for positions `[batch, length]`."""
    angles = positions[..., None, None].astype(jnp.float32) * inverse_frequencies(rope, head_dim)
    return jnp.cos(angles), jnp.sin(angles)


def rotate(heads: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """Turn `[batch, length, heads, head_dim]`, pairing feature `i` with feature `i + head_dim / 2`."""
    first, second = jnp.split(heads.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(heads.dtype)
