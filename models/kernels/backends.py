"""The table of attention kernels: where each runs, which layers it takes, and how much work it does."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from models.kernels import blockwise, cudnn, splash
from models.kernels.attention import Attend, AttentionShape, Backend, plain_attention
from models.kernels.sparsity import EMPTY, KeyRanges
from models.token_layout import TokenLayout
from sharding.chips import H100_SUSTAINED
from sharding.platforms import Platform

# Outside a fused kernel, each score makes several trips through the device's memory.
_FORWARD_BYTES, _BACKWARD_BYTES = 18, 28


def _live(is_live: np.ndarray) -> np.ndarray:
    return is_live


@dataclass(frozen=True)
class Kernel:
    """One implementation of attention, with its limits and its costs."""

    build: Callable[..., Attend]
    block: Callable[[int, Platform], int]
    """Gives the size of its blocks in a lane of some length."""
    visits: Callable[[np.ndarray], np.ndarray] = _live
    """Maps the blocks that have a visible pair, `[lanes, queries, keys]`, to those that it computes."""
    options: Callable[[Platform], dict[str, Any]] = lambda _: {}
    """Gives the keyword arguments of `build` on a platform."""
    runs_on: Callable[[Platform], bool] = lambda _: True
    is_fused: bool = False
    """A fused kernel takes bfloat16 and heads up to some width, and is checked on the devices before it is used."""
    longest_lane: float = math.inf
    head_multiple: int = 1
    is_only_causal: bool = False
    """Layers in which an image's tokens attend to later ones then use `blockwise` instead."""
    backward_products: Callable[[int], int] = lambda _: 5
    """Gives the matrix products for each block of the backward pass, by the head's width. The forward pass has 2."""

    def __call__(self, layout: TokenLayout) -> Attend:
        return self.build(layout)

    def takes(self, head_dim: int, platform: Platform) -> bool:
        """Layers with other heads use `blockwise` instead."""
        return not self.is_fused or (head_dim <= platform.widest_fused_head and head_dim % self.head_multiple == 0)


def _interpreted_elsewhere(platform: Platform) -> dict[str, Any]:
    return {"interpret": True} if platform.is_simulated else {}


def _block_sparse() -> Any:
    from models.kernels import block_sparse  # Importing Mosaic takes time, and few runs need it.

    return block_sparse


BACKENDS = {
    "cudnn": Kernel(
        cudnn.cudnn_attention,
        block=lambda *_: cudnn.TILE,
        visits=lambda is_live: np.tril(np.ones_like(is_live)),
        options=lambda platform: {"implementation": "xla"} if platform.is_simulated else {},
        runs_on=lambda platform: platform.kernel == "cudnn",
        is_fused=True,
        longest_lane=cudnn.LONGEST_MASKED_LANE,
        head_multiple=cudnn.HEAD_MULTIPLE,
    ),
    "splash": Kernel(
        splash.splash_attention,
        block=lambda length, _: splash.block_size(length),
        options=_interpreted_elsewhere,
        runs_on=lambda platform: platform.kernel == "splash",
        is_fused=True,
        is_only_causal=True,
        backward_products=lambda _: 7,
    ),
    "block_sparse": Kernel(
        lambda layout, **options: _block_sparse().block_sparse_attention(layout, **options),
        block=lambda *_: _block_sparse().BLOCK,
        options=_interpreted_elsewhere,
        runs_on=lambda platform: platform.is_hopper,
        is_fused=True,
        is_only_causal=True,
        backward_products=lambda head_dim: _block_sparse().backward_products(head_dim),
    ),
    "blockwise": Kernel(
        blockwise.blockwise_attention,
        block=blockwise.block_size,
        visits=lambda is_live: np.broadcast_to(is_live.any(axis=0), is_live.shape),
        options=lambda platform: {"platform": platform},
    ),
    "plain": Kernel(plain_attention, block=lambda length, _: length),
}
"""The kernels by their names in `model.attention_backend`, in the order of choice: the vendor's, JAX's, and ours."""


class HasAttention(Protocol):
    """The part of an `Architecture` that matters to a kernel."""

    @property
    def attentions(self) -> Sequence[AttentionShape]: ...


def backend_for(name: str, platform: Platform) -> Backend:
    kernel = BACKENDS[name]
    backend = functools.partial(kernel.build, **kernel.options(platform))
    if not kernel.is_fused:
        return backend
    attend, fallback = functools.partial(_by_head_size, kernel, platform), backend_for("blockwise", platform)

    def build(layout: TokenLayout) -> Attend:
        if kernel.is_only_causal and layout.ahead is not None:
            return fallback(layout)
        return Partial(attend, backend(layout), fallback(layout))

    return build


def describe_backend(name: str, platform: Platform, architecture: HasAttention) -> str:
    others = sorted(size for size in head_sizes(architecture) if not BACKENDS[name].takes(size, platform))
    return f"{name} attention" + "".join(f" (blockwise in the layers with heads of {size})" for size in others)


def head_sizes(architecture: HasAttention) -> set[int]:
    return {each.head_dim for each in architecture.attentions}


def _by_head_size(
    kernel: Kernel, platform: Platform, fused: Attend, fallback: Attend, query: jax.Array, *rest: Any, **sinks: Any
) -> jax.Array:
    return (fused if kernel.takes(query.shape[-1], platform) else fallback)(query, *rest, **sinks)


def fused_kernels(platform: Platform) -> dict[str, Kernel]:
    return {name: kernel for name, kernel in BACKENDS.items() if kernel.is_fused and kernel.runs_on(platform)}


def attention_candidates(platform: Platform, architecture: HasAttention, dtype: Any, length: int) -> list[str]:
    """Lists the kernels that `auto` may choose for lanes of `length`, in the order of choice."""
    fused = [
        name
        for name, kernel in fused_kernels(platform).items()
        if length <= kernel.longest_lane and any(kernel.takes(size, platform) for size in head_sizes(architecture))
    ]
    return [*(fused if dtype == jnp.bfloat16 else ()), "blockwise"]  # In float32 they either round or refuse.


class AttentionWork(NamedTuple):
    """What one layer's attention does for one micro-batch."""

    backend: str
    """The kernel that this layer uses, which is `blockwise` if the chosen one does not take its heads."""
    needed_pairs: float
    """The pairs of a query and a key that it attends to, in one head and one pass."""
    computed_pairs: float
    turns_per_loop: float
    """How many blocks of keys a block of queries visits, on average."""
    forward_seconds: float
    """An estimate for all heads on an H100, without launches."""
    backward_seconds: float

    @property
    def seconds(self) -> float:
        return self.forward_seconds + self.backward_seconds


def attention_work(name: str, platform: Platform, kind: AttentionShape, layout: TokenLayout) -> AttentionWork:
    """Counts the work on a micro-batch `[lanes, length]`, or its mean over several, `[samples, lanes, length]`."""
    name = name if BACKENDS[name].takes(kind.head_dim, platform) else "blockwise"
    kernel, (*_, lanes, length) = BACKENDS[name], layout.segments.shape
    block, layout = kernel.block(length, platform), jax.tree.map(lambda array: array.reshape(-1, length), layout)
    keys_seen, is_live = jax.device_get(_survey(layout.within_window(kind.window), block))
    visited = np.stack([kernel.visits(each) for each in is_live.reshape(-1, lanes, *is_live.shape[1:])])
    needed, computed = keys_seen.sum(dtype=float) / len(visited), visited.sum(dtype=float) * block**2 / len(visited)

    def seconds(products: int, score_bytes: int) -> float:
        flops, rates = 2 * products * kind.head_dim, H100_SUSTAINED
        each = flops / rates.fused_flops if kernel.is_fused else flops / rates.dense_flops + score_bytes / rates.bytes
        return float(computed * kind.heads * each)

    passes = seconds(2, _FORWARD_BYTES), seconds(kernel.backward_products(kind.head_dim), _BACKWARD_BYTES)
    return AttentionWork(name, float(needed), float(computed), float(visited.sum(axis=-1).mean()), *passes)


@functools.partial(jax.jit, static_argnums=1)
def _survey(layout: TokenLayout, block: int) -> tuple[jax.Array, jax.Array]:
    keys_seen = KeyRanges.of(layout).count_keys(0, layout.segments.shape[1])
    return keys_seen * (layout.segments > 0), KeyRanges.of(layout, block).blocks(block) != EMPTY
