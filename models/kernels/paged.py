"""Attention over a pool of pages: the interface of its kernels, and the plain XLA form that runs on any device.

Each row of a decoding step has one query. Its keys and values lie in pages of a fixed size, which rows may share.
"""

import abc
import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from models.kernels.attention import MASKED, AttentionShape
from models.matmul import contract
from models.stacks import take_rows
from sharding.platforms import Platform

PAGED_ATTENTION = "paged_attention"
"""The kernels' scope in a profile and in a compiled program."""
NO_PAGE = 2**30
"""This page is in no pool, so what is written to it is dropped."""
_READERS = 8  # A shared page is read once for this many rows.
_FEWEST_READERS = 3
_TURNS_A_COLUMN = 4  # With more, fewer idle rows are read, and each iteration has its fixed cost.
_FEWEST_ROWS = 16  # A narrower batch reads as many pages at a time, since each iteration has a fixed cost.


class PageTable(NamedTuple):
    pages: Any
    """Each row's pages in the order of their tokens, `[rows, columns]`, and then `NO_PAGE`."""
    offsets: Any
    """The position of each row's first stored token. A sliding window has given up the pages before it."""
    index: Any = None
    """What a kernel's `index` has made of the pages."""


class PagedKernel(abc.ABC):
    """A kernel decides how a page is laid out. A pool is a tree of arrays `[layers, pages, …]`."""

    platform: Platform

    def takes(self, kind: AttentionShape) -> bool:
        return True

    @abc.abstractmethod
    def page_types(self, kind: AttentionShape, dtype: Any) -> Any:
        """Returns the array types of one page of one layer."""

    @abc.abstractmethod
    def write(self, pool: Any, layer: Any, pages: jax.Array, places: jax.Array, key: Any, value: Any) -> Any:
        """Stores keys and values `[tokens, kv_heads, dim]` at these `places` within these `pages`."""

    def index(self, pages: np.ndarray) -> Any:
        """Prepares on the host what all layers share, for as long as the rows keep these pages."""
        return None

    @abc.abstractmethod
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
        """Attends from `[rows, heads, dim]`, each the last of the `lengths` tokens in its pages. Idle rows have 0."""


@dataclass(frozen=True)
class FusedPagedKernel(PagedKernel):
    """Its page is `[tokens, 2 * kv_heads, dim]`, with each head's key and then its value."""

    platform: Platform
    dim_multiple = 128

    def page_types(self, kind: AttentionShape, dtype: Any) -> Any:
        width = kind.head_dim + -kind.head_dim % self.dim_multiple
        return jax.ShapeDtypeStruct((self.platform.page_tokens, 2 * kind.kv_heads, width), dtype)

    def write(self, pool: Any, layer: Any, pages: jax.Array, places: jax.Array, key: Any, value: Any) -> Any:
        pairs = jax.lax.collapse(jnp.stack([key, value], axis=2), 1, 3)
        return pool.at[layer, pages, places].set(self.widened(pairs), mode="drop")

    def widened(self, heads: jax.Array) -> jax.Array:
        return jnp.pad(heads, [(0, 0), (0, 0), (0, -heads.shape[-1] % self.dim_multiple)])


class _Reads(NamedTuple):
    """A list of pages to read, each for some rows. Only its first `count` entries are in use."""

    entries: Any
    """`[reads, 2 + readers]`: the page, its column in the table, and the rows, with `NO_PAGE` for none."""
    count: Any  # [1]


class _Softmax(NamedTuple):
    """A softmax over the keys so far. `sums` are the outputs and then the total weight, relative to `peak`."""

    peak: jax.Array  # [rows, kv_heads, group]
    sums: jax.Array  # [rows, kv_heads, group, dim + 1]


@dataclass(frozen=True)
class PlainPagedKernel(PagedKernel):
    """It loops over a list of the live pages, a few at a time. Each array is laid out as its product reads it."""

    platform: Platform

    def page_types(self, kind: AttentionShape, dtype: Any) -> Any:
        bits, tokens = self.platform.as_bits(np.zeros(0, dtype)).dtype, self.platform.page_tokens  # type: ignore[arg-type]
        shapes = (kind.kv_heads, kind.head_dim, tokens), (kind.kv_heads, tokens, kind.head_dim)
        return tuple(jax.ShapeDtypeStruct(shape, bits) for shape in shapes)

    def write(self, pool: Any, layer: Any, pages: jax.Array, places: jax.Array, key: Any, value: Any) -> Any:
        (keys, values), as_bits = pool, self.platform.as_bits
        return (
            keys.at[layer, pages, :, :, places].set(as_bits(key), mode="drop"),
            values.at[layer, pages, :, places].set(as_bits(value), mode="drop"),
        )

    def index(self, pages: np.ndarray) -> tuple[_Reads, ...]:
        """Lists the pages that many rows share, such as a prompt's, apart from the others."""
        rows, columns = np.nonzero(pages != NO_PAGE)
        order = np.argsort(pages[rows, columns], kind="stable")
        rows, columns = rows[order], columns[order]
        numbers, firsts, counts = np.unique(pages[rows, columns], return_index=True, return_counts=True)
        ranks = np.arange(len(rows)) - np.repeat(firsts, counts)
        is_shared = np.repeat(counts, counts) - ranks // _READERS * _READERS >= _FEWEST_READERS
        numbers = np.repeat(numbers, counts)

        def listed(chosen: np.ndarray, readers: int, most: int) -> _Reads:
            turn, seats = self._turn(len(pages), readers), ranks[chosen] % readers
            entries = np.full((most + turn - most % turn, 2 + readers), NO_PAGE, np.int32)
            reads = np.cumsum(seats == 0) - 1
            entries[reads, 0], entries[reads, 1], entries[reads, 2 + seats] = (
                numbers[chosen],
                columns[chosen],
                rows[chosen],
            )
            return _Reads(entries, np.array([np.count_nonzero(seats == 0)], np.int32))

        return listed(is_shared, _READERS, pages.size // _FEWEST_READERS), listed(~is_shared, 1, pages.size)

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
        tokens, dtype = self.platform.page_tokens, query.dtype
        grouped = query.reshape(len(query), pool[0].shape[2], -1, kind.head_dim)

        def add_turn(reads: _Reads, size: int, turn: jax.Array, softmax: _Softmax) -> _Softmax:
            entries = jax.lax.dynamic_slice_in_dim(reads.entries, turn * size, size)
            keys, values = (each.at[layer, entries[:, 0]].get(mode="clip").view(dtype) for each in pool)
            rows = entries[:, 2:]  # [pages, readers]
            ahead = take_rows(lengths, rows)[..., None] - (entries[:, 1, None, None] * tokens + jnp.arange(tokens))
            is_seen = (rows < NO_PAGE)[..., None] & (ahead > 0) & (ahead <= (kind.window or NO_PAGE))
            queries = grouped.at[rows].get(mode="clip").swapaxes(1, 2)  # [pages, kv_heads, readers, group, dim]
            scores = contract("phrgd,phdk->phrgk", queries, keys) * kind.scale
            scores = jnp.where(is_seen[:, None, :, None], scores, -jnp.inf)
            # Any number near the highest score will do, and a maximum of integers needs no care for NaN.
            highest = scores.astype(jnp.int32).max(axis=-1).astype(jnp.float32)
            peak = softmax.peak.at[rows].max(highest.swapaxes(1, 2), mode="drop")
            weights = jnp.exp(scores - peak.at[rows].get(mode="clip").swapaxes(1, 2)[..., None])
            outputs = contract("phrgk,phkd->phrgd", weights.astype(dtype), values)
            added = jnp.concatenate([outputs, weights.sum(axis=-1, keepdims=True)], axis=-1).swapaxes(1, 2)
            sums = softmax.sums * jnp.exp(softmax.peak - peak)[..., None]
            return _Softmax(peak, sums.at[rows].add(added, mode="drop"))

        softmax = _Softmax(jnp.full(grouped.shape[:3], MASKED), jnp.zeros((*grouped.shape[:3], kind.head_dim + 1)))
        if sinks is not None:  # A sink is a first score with a value of 0.
            peak = jnp.broadcast_to(sinks.reshape(grouped.shape[1:3]), grouped.shape[:3])
            softmax = _Softmax(peak, softmax.sums.at[..., -1].set(1))
        for reads in table.index:
            size = self._turn(len(query), reads.entries.shape[1] - 2)
            turns = -(-reads.count[0] // size)
            softmax = jax.lax.fori_loop(0, turns, functools.partial(add_turn, reads, size), softmax)
        outputs, total = softmax.sums[..., :-1], softmax.sums[..., -1:]
        return (outputs / jnp.where(total > 0, total, 1)).reshape(query.shape).astype(dtype)

    def _turn(self, rows: int, readers: int) -> int:
        """Returns how many pages an iteration of the loop reads."""
        return self.platform.pages_per_row * max(rows, _FEWEST_ROWS) // min(2, readers)


@dataclass(frozen=True)
class OrderedPagedKernel(PlainPagedKernel):
    """An iteration reads pages of one column, so a row's sums are added in an order that no other row changes."""

    def index(self, pages: np.ndarray) -> tuple[_Reads, ...]:
        turn, (columns, rows) = self._turn(len(pages), 1), np.nonzero(pages.T != NO_PAGE)
        counts = np.bincount(columns)
        padding = -counts % turn
        entries = np.full((pages.size, 3), NO_PAGE, np.int32)
        places = np.arange(len(rows)) + (np.cumsum(padding) - padding)[columns]
        entries[places] = np.stack([pages[rows, columns], columns, rows], axis=-1)
        return (_Reads(entries, np.array([len(rows) + padding.sum()], np.int32)),)

    def _turn(self, rows: int, readers: int) -> int:
        return rows // math.gcd(rows, _TURNS_A_COLUMN)
