"""The GPU's fused attention, for Ampere and later.

Examples are kept apart by a mask. cuDNN's packed layout would also skip the blocks between them, but it needs Hopper,
cannot express a shared prefix, and up to JAX 0.11.0 reads the wrong keys for grouped queries.
"""

import functools
from typing import Literal

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.tree_util import Partial

from models.attention.layout import ATTENTION_RESIDUALS, Attend, TokenLayout, visibility


def cudnn_attention(layout: TokenLayout, implementation: Literal["cudnn", "xla"] = "cudnn") -> Attend:
    """`implementation="xla"` makes the same call on any platform."""
    return Partial(functools.partial(_attend, implementation), visibility(layout)[:, None])


def _attend(
    implementation: Literal["cudnn", "xla"], mask: jax.Array, query: jax.Array, key: jax.Array, value: jax.Array
) -> jax.Array:
    query, key, value = checkpoint_name((query, key, value), ATTENTION_RESIDUALS)
    # The mask is causal already; saying so lets the kernel skip what lies above the diagonal.
    return jax.nn.dot_product_attention(query, key, value, mask=mask, is_causal=True, implementation=implementation)
