"""The GPU's fused attention, for Ampere and later.

Examples are kept apart by a mask. cuDNN's packed layout would also skip the blocks between them, but it needs Hopper,
cannot express a shared prefix, and up to JAX 0.11.0 reads the wrong keys for grouped queries.
"""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.tree_util import Partial

from models.attention.layout import ATTENTION_RESIDUALS, Attend, TokenLayout, visibility

_BLOCK = 128  # with a mask, cuDNN refuses odd lengths, and has given NaN at others that end within a block


def cudnn_attention(layout: TokenLayout, implementation: Literal["cudnn", "xla"] = "cudnn") -> Attend:
    """`implementation="xla"` makes the same call on any platform."""
    return Partial(functools.partial(_attend, implementation), visibility(jax.tree.map(_padded, layout))[:, None])


def is_cudnn_forward(primitive: Any, *_: Any, **__: Any) -> bool:
    """A policy that keeps the kernel's output and softmax statistics. JAX gives no way to name the latter."""
    return primitive.name.startswith("dot_product_attention_fwd")


def _padded(array: jax.Array) -> jax.Array:
    return jnp.pad(array, [(0, 0), (0, -array.shape[1] % _BLOCK), *[(0, 0)] * (array.ndim - 2)])


def _attend(
    implementation: Literal["cudnn", "xla"],
    mask: jax.Array,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    scale: float,
) -> jax.Array:
    length = query.shape[1]
    query, key, value = checkpoint_name((_padded(query), _padded(key), _padded(value)), ATTENTION_RESIDUALS)
    # The mask is causal already; saying so lets the kernel skip what lies above the diagonal.
    output = jax.nn.dot_product_attention(
        query, key, value, mask=mask, scale=scale, is_causal=True, implementation=implementation
    )
    return output[:, :length]
