"""The vendors' fused attention kernels: cuDNN on GPUs from Ampere on, and splash on TPUs.

Both keep examples apart by a mask, and splash skips the blocks between them. cuDNN's packed layout would skip those
too, but it needs Hopper, cannot express a shared prefix, and up to JAX 0.11.0 reads the wrong keys for grouped queries.
"""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.tree_util import Partial

from models.kernels.attention import ATTENTION_RESIDUALS, Attend
from models.token_layout import TokenLayout, visibility

# Splash works in tiles of this size. With a mask, cuDNN has given NaN at lengths that are no multiple of it.
_TILE = 128
_SPLASH_BLOCKS = (512, 256, _TILE)


def cudnn_attention(layout: TokenLayout, implementation: Literal["cudnn", "xla"] = "cudnn") -> Attend:
    """`implementation="xla"` makes the same call on any platform."""
    mask = visibility(jax.tree.map(_padded, layout))[:, None]
    return Partial(functools.partial(_attend_with_cudnn, implementation), mask)


def is_cudnn_forward(primitive: Any, *_: Any, **__: Any) -> bool:
    """A `jax.checkpoint` policy that keeps cuDNN's output and softmax statistics, which JAX cannot name."""
    return primitive.name.startswith("dot_product_attention_fwd")


def _padded(array: jax.Array) -> jax.Array:
    return jnp.pad(array, [(0, 0), (0, -array.shape[1] % _TILE), *[(0, 0)] * (array.ndim - 2)])


def _attend_with_cudnn(
    implementation: Any, mask: jax.Array, query: jax.Array, key: jax.Array, value: jax.Array, scale: float
) -> jax.Array:
    length = query.shape[1]
    query, key, value = checkpoint_name((_padded(query), _padded(key), _padded(value)), ATTENTION_RESIDUALS)
    # The mask is causal already; saying so lets the kernel skip what lies above the diagonal.
    output = jax.nn.dot_product_attention(
        query, key, value, mask=mask, scale=scale, is_causal=True, implementation=implementation
    )
    return output[:, :length]


def splash_attention(layout: TokenLayout, interpret: bool = False) -> Attend:
    """With `interpret`, the kernel's code runs on any platform, slowly."""
    layout = jax.tree.map(_padded, layout)
    block = next(block for block in _SPLASH_BLOCKS if layout.segments.shape[1] % block == 0)
    sizes = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq")
    kernels = [
        splash.make_splash_mha_single_device(
            mask[None],  # one mask for all heads
            block_sizes=splash.BlockSizes(**{f"block_{size}": block for size in sizes}),  # type: ignore[arg-type]
            residual_checkpoint_name=ATTENTION_RESIDUALS,
            interpret=interpret,
        )
        for mask in visibility(layout)
    ]
    for kernel in kernels:
        # This flag only names a profiler scope, and as a leaf of the kernel's pytree it would be traced and fail.
        kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=None)
    return Partial(_attend_with_splash, kernels)


def _attend_with_splash(kernels: list, query: jax.Array, key: jax.Array, value: jax.Array, scale: float) -> jax.Array:
    scaled = (query.astype(jnp.float32) * scale).astype(query.dtype)  # the kernel does not scale
    heads_first = tuple(_padded(array).swapaxes(1, 2) for array in (scaled, key, value))
    inputs = checkpoint_name(heads_first, ATTENTION_RESIDUALS)
    rows = [kernel(*row) for kernel, *row in zip(kernels, *inputs, strict=True)]
    return jnp.stack(rows).swapaxes(1, 2)[:, : query.shape[1]]
