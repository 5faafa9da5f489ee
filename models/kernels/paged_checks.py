"""Trials of the kernels for paged attention, compared with attention by its formula on the same tokens."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from horizonlm_base.errors import first_line
from models.kernels.attention import MASKED, AttentionShape, softmax_beside
from models.kernels.checks import SHARPNESS, Trial, find_difference, trial_sinks
from models.kernels.paged import NO_PAGE, PagedKernel, PageTable
from models.kernels.paged_backends import paged_kernel
from models.matmul import contract
from sharding.platforms import Platform

_ROWS_CHECKED = 4, 72  # A kernel may treat a narrow batch in another way.
_LAYERS, _SHARING_ROWS = 2, 4


def find_paged_mismatch(
    name: str, platform: Platform, kinds: Iterable[AttentionShape], dtype: Any, options: Mapping[str, Any] | None = None
) -> str | None:
    """Says how a kernel's results for these layers differ from the formula's, if they do."""
    for kind in kinds:
        for rows in _ROWS_CHECKED[: 1 if platform.is_simulated else None]:
            lengths = np.arange(rows) * (platform.page_tokens * 7 // 4 + 1) % (6 * platform.page_tokens)
            trial = paged_trial(name, platform, kind, dtype, lengths.tolist())
            if problem := find_difference(trial, (functools.partial(_by_formula, kind), trial[1]), options):
                return f"{problem} on {rows} rows"
    return None


def find_paged_refusal(name: str, platform: Platform, kinds: Iterable[AttentionShape], dtype: Any) -> str | None:
    """Says why a kernel cannot be traced for these layers, if so. It runs nothing."""
    try:
        for kind in kinds:
            function, arguments = paged_trial(name, platform, kind, dtype, [1])
            jax.eval_shape(function, *arguments)
    except (NotImplementedError, ValueError) as error:
        return f"it refuses the model's layers ({first_line(error)})"
    return None


def paged_trial(name: str, platform: Platform, kind: AttentionShape, dtype: Any, lengths: Sequence[int]) -> Trial:
    """Stores seeded tokens in shuffled pages, and attends to them. Neighbouring rows share their first page."""
    kernel = paged_kernel(dataclasses.replace(platform, paged_kernel=name), kind)
    random, tokens, rows = np.random.default_rng(0), platform.page_tokens, len(lengths)
    columns = -(-max(lengths) // tokens)
    pages = random.permutation(rows * columns).reshape(rows, columns).astype(np.int32)
    pages[:, 0] = pages[np.arange(rows) // _SHARING_ROWS * _SHARING_ROWS, 0]
    pages[np.arange(columns) * tokens >= np.array(lengths)[:, None]] = NO_PAGE
    key, value = random.standard_normal((2, pages.size, tokens, kind.kv_heads, kind.head_dim), np.float32).astype(dtype)
    query = random.normal(0, SHARPNESS * kind.head_dim**-0.5 / kind.scale, (rows, kind.heads, kind.head_dim))
    table = PageTable(pages, np.zeros(rows, np.int32), kernel.index(pages))
    arrays = table, np.array(lengths, np.int32), query.astype(dtype), _stored(kernel, kind, key, value), key, value
    return functools.partial(_in_pages, kernel, kind), arrays


@functools.partial(jax.jit, static_argnums=(0, 1))
def _stored(kernel: PagedKernel, kind: AttentionShape, key: Any, value: Any) -> Any:
    """Returns a pool whose last layer has these pages, `[pages, tokens, kv_heads, dim]`."""
    types, (pages, tokens) = kernel.page_types(kind, key.dtype), key.shape[:2]
    pool = jax.tree.map(lambda each: jnp.zeros((_LAYERS, pages, *each.shape), each.dtype), types)
    by_token = (jax.lax.collapse(each, 0, 2) for each in (key, value))
    return kernel.write(pool, _LAYERS - 1, *divmod(jnp.arange(pages * tokens), tokens), *by_token)


def _in_pages(
    kernel: PagedKernel, kind: AttentionShape, table: PageTable, lengths: Any, query: Any, pool: Any, *_: Any
) -> Any:
    output = kernel.attend(kind, pool, _LAYERS - 1, table, lengths, query, **trial_sinks(kind))
    return {"output": output * (lengths > 0)[:, None, None]}  # An idle row's output only has to be finite.


def _by_formula(kind: AttentionShape, table: PageTable, lengths: Any, query: Any, _: Any, *pages: Any) -> Any:
    key, value = (jax.lax.collapse(each.at[table.pages].get(mode="clip"), 1, 3).astype(jnp.float32) for each in pages)
    ahead = lengths[:, None, None, None] - jnp.arange(key.shape[1])
    grouped = query.astype(jnp.float32).reshape(len(query), kind.kv_heads, -1, kind.head_dim)
    scores = contract("rhgd,rkhd->rhgk", grouped, key) * kind.scale
    scores = jnp.where((ahead > 0) & (ahead <= (kind.window or NO_PAGE)), scores, MASKED)
    sinks = jnp.reshape(trial_sinks(kind)["sinks"], (kind.kv_heads, -1)) if kind.has_sinks else None
    weights = softmax_beside(scores, sinks) * (lengths > 0)[:, None, None, None]
    return {"output": contract("rhgk,rkhd->rhgd", weights, value).reshape(query.shape)}
