"""The TPU's fused attention. Its dynamic mask lets it skip the blocks between examples."""

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.tree_util import Partial

from models.attention.layout import ATTENTION_RESIDUALS, Attend, TokenLayout, visibility

_LANES = 128
_BLOCKS = (512, 256, _LANES)


def splash_attention(layout: TokenLayout, interpret: bool = False) -> Attend:
    """`interpret` runs the kernel's code on any platform, slowly."""
    layout = jax.tree.map(lambda array: jnp.pad(array, ((0, 0), (0, -array.shape[1] % _LANES))), layout)
    block = next(block for block in _BLOCKS if layout.segments.shape[1] % block == 0)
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
    return Partial(_attend, kernels)


def _attend(kernels: list, query: jax.Array, key: jax.Array, value: jax.Array, scale: float) -> jax.Array:
    length = query.shape[1]

    def heads_first(array: jax.Array) -> jax.Array:  # [batch, heads, padded length, dim]
        return jnp.pad(array, ((0, 0), (0, -length % _LANES), (0, 0), (0, 0))).swapaxes(1, 2)

    scaled = (query.astype(jnp.float32) * scale).astype(query.dtype)  # the kernel does not scale
    inputs = checkpoint_name(tuple(map(heads_first, (scaled, key, value))), ATTENTION_RESIDUALS)
    rows = [kernel(*row) for kernel, *row in zip(kernels, *inputs, strict=True)]
    return jnp.stack(rows).swapaxes(1, 2)[:, :length]
