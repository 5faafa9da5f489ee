"""The table of kernels for paged attention, and JAX's own for TPUs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from models.kernels.attention import AttentionShape
from models.kernels.paged import NO_PAGE, FusedPagedKernel, OrderedPagedKernel, PagedKernel, PageTable, PlainPagedKernel
from sharding.platforms import Platform

PLAIN = "xla"
_TPU_BLOCK_BYTES, _TPU_QUERIES = 2**21, 16  # The kernel holds two blocks of pages, and may have only 16 MiB.
_TPU_TABLE_ENTRIES = 2**16  # The table lies in the scalar memory, so a larger one takes several calls.


@dataclass(frozen=True)
class TPUPagedKernel(FusedPagedKernel):
    def takes(self, kind: AttentionShape) -> bool:
        """A token's heads must fill whole tiles. JAX's kernel has no sinks."""
        return (kind.kv_heads in (1, 2, 4) or kind.kv_heads % 8 == 0) and not kind.has_sinks

    def attend(
        self,
        kind: AttentionShape,
        pool: Any,
        layer: Any,
        table: PageTable,
        lengths: jax.Array,
        query: jax.Array,
        sinks: Any = None,
    ) -> jax.Array:
        from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

        (rows, columns), page_bytes = table.pages.shape, pool.nbytes // (pool.shape[0] * pool.shape[1])
        pages = jnp.where(table.pages == NO_PAGE, 0, table.pages) + layer * pool.shape[1]

        def attend(own: slice) -> jax.Array:
            count = len(lengths[own])
            return ragged_paged_attention(
                self.widened(query[own]),
                jax.lax.collapse(pool, 0, 2),
                jnp.maximum(lengths[own], 1),  # It takes no empty row.
                pages[own],
                jnp.arange(count + 1),
                jnp.full(1, count),
                sm_scale=kind.scale,
                sliding_window=kind.window,
                num_kv_pages_per_block=max(1, min(columns, _TPU_BLOCK_BYTES // page_bytes)),
                num_queries_per_block=min(count, _TPU_QUERIES),
            )

        size = max(1, _TPU_TABLE_ENTRIES // columns)
        return jnp.concatenate([attend(slice(at, at + size)) for at in range(0, rows, size)])[..., : kind.head_dim]


def _hopper_kernel(platform: Platform) -> PagedKernel:
    from models.kernels.paged_hopper import HopperPagedKernel  # Importing Mosaic takes time, and few runs need it.

    return HopperPagedKernel(platform)


class PagedBackend(NamedTuple):
    build: Callable[[Platform], PagedKernel]
    runs_on: Callable[[Platform], bool]


PAGED_BACKENDS = {
    "paged_mosaic": PagedBackend(_hopper_kernel, lambda platform: platform.is_hopper),
    "ragged_paged": PagedBackend(TPUPagedKernel, lambda platform: platform.name == "tpu" and not platform.is_simulated),
    PLAIN: PagedBackend(PlainPagedKernel, lambda _: True),
}
"""The kernels by their names in `Platform.paged_kernel`, in the order of choice."""


def paged_candidates(platform: Platform, kinds: Iterable[AttentionShape], dtype: Any) -> list[str]:
    """Lists the kernels that can run for some of these layers. The plain form is always among them."""
    fused = (name for name, each in PAGED_BACKENDS.items() if name != PLAIN and each.runs_on(platform))
    names = [name for name in fused if any(map(PAGED_BACKENDS[name].build(platform).takes, kinds))]
    return [*(names if dtype == jnp.bfloat16 else ()), PLAIN]


def paged_kernel(platform: Platform, kind: AttentionShape) -> PagedKernel:
    """Returns the platform's kernel for a device's share of a layer, or the plain form if it does not take that."""
    kernel = PAGED_BACKENDS[platform.paged_kernel].build(platform)
    if not platform.is_batch_invariant:
        return kernel if kernel.takes(kind) else PlainPagedKernel(platform)
    # A fused kernel's blocks start at a row's first page, and when a window gives that up depends on the bursts.
    is_fit = platform.paged_kernel != PLAIN and kernel.takes(kind) and not kind.window
    return kernel if is_fit else OrderedPagedKernel(platform)
