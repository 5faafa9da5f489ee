"""Packed lanes, and attention on them by its definition in NumPy."""

import jax
import numpy as np

from models.kernels.checks import trial_sinks
from models.kernels.paged_checks import paged_trial
from models.token_layout import TokenLayout


def lanes_of(*lanes, length):
    """Each lane lists its examples, and each example the lengths of its prompt and of its answers."""
    fields = np.zeros((3, len(lanes), length), np.int32)
    for lane, examples in enumerate(lanes):
        at = 0
        for segment, parts in enumerate(examples, 1):
            for branch, size in enumerate(parts):
                positions = np.arange(size) + parts[0] * (branch > 0)
                fields[:, lane, at : at + size] = np.broadcast_arrays(positions, segment, branch)
                at += size
    return TokenLayout(*fields)


def random_lanes(rng, lanes, length):
    """Examples of all scales, with up to 5 answers, and sometimes without a prompt."""

    def examples():
        room, scale = length - rng.integers(length // 8), 2 ** rng.uniform(1, np.log2(length))
        while room > 0:
            parts = []
            for part in range(rng.choice([1, 1, 2, 3, 6])):
                parts.append(min(room, rng.geometric(1 / scale) * (part > 0 or rng.random() > 0.1)))
                room -= parts[-1]
            yield parts

    return lanes_of(*(list(examples()) for _ in range(lanes)), length=length)


def visible(layout, window=None):
    """`[lanes, queries, keys]`. Padding sees only itself."""
    position, segment, branch = (np.asarray(field)[:, :, None] for field in layout[:3])
    seen = (segment == segment.mT) & (segment > 0) & ((branch.mT == 0) | (branch.mT == branch))
    seen &= position - position.mT < (window or np.inf)
    return np.tril(seen) | np.eye(seen.shape[1], dtype=bool)


def inputs_for(layout, heads, kv_heads, dim, dtype="float32"):
    """Queries, keys, values, and a gradient of the output that is 0 at padding."""
    rng, shape = np.random.default_rng(0), layout.segments.shape
    query, key, value, d_output = (
        rng.normal(size=(*shape, count, dim)) for count in (heads, kv_heads, kv_heads, heads)
    )
    return [array.astype(dtype) for array in (query, key, value, d_output * (layout.segments > 0)[..., None, None])]


def by_the_formula(layout, window, scale, *inputs, sinks=None):
    """The output and the gradients of queries, keys, values and any sinks, in float64."""
    query, key, value, d_output = (np.asarray(array, float).swapaxes(1, 2) for array in inputs)
    group = query.shape[1] // key.shape[1]
    key, value = key.repeat(group, axis=1), value.repeat(group, axis=1)
    weights = np.exp(query @ key.mT * scale) * visible(layout, window)[:, None]
    of_sinks = 0 if sinks is None else np.exp(sinks.astype(float))[:, None, None]
    total = weights.sum(axis=-1, keepdims=True) + of_sinks
    weights /= total
    output = weights @ value
    d_scores = weights * (d_output @ value.mT - (d_output * output).sum(axis=-1, keepdims=True)) * scale
    by_key = (
        each.reshape(len(each), -1, group, *each.shape[2:]).sum(axis=2)
        for each in (d_scores.mT @ query, weights.mT @ d_output)
    )
    d_sinks = [] if sinks is None else [-(of_sinks / total * d_output * output).sum(axis=(0, 2, 3))]
    return [*(array.swapaxes(1, 2) for array in (output, d_scores @ key, *by_key)), *d_sinks]


def both_passes(backend, layout, window, scale, *inputs, **sinks):
    @jax.jit
    def run(layout, query, key, value, d_output):
        attend = backend(layout.within_window(window))
        output, pullback = jax.vjp(lambda inputs, sinks: attend(*inputs, scale, **sinks), (query, key, value), sinks)
        return output, *jax.tree.leaves(pullback(d_output))

    return [np.asarray(array, float) for array in run(layout, *inputs)]


def assert_attends_to_pages(name, platform, kind, dtype, lengths, tolerance):
    function, arguments = paged_trial(name, platform, kind, dtype, lengths)
    (pages, _, _), _, queries, _, *stored = arguments
    outputs = np.asarray(jax.jit(function)(*arguments)["output"], float)
    assert np.isfinite(outputs).all()
    for own, length, query, output in zip(pages, lengths, queries.astype(float), outputs, strict=True):
        if length:
            own = own[: -(-length // platform.page_tokens)]
            keys, values = (np.concatenate(each[own]).astype(float)[:length][-(kind.window or 0) :] for each in stored)
            keys, values = (np.repeat(each, kind.heads // kind.kv_heads, axis=1) for each in (keys, values))
            weights = np.exp(np.einsum("hd,khd->hk", query, keys) * kind.scale)
            totals = weights.sum(axis=1) + np.exp(trial_sinks(kind).get("sinks", -np.inf))
            expected = np.einsum("hk,khd->hd", weights / totals[:, None], values)
            assert np.abs(output - expected).max() < tolerance * np.abs(expected).max()
