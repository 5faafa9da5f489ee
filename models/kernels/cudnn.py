"""NVIDIA's fused attention, from Ampere on. A mask keeps examples apart, and all of the lower triangle is computed.

cuDNN's packed layout would skip what lies between examples. But it cannot express a shared prompt, its statistics
take room for every example at the full length, and up to JAX 0.11.0 it reads the wrong keys for grouped queries.
"""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.tree_util import Partial

from models.kernels.attention import ATTENTION_RESIDUALS, Attend
from models.kernels.sparsity import padded
from models.token_layout import TokenLayout, visibility

TILE = 128  # With a mask, cuDNN has given NaN at lengths that are no multiple of this.
HEAD_MULTIPLE = 8
LONGEST_MASKED_LANE = 8192
"""The longest lane for which a mask with an entry for each pair of tokens is worth its memory."""


def cudnn_attention(layout: TokenLayout, implementation: Literal["cudnn", "xla"] = "cudnn") -> Attend:
    """`implementation="xla"` makes the same call on any platform."""
    mask = visibility(jax.tree.map(lambda array: padded(array, TILE), layout))[:, None]
    return Partial(functools.partial(_attend, implementation, layout.ahead is None), mask)


def is_cudnn_forward(primitive: Any, *_: Any, **__: Any) -> bool:
    """A `jax.checkpoint` policy that keeps cuDNN's output and softmax statistics, which JAX cannot name."""
    return primitive.name.startswith("dot_product_attention_fwd")


def _attend(
    implementation: Any,
    is_causal: bool,
    mask: jax.Array,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    scale: float,
    sinks: Any = None,
) -> jax.Array:
    inputs = checkpoint_name([padded(array, TILE) for array in (query, key, value)], ATTENTION_RESIDUALS)
    if sinks is not None:
        mask, *inputs = _with_a_sink_key(mask, *inputs, scores=sinks / scale)
    # Where the mask is causal, saying so lets the kernel skip what lies above the diagonal.
    output = jax.nn.dot_product_attention(
        inputs[0], inputs[1], inputs[2], mask=mask, scale=scale, is_causal=is_causal, implementation=implementation
    )
    return output[:, 0 if sinks is None else TILE :][:, : query.shape[1], :, : query.shape[3]]


def _with_a_sink_key(mask: jax.Array, *inputs: jax.Array, scores: jax.Array) -> list[jax.Array]:
    """JAX gives cuDNN no sinks. So a lane starts with one more key, which all queries see, and whose value is 0.

    Heads get further features. There, only that key has ones, and each query has its head's score as the sum of two
    numbers, since one would round it.
    """
    query, key, value = (jnp.pad(array, [(0, 0), (TILE, 0), (0, 0), (0, HEAD_MULTIPLE)]) for array in inputs)
    rounded = jax.lax.stop_gradient(jax.lax.reduce_precision(scores, 8, jnp.finfo(query.dtype).nmant))
    is_first, features = jnp.arange(query.shape[1]) == 0, jnp.arange(query.shape[3]) - inputs[0].shape[3]
    extra = rounded[:, None] * (features == 0) + (scores - rounded)[:, None] * (features == 1)
    return [
        jnp.pad(mask, [(0, 0), (0, 0), (TILE, 0), (TILE, 0)]) | is_first,
        (query + extra).astype(query.dtype),
        jnp.where(is_first[:, None, None] & (features >= 0), 1, key),
        value,
    ]
