"""Paged attention for Hopper, in Mosaic GPU. A program streams one row's pages of one key head past its queries.

cuDNN's paged call needs room for every answer at the longest length, and JAX ships no such kernel for Mosaic GPU.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from models.kernels.attention import MASKED, AttentionShape, softmax_beside
from models.kernels.hopper import ROWS, along, filled, plgpu, plus_product, product, require_mosaic, shared_matrices
from models.kernels.paged import PAGED_ATTENTION, FusedPagedKernel, PageTable

_STAGES = 2
_TILE_ROWS = 8
_PROGRAMS, _MOST_SPLITS = 512, 8
"""With few rows, each one's pages are split among several programs, so that about this many fill the card."""
_WIDEST_HEAD = 256


@dataclass(frozen=True)
class HopperPagedKernel(FusedPagedKernel):
    dim_multiple = 64

    def takes(self, kind: AttentionShape) -> bool:
        return kind.head_dim <= _WIDEST_HEAD and kind.heads // kind.kv_heads <= ROWS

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
        require_mosaic()
        rows, kv_heads, dim = len(query), pool.shape[3] // 2, pool.shape[4]
        grouped = self.widened(query).reshape(rows, kv_heads, -1, dim)
        splits = min(_MOST_SPLITS, max(1, _PROGRAMS // (rows * kv_heads)))
        arrays = grouped, pool, jnp.full(1, layer, jnp.int32), table.pages, lengths
        outputs, *log_totals = _attend(kind, splits, self.platform.is_simulated, *arrays)
        if log_totals:
            by_split = jnp.moveaxis(log_totals[0][..., : grouped.shape[2]], 0, -1)
            shares = softmax_beside(by_split, None if sinks is None else sinks.reshape(kv_heads, -1))
            outputs = (outputs * jnp.moveaxis(shares, -1, 0)[..., None]).sum(axis=0)
        return outputs.reshape(rows, -1, dim)[..., : kind.head_dim].astype(query.dtype)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _attend(kind: AttentionShape, splits: int, interpret: bool, query: Any, pool: Any, *rest: Any) -> Any:
    """Returns the outputs `[splits, rows, kv_heads, group, dim]`, and their log-totals if they must be weighed."""
    (rows, kv_heads, group, dim), page = query.shape, pool.shape[2]
    # A product has 64 rows, so most of them idle. Reading the pages takes longer all the same.
    query = jnp.pad(query, [(0, 0), (0, 0), (0, -group % _TILE_ROWS), (0, 0)])
    factor, window, is_weighed = kind.scale * math.log2(math.e), kind.window, splits > 1 or kind.has_sinks
    dtype = jnp.float32 if is_weighed else query.dtype

    def body(query: Any, pool: Any, layer: Any, pages: Any, lengths: Any, outputs: Any, *refs: Any) -> None:
        *log_totals, queries, keys, values, result, query_arrived, arrived = refs
        head, row, split = map(lax.axis_index, ("head", "row", "split"))
        end = lengths[row]
        start = jnp.maximum(end - window, 0) if window else jnp.int32(0)
        first, last = lax.div(start, jnp.int32(page)), lax.div(end + page - 1, jnp.int32(page))
        share = lax.div(last - first + splits - 1, jnp.int32(splits))
        first += split * share
        turns = jnp.maximum(jnp.minimum(share, last - first), 0)

        def fetch(turn: Any) -> None:
            slot, number = lax.rem(turn, jnp.int32(_STAGES)), pages[row, first + turn]
            for part, ring in enumerate((keys, values)):
                plgpu.copy_gmem_to_smem(pool.at[layer[0], number, :, 2 * head + part], ring.at[slot], arrived.at[slot])

        def add_page(turn: jax.Array, carry: tuple) -> tuple:
            (output, peak, total), slot = carry, lax.rem(turn, jnp.int32(_STAGES))
            plgpu.barrier_wait(arrived.at[slot])
            places = plgpu.broadcasted_iota(jnp.int32, (ROWS, page), 1, layout=plgpu.Layout.WGMMA)
            places += (first + turn) * page
            scores = jnp.where((places >= start) & (places < end), product(queries, keys.at[slot]) * factor, -jnp.inf)
            new_peak = jnp.maximum(peak, scores.max(axis=1))
            weights, shrink = jnp.exp2(scores - along(0, new_peak, scores)), jnp.exp2(peak - new_peak)
            output = plus_product(output * along(0, shrink, output), weights, values.at[slot], interpret)
            plgpu.commit_smem()  # All warps must have read the slot before a copy overwrites it.
            pl.when(turn + _STAGES < turns)(lambda: fetch(turn + _STAGES))
            return output, new_peak, total * shrink + weights.sum(axis=1)

        for turn in range(_STAGES):
            pl.when(turn < turns)(functools.partial(fetch, jnp.int32(turn)))
        queries[...] = filled((ROWS, dim), 0).astype(queries.dtype)
        plgpu.commit_smem()
        plgpu.copy_gmem_to_smem(query.at[row, head], queries.at[pl.ds(0, query.shape[2])], query_arrived)
        plgpu.barrier_wait(query_arrived)
        nothing = filled((ROWS, dim), 0), filled((ROWS,), MASKED), filled((ROWS,), 0)
        output, peak, total = lax.fori_loop(0, turns, add_page, nothing)
        total = jnp.maximum(total, 1)  # Only without a page is it below 1.
        for each in log_totals:
            each[split, row, head] = peak * math.log(2) + jnp.log(total)
        result[...] = (output * along(0, 1 / total, output)).astype(dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(result.at[pl.ds(0, group)], outputs.at[split, row, head])
        plgpu.wait_smem_to_gmem(0)

    results = [jax.ShapeDtypeStruct((splits, rows, kv_heads, group, dim), dtype)]
    results += [jax.ShapeDtypeStruct((splits, rows, kv_heads, ROWS), jnp.float32)] * is_weighed
    scratch = [
        shared_matrices((ROWS, dim)),
        *[shared_matrices((_STAGES, page, dim))] * 2,
        plgpu.SMEM((ROWS, dim), dtype),
        plgpu.Barrier(),
        plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES),
    ]
    return plgpu.kernel(
        body,
        out_type=results,
        scratch_types=scratch,
        grid=(rows, splits, kv_heads),
        grid_names=("row", "split", "head"),
        kernel_name=PAGED_ATTENTION,
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
    )(query, pool, *rest)
