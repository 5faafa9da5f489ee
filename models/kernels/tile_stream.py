"""The frame of the block-sparse kernels: a Mosaic GPU program owns some tokens, and the others stream past in tiles."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from models.kernels.hopper import ROWS, along, plgpu, shared_matrices, vector
from models.kernels.sparsity import EMPTY, FULL, PARTIAL, KeyRanges

BLOCK = 128
"""The mask is skipped or visited in square blocks of this size."""
SWIZZLE = 64  # This many bfloat16 features fill the 128 bytes over which shared memory is swizzled.


class Schedule(NamedTuple):
    """For each block of a lane, the blocks of the other side that it visits. Those that need the mask come first."""

    order: Any  # [lanes, blocks, blocks]
    masked: Any  # [lanes, blocks]
    visited: Any

    @classmethod
    def of(cls, blocks: jax.Array) -> "Schedule":
        order = jnp.argsort(jnp.where(blocks == EMPTY, FULL + 1, blocks)).astype(jnp.int32)
        return cls(order, *(each.sum(axis=-1, dtype=jnp.int32) for each in (blocks == PARTIAL, blocks != EMPTY)))


class Tiling(NamedTuple):
    """A kernel's use of a multiprocessor. Larger values would spill registers or overflow shared memory."""

    warpgroups: int
    tile: int
    """This many tokens of the other side are multiplied at a time."""
    stages: int
    """This many tiles are in shared memory or on their way there."""


class Tile(NamedTuple):
    """Some tokens of the other side, in shared memory."""

    start: jax.Array
    needs_mask: bool
    own: Sequence[Any]  # [64, dim]
    matrices: Sequence[Any]  # [tokens, dim]
    vectors: Sequence[Any]  # [rows, tokens]

    def masked(self, scores: jax.Array, query_axis: int, ranges: Any, own_start: jax.Array) -> jax.Array:
        """Masks scores `[own tokens, the tile's]`, given the queries' `ranges`."""
        if not self.needs_mask:
            return scores
        indices = [
            plgpu.broadcasted_iota(jnp.int32, scores.shape, axis, layout=plgpu.Layout.WGMMA) + start
            for axis, start in enumerate((own_start, self.start))
        ]
        spread = KeyRanges(*(along(query_axis, vector(query_axis, ranges.at[row]), scores) for row in range(3)))
        return jnp.where(spread.sees(indices[query_axis], indices[1 - query_axis]), scores, -jnp.inf)


class Warpgroup(NamedTuple):
    """A computing warpgroup's view of its program: 64 tokens of one head."""

    lane: jax.Array
    head: jax.Array
    start: jax.Array
    resident: Sequence[Any]
    """Its own tokens' matrices, in shared memory."""
    over_tiles: Callable[[Callable[[Tile, Any], Any], Any], Any]
    """Folds a function over the tiles that the schedule lists."""

    @property
    def tokens(self) -> Any:
        return pl.ds(self.start, ROWS)

    def store(self, matrices: Sequence[jax.Array], targets: Sequence[Any]) -> None:
        """Writes results by way of the resident matrices' memory, which is free by then."""
        for matrix, buffer in zip(matrices, self.resident, strict=False):
            buffer[...] = matrix.astype(buffer.dtype)
        plgpu.commit_smem()
        for buffer, target in zip(self.resident, targets, strict=False):
            plgpu.copy_smem_to_gmem(buffer, target.at[self.lane, self.tokens, self.head])
        plgpu.wait_smem_to_gmem(0)


def launch(
    name: str,
    compute: Callable[..., None],
    tiling: Tiling,
    schedule: Schedule,
    resident: Sequence[jax.Array],
    streamed: Sequence[jax.Array],
    streamed_vectors: Sequence[jax.Array],
    others: Sequence[jax.Array],
    results: Sequence[Any],
    interpret: bool,
) -> Any:
    """Runs `compute(warpgroup, *others, *results)` for all tokens and heads of the `resident` arrays.

    `resident` and `streamed` are `[lanes, length, heads, dim]`, and `streamed_vectors` are `[lanes, heads or 1, rows,
    length]`. One more warpgroup in each program only fetches tiles of the streamed arrays, into a ring of buffers.
    """
    (lanes, length, heads, dim), other_heads = resident[0].shape, streamed[0].shape[2]
    warpgroups, tile, stages = tiling
    programs, heads_streamed = length // (warpgroups * ROWS), max(1, other_heads // heads)
    turns_per_block = heads_streamed * BLOCK // tile

    def body(schedule: Schedule, resident: Any, streamed: Any, vectors: Any, others: Any, *refs: Any) -> None:
        *results, resident_buffers, matrix_ring, vector_ring, resident_arrived, arrived, consumed = refs
        lane, program, head, number = map(lax.axis_index, ("lane", "program", "head", "warpgroup"))
        if not vectors:  # These own queries. The last ones see the most keys, and long programs should start first.
            program = programs - 1 - program
        block = _quotient(program * warpgroups * ROWS, BLOCK)
        masked_turns, turns = (counts[lane, block] * turns_per_block for counts in schedule[1:])

        def start_of(turn: jax.Array) -> jax.Array:
            other_block = schedule.order[lane, block, _quotient(turn, turns_per_block)]
            return other_block * BLOCK + _remainder(turn, BLOCK // tile) * tile

        def fetch(turn: jax.Array, _: None) -> None:
            slot, tokens = _remainder(turn, stages), pl.ds(start_of(turn), tile)
            member = _remainder(_quotient(turn, BLOCK // tile), heads_streamed)
            other_head = _quotient(head * other_heads, heads) + member
            pl.when(turn >= stages)(lambda: plgpu.barrier_wait(consumed.at[slot]))
            sources = [each.at[lane, tokens, other_head] for each in streamed]
            sources += [each.at[lane, _remainder(other_head, each.shape[1]), :, tokens] for each in vectors]
            for source, ring in zip(sources, (*matrix_ring, *vector_ring), strict=True):
                plgpu.copy_gmem_to_smem(source, ring.at[slot], arrived.at[slot])

        def over_tiles(add_tile: Callable[[Tile, Any], Any], carry: Any) -> Any:
            def consume(needs_mask: bool, turn: jax.Array, carry: Any) -> Any:
                slot = _remainder(turn, stages)
                plgpu.barrier_wait(arrived.at[slot])
                # This is always `number`. If the compiler knew, it would hold all operands' addresses in registers.
                same_number = number + _quotient(turn, 2**30)
                own = [each.at[same_number] for each in resident_buffers]
                buffers = ([ring.at[slot] for ring in rings] for rings in (matrix_ring, vector_ring))
                carry = add_tile(Tile(start_of(turn), needs_mask, own, *buffers), carry)
                if vectors or interpret:  # Reads into registers must be over before a copy overwrites the slot.
                    plgpu.commit_smem()
                plgpu.barrier_arrive(consumed.at[slot])
                return carry

            carry = lax.fori_loop(0, masked_turns, functools.partial(consume, True), carry)
            return lax.fori_loop(masked_turns, turns, functools.partial(consume, False), carry)

        @pl.when(number == warpgroups)
        def _produce() -> None:
            if warpgroups > 1:  # Three warpgroups cannot all have as many registers as those that compute need.
                plgpu.set_max_registers(24, action="decrease")
            lax.fori_loop(0, turns, fetch, None)
            # No barrier may be left with a completion that nobody has waited for.
            lax.fori_loop(0, jnp.minimum(turns, stages), lambda slot, _: plgpu.barrier_wait(consumed.at[slot]), None)

        @pl.when(number < warpgroups)
        def _compute() -> None:
            if warpgroups > 1:
                plgpu.set_max_registers(240, action="increase")
            buffers = [each.at[number] for each in resident_buffers]
            own = Warpgroup(lane, head, (program * warpgroups + number) * ROWS, buffers, over_tiles)
            for source, buffer in zip(resident, buffers, strict=True):
                plgpu.copy_gmem_to_smem(source.at[lane, own.tokens, head], buffer, resident_arrived.at[number])
            plgpu.barrier_wait(resident_arrived.at[number])
            compute(own, *others, *results)

    scratch = [
        [shared_matrices((warpgroups, ROWS, dim)) for _ in resident],
        [shared_matrices((stages, tile, dim)) for _ in streamed],
        [plgpu.SMEM((stages, each.shape[2], tile), each.dtype) for each in streamed_vectors],
        plgpu.Barrier(num_arrivals=len(resident), num_barriers=warpgroups),
        plgpu.Barrier(num_arrivals=len(streamed) + len(streamed_vectors), num_barriers=stages),
        plgpu.Barrier(num_arrivals=warpgroups, num_barriers=stages),
    ]
    return plgpu.kernel(
        body,
        out_type=[jax.ShapeDtypeStruct(each.shape, each.dtype) for each in results],
        scratch_types=scratch,
        grid=(lanes, programs, heads),
        grid_names=("lane", "program", "head"),
        num_threads=warpgroups + 1,
        thread_name="warpgroup",
        kernel_name=f"attention_{name}",
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
    )(schedule, resident, streamed, streamed_vectors, others)


def _quotient(number: Any, divisor: int) -> jax.Array:
    return lax.div(number, jnp.int32(divisor))


def _remainder(number: Any, divisor: int) -> jax.Array:
    return lax.rem(number, jnp.int32(divisor))
