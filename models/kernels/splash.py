"""JAX's splash attention for TPUs, which skips the empty blocks of the mask.

Splash would take a mask that changes from batch to batch only as a whole square. So its tables are built here, and
only the partly visible blocks are written out. Their number is linear in the length.
"""

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo
from jax.tree_util import Partial

from models.kernels.attention import ATTENTION_RESIDUALS, Attend
from models.kernels.sparsity import EMPTY, PARTIAL, KeyRanges, padded
from models.token_layout import TokenLayout

_SIZES = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq")
_TILE, _BLOCK = 128, 512
_MOST_BLOCKS = 256  # The tables have an entry for each pair of blocks, and must fit the scalar memory.


def block_size(length: int) -> int:
    if length <= 2 * _BLOCK:  # Padding a short lane would cost more than small blocks do.
        return next(block for block in (_BLOCK, 2 * _TILE, _TILE) if -length % block < _TILE)
    return _BLOCK if length <= _BLOCK * _MOST_BLOCKS else 2 * _BLOCK


def most_partial_blocks(blocks: int, has_window: bool) -> int:
    """Bounds the partly visible blocks in a lane of `blocks`.

    Left of the diagonal, a block of queries sees only the example of its first token. It is partly visible in the
    3 blocks where that example begins, its prompt ends and the first token's answer begins, and in those whose keys'
    example or answer ends within it. A block of keys has 2 such ends. A window adds 2 blocks at the edge of the first
    token's answer, 2 at that of later answers, and between the edges as many as the first answer is long.
    """
    return min(blocks * (1 + 3 + 2 + 5 * has_window), blocks * (blocks + 1) // 2)


def splash_attention(layout: TokenLayout, interpret: bool = False, block: int | None = None) -> Attend:
    """With `interpret`, the kernel's code runs on any platform, slowly."""
    block = block or block_size(layout.segments.shape[1])
    ranges = KeyRanges.of(layout, block)
    room = most_partial_blocks(ranges.first.shape[1] // block, layout.earliest is not None)
    kernels = []
    for lane, blocks in enumerate(ranges.blocks(block)):
        masks = _partial_blocks(KeyRanges(*(each[lane] for each in ranges)), blocks, block, room)
        by_query = _tables(blocks, masks, by_key=False)
        kernel = splash.SplashAttentionKernel(
            by_query,
            by_query,
            _tables(blocks, masks.mT, by_key=True),
            block_sizes=splash.BlockSizes(**{f"block_{size}": block for size in _SIZES}),  # type: ignore[arg-type]
            is_mqa=False,
            save_residuals=False,
            mask_value=splash.DEFAULT_MASK_VALUE,
            attn_logits_soft_cap=None,
            residual_checkpoint_name=ATTENTION_RESIDUALS,
            mask_function=None,
            interpret=interpret,
        )
        kernels.append(kernel)
    return Partial(_attend, kernels)


def _partial_blocks(ranges: KeyRanges, blocks: jax.Array, block: int, room: int) -> jax.Array:
    """Writes out the partly visible blocks of a lane's mask, row by row, as `[room, queries, keys]`."""
    rows, columns = jnp.nonzero(blocks == PARTIAL, size=room)
    own = KeyRanges(*(each.reshape(-1, block, 1)[rows] for each in ranges))
    queries, keys = (numbers[:, None] * block + jnp.arange(block) for numbers in (rows, columns))
    return own.sees(queries[:, :, None], keys[:, None, :])


def _tables(blocks: jax.Array, masks: jax.Array, by_key: bool) -> MaskInfo:
    """At each step of the kernel's grid, the tables name the next data and mask that it needs, to prefetch them."""
    count = len(blocks)
    mask_numbers = jnp.cumsum(blocks == PARTIAL).reshape(blocks.shape) - 1
    streamed = jnp.indices(blocks.shape)[0 if by_key else 1]

    def next_needed(values: jax.Array, is_needed: jax.Array) -> jax.Array:
        values, is_needed = (each.T.ravel() if by_key else each.ravel() for each in (values, is_needed))
        steps = jax.lax.cummin(jnp.where(is_needed, jnp.arange(count**2), count**2 - 1), reverse=True)
        table = values[steps].reshape(blocks.shape).astype(jnp.int16)
        return (table.T if by_key else table)[None]

    data_next, mask_next = next_needed(streamed, blocks != EMPTY), next_needed(mask_numbers, blocks == PARTIAL)
    return MaskInfo(data_next, mask_next, blocks[None].astype(jnp.int8), masks, q_sequence=None)


def _attend(
    kernels: list, query: jax.Array, key: jax.Array, value: jax.Array, scale: float, sinks: jax.Array | None = None
) -> jax.Array:
    block = kernels[0].kwargs["block_sizes"].block_q
    scaled = (query.astype(jnp.float32) * scale).astype(query.dtype)  # The kernel does not scale.
    heads_first = tuple(padded(array, block).swapaxes(1, 2) for array in (scaled, key, value))
    inputs = checkpoint_name(heads_first, ATTENTION_RESIDUALS)
    sinks = None if sinks is None else sinks.astype(query.dtype)  # The kernel gives their gradient in this type.
    lanes = [kernel(*lane, sinks=sinks) for kernel, *lane in zip(kernels, *inputs, strict=True)]
    return jnp.stack(lanes).swapaxes(1, 2)[:, : query.shape[1]]
