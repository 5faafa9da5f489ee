"""Comparing an attention back end with the plain formula, on the devices at hand."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from horizonlm_base.errors import first_line
from models.architecture import Architecture
from models.attention.layout import Attend, Backend, TokenLayout
from models.attention.plain import plain_attention
from models.layers.attention import AttentionSpec

_TOLERANCE = 0.03  # of the largest value: some roundings in bfloat16, and far less than one leaked key
_SHARPNESS = 2  # of the queries, so that even in a long example a few keys decide, and a wrong one shows


def find_mismatch(
    backend: Backend,
    architecture: Architecture,
    dtype: Any,
    length: int = 384,
    lanes: int = 1,
    compiler_options: Mapping[str, Any] | None = None,
) -> str | None:
    """How `backend` differs from plain attention in either pass, in each kind of this model's layers."""
    problems = (
        _mismatch_in(kind, backend, dtype, _awkward_layout(length, lanes), compiler_options)
        for kind in {(k.heads, k.kv_heads, k.head_dim, k.window): k for k in architecture.attentions}.values()
    )
    return next(filter(None, problems), None)


def _mismatch_in(
    kind: AttentionSpec,
    backend: Backend,
    dtype: Any,
    layout: TokenLayout,
    compiler_options: Mapping[str, Any] | None,
) -> str | None:
    (lanes, length), layout = layout.segments.shape, layout.within_window(kind.window)
    is_real, rng = np.asarray(layout.segments) > 0, np.random.default_rng(0)
    heads, kv_heads = kind.heads, kind.kv_heads
    query, key, value, d_output = (
        jnp.asarray(rng.standard_normal((lanes, length, count, kind.head_dim), np.float32), dtype)
        for count in (heads, kv_heads, kv_heads, heads)
    )
    # Nothing reads what padding attends to.
    arguments = (
        layout,
        d_output * is_real[..., None, None],
        query * (_SHARPNESS * kind.head_dim**-0.5 / kind.scale),
        key,
        value,
    )

    def both_passes(backend: Backend) -> list[np.ndarray]:
        def run(layout: TokenLayout, d_output: jax.Array, *inputs: jax.Array) -> list[jax.Array]:
            output, pullback = jax.vjp(
                lambda *inputs: backend(layout)(inputs[0], inputs[1], inputs[2], kind.scale), *inputs
            )
            return [output, *pullback(d_output)]

        arrays = jax.jit(run, compiler_options=dict(compiler_options or {}))(*arguments)
        return [np.asarray(array, np.float32)[is_real] for array in arrays]

    try:
        results = both_passes(backend)
    except Exception as error:  # a kernel refuses a chip, a library version or a shape with any kind of error
        return f"it failed on {length:,} tokens ({first_line(error)})"
    names = ("output", "query gradient", "key gradient", "value gradient")
    for name, found, expected in zip(names, results, both_passes(_plain_by_head), strict=True):
        if not np.abs(found - expected).max() <= _TOLERANCE * np.abs(expected).max():
            return f"its {name} differs from plain attention's on {length:,} packed tokens"
    return None


def _awkward_layout(length: int, lanes: int) -> TokenLayout:
    """Lanes of an example, a prompt with two answers, another example and padding; and between them, full ones."""
    ends = np.array([0.37, 0.42, 0.6, 0.79, 0.98]) * length
    run = np.searchsorted(ends, np.arange(length), side="right")
    segments, branches = np.array([1, 2, 2, 2, 3, 0])[run], np.array([0, 0, 1, 2, 0, 0])[run]
    positions = np.arange(length) - np.searchsorted(run, run) + (branches > 0) * np.sum(run == 1)
    is_packed = np.arange(lanes)[:, None] % 2 == 0
    fields = (positions, np.arange(length)), (segments, 1), (branches, 0)
    return TokenLayout(*(jnp.asarray(np.where(is_packed, packed, full), jnp.int32) for packed, full in fields))


def _plain_by_head(layout: TokenLayout) -> Attend:
    """The scores of all heads at once would fill a device, at the longest lanes."""
    return functools.partial(_attend_by_head, plain_attention(layout))


def _attend_by_head(attend: Attend, query: jax.Array, key: jax.Array, value: jax.Array, scale: float) -> jax.Array:
    def by_head(array: jax.Array) -> jax.Array:  # [heads, lanes, length, dim]
        repeated = jnp.repeat(array.astype(jnp.float32), query.shape[2] // array.shape[2], axis=2)
        return jnp.moveaxis(repeated, 2, 0)

    @jax.checkpoint
    def attend_one(head: tuple[jax.Array, ...]) -> jax.Array:
        query, key, value = (array[:, :, None] for array in head)
        return attend(query, key, value, scale)[:, :, 0]

    outputs = jax.lax.map(attend_one, (by_head(query), by_head(key), by_head(value)))
    return jnp.moveaxis(outputs, 0, 2).astype(query.dtype)
