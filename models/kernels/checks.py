"""Trials of kernels on the devices at hand, and the comparison of a trial's results with the plain form's."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from horizonlm_base.errors import first_line
from models.kernels.attention import AttentionShape, Backend, softmax_beside
from models.kernels.expert_backends import ExpertShape, dispatch
from models.kernels.experts import LOOP, Expert
from models.kernels.patch_attention import fused_patch_attention, plain_patch_attention
from models.matmul import contract, project
from models.stacks import Stack, is_stack
from models.token_layout import MaskInputs, TokenLayout, can_attend
from sharding.platforms import Platform

Trial = tuple[Callable[..., dict[str, jax.Array]], tuple]
"""A function of both passes that returns its arrays by name, and its arguments."""

_TOLERANCE = 0.03  # As a share of the largest value, this allows bfloat16's rounding but not one leaked key.
SHARPNESS = 2  # Larger queries let a few keys decide even in a long example, so that a wrong key shows.
_MOST_SCORES = 2**26  # The plain form holds this many for a lane. In longer lanes it takes a sample of the queries.
_MOST_TOKENS_TIMES_HEADS, _MOST_EXPERT_WEIGHTS = 2**20, 2**27
_PATCHES_TRIED = 1152
_RESULTS = "output", "query gradient", "key gradient", "value gradient", "sinks' gradient"


def find_difference(trial: Trial, plain: Trial, options: Mapping[str, Any] | None = None) -> str | None:
    """Says how a kernel's trial fails, or how its results differ from those of the plain form."""
    try:
        found = _run(trial, options)
    except Exception as error:  # A kernel refuses a chip, a library version or a shape with any kind of error.
        return f"it failed ({first_line(error)})"
    expected = _run(plain, options)
    for name in sorted(expected, key=lambda name: name != "output"):
        if not np.abs(found[name] - expected[name]).max() <= _TOLERANCE * np.abs(expected[name]).max():
            return f"its {name} differs from the plain form's"
    return None


def _run(trial: Trial, options: Mapping[str, Any] | None) -> dict[str, np.ndarray]:
    function, arguments = trial
    results = jax.jit(function, compiler_options=dict(options or {}))(*arguments)
    return {name: np.asarray(array, np.float32) for name, array in results.items()}


def find_mismatch(
    backend: Backend,
    kinds: Iterable[AttentionShape],
    dtype: Any,
    length: int = 384,
    lanes: int = 1,
    options: Mapping[str, Any] | None = None,
    with_image: bool = False,
) -> str | None:
    """Says how `backend` differs from plain attention, in either pass and any of these kinds of layer, if it does.

    `with_image` makes some of the first tokens an image, whose tokens all attend to each other.
    """
    layout = trial_layout(length, lanes)
    if with_image:
        ahead = np.maximum(length // 3 - np.arange(length), 0) * (np.arange(length) > length // 10)
        layout = layout._replace(ahead=jnp.asarray(np.tile(ahead, (lanes, 1)), jnp.int32))
    for kind in {
        (each.heads, each.kv_heads, each.head_dim, each.window, each.has_sinks): each for each in kinds
    }.values():
        trial = attention_trial(backend, _with_heads_that_fit(kind, lanes * length), dtype, layout)
        plain = functools.partial(_both_passes, functools.partial(_plainly, kind.scale)), trial[1]
        if problem := find_difference(trial, plain, options):
            return f"{problem} on {length:,} packed tokens"
    return None


def find_patch_mismatch(heads: int, head_dim: int, options: Mapping[str, Any]) -> str | None:
    """Says how cuDNN's attention for a vision tower differs from the plain form, in either pass, if it does."""
    rng, lengths = np.random.default_rng(0), jnp.array([_PATCHES_TRIED, _PATCHES_TRIED // 3])
    arrays = tuple(
        jnp.asarray(rng.standard_normal((2, _PATCHES_TRIED, heads, head_dim)), jnp.bfloat16) for _ in range(4)
    )

    def both_passes(attend: Callable[..., jax.Array], d_output: jax.Array, *inputs: jax.Array) -> dict[str, jax.Array]:
        output, pullback = jax.vjp(functools.partial(attend, scale=head_dim**-0.5, lengths=lengths), *inputs)
        return dict(zip(_RESULTS, (output, *pullback(d_output)), strict=False))

    forms = fused_patch_attention, functools.partial(plain_patch_attention, most_scores=_MOST_SCORES)
    fused, plain = ((functools.partial(both_passes, form), arrays) for form in forms)
    return find_difference(fused, plain, options)


def find_refusal(backend: Backend, kinds: Iterable[AttentionShape], dtype: Any) -> str | None:
    """Says why `backend` cannot be traced for these layers, if so. Unlike `find_mismatch`, it runs nothing."""

    def attend(kind: AttentionShape) -> jax.Array:
        query, key = (jnp.zeros((1, 128, count, kind.head_dim), dtype) for count in (kind.heads, kind.kv_heads))
        return backend(trial_layout(128, 1))(query, key, key, kind.scale, **trial_sinks(kind))

    try:
        for kind in set(kinds):
            jax.eval_shape(functools.partial(attend, kind))
    except (NotImplementedError, ValueError) as error:
        return f"it refuses the model's layers in {jnp.dtype(dtype).name} ({first_line(error)})"
    return None


def trial_layout(length: int, lanes: int) -> TokenLayout:
    """Even lanes hold an example, a prompt with two answers, another example and padding. Odd ones hold one text."""
    ends = np.array([0.37, 0.42, 0.6, 0.79, 0.98]) * length
    run = np.searchsorted(ends, np.arange(length), side="right")
    segments, branches = np.array([1, 2, 2, 2, 3, 0])[run], np.array([0, 0, 1, 2, 0, 0])[run]
    positions = np.arange(length) - np.searchsorted(run, run) + (branches > 0) * np.sum(run == 1)
    is_packed = np.arange(lanes)[:, None] % 2 == 0
    fields = (positions, np.arange(length)), (segments, 1), (branches, 0)
    return TokenLayout(*(jnp.asarray(np.where(is_packed, packed, full), jnp.int32) for packed, full in fields))


def trial_sinks(kind: AttentionShape) -> dict[str, np.ndarray]:
    """Returns a kernel's keyword arguments. If the layer has sinks, they take from little to most of the weight."""
    return {"sinks": np.linspace(7, -2, kind.heads, dtype=np.float32)} if kind.has_sinks else {}


def attention_trial(backend: Backend, kind: AttentionShape, dtype: Any, layout: TokenLayout) -> Trial:
    """Both passes on seeded inputs. The output is read, and given a gradient, at a sample of the queries."""
    rng, (lanes, length) = np.random.default_rng(0), layout.segments.shape
    sample = np.sort(rng.permutation(length)[: _MOST_SCORES // length])

    def normal(tokens: int, heads: int, scale: float = 1) -> jax.Array:
        return jnp.asarray(scale * rng.standard_normal((lanes, tokens, heads, kind.head_dim), np.float32), dtype)

    def attend(layout: TokenLayout, sample: jax.Array, *inputs: jax.Array) -> jax.Array:
        sinks = {"sinks": inputs[3]} if kind.has_sinks else {}
        return backend(layout)(*inputs[:3], kind.scale, **sinks)[:, sample]

    query = normal(length, kind.heads, SHARPNESS * kind.head_dim**-0.5 / kind.scale)
    inputs = query, normal(length, kind.kv_heads), normal(length, kind.kv_heads), *trial_sinks(kind).values()
    layout = layout.within_window(kind.window)
    return functools.partial(_both_passes, attend), (layout, sample, normal(len(sample), kind.heads), *inputs)


def _with_heads_that_fit(kind: AttentionShape, tokens: int) -> AttentionShape:
    """Long lanes are tried with fewer groups of heads, as the check must not need more memory than the run."""
    group = kind.heads // kind.kv_heads
    kv_heads = min(kind.kv_heads, max(1, _MOST_TOKENS_TIMES_HEADS // (tokens * group)))
    return dataclasses.replace(kind, heads=kv_heads * group, kv_heads=kv_heads)


def _both_passes(
    attend: Callable[..., jax.Array], layout: TokenLayout, sample: jax.Array, d_output: jax.Array, *inputs: jax.Array
) -> dict[str, jax.Array]:
    is_real = (layout.segments > 0)[:, sample, None, None]  # The outputs at padding are never read.
    output, pullback = jax.vjp(lambda *inputs: jnp.where(is_real, attend(layout, sample, *inputs), 0), *inputs)
    return dict(zip(_RESULTS, (output, *pullback(d_output)), strict=False))


def _plainly(
    scale: float,
    layout: TokenLayout,
    sample: jax.Array,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    sinks: Any = None,
) -> jax.Array:
    """Computes the sampled queries' attention in float32, one head at a time, so as not to fill the device."""
    places = MaskInputs.of(layout)
    visible = can_attend(places.at(jnp.s_[:, sample, None]), places.at(jnp.s_[:, None, :]))

    def by_head(array: jax.Array) -> jax.Array:  # [heads, lanes, tokens, dim]
        repeated = jnp.repeat(array.astype(jnp.float32), query.shape[2] // array.shape[2], axis=2)
        return jnp.moveaxis(repeated, 2, 0)

    @jax.checkpoint
    def attend(head: tuple[jax.Array, ...]) -> jax.Array:
        queries, keys, values, sink = head
        scores = jnp.where(visible, contract("bqd,bkd->bqk", queries, keys) * scale, -jnp.inf)
        return contract("bqk,bkd->bqd", softmax_beside(scores, sink), values)

    outputs = jax.lax.map(attend, (by_head(query[:, sample]), by_head(key), by_head(value), sinks))
    return jnp.moveaxis(outputs, 0, 2).astype(query.dtype)


def find_expert_mismatch(
    name: str, platform: Platform, shapes: Iterable[ExpertShape], dtype: Any, options: Mapping[str, Any] | None = None
) -> str | None:
    """Says how a grouped kernel differs from the loop over the experts, in either pass, if it does."""
    for shape in dict.fromkeys(shapes):
        trial = expert_trial(name, platform, shape, dtype)
        plain = functools.partial(_experts_in_both_passes, LOOP, platform, fitting_experts(shape)), trial[1]
        if problem := find_difference(trial, plain, options):
            return problem
    return None


def expert_trial(name: str, platform: Platform, shape: ExpertShape, dtype: Any) -> Trial:
    """Both passes of a block of experts, with its weights in stacks as in a training step.

    The arguments are the same for all kernels. Their loads are uneven, one expert has none, and some tokens are
    padding.
    """
    shape = fitting_experts(shape)
    return functools.partial(_experts_in_both_passes, name, platform, shape), _expert_arrays(shape, dtype)


def fitting_experts(shape: ExpertShape) -> ExpertShape:
    """To save memory, a trial may have fewer experts than the model, with the same mean load."""
    experts = min(shape.experts, max(3, _MOST_EXPERT_WEIGHTS // (3 * shape.hidden * shape.width)))
    return dataclasses.replace(shape, experts=experts, tokens=max(1, shape.tokens * experts // shape.experts))


def _expert_arrays(shape: ExpertShape, dtype: Any) -> tuple:
    keys = (jax.random.key(seed) for seed in range(16))

    def normal(*sizes: int, scale: float = 1) -> jax.Array:
        return scale * jax.random.normal(next(keys), sizes, dtype)

    up, down = (shape.hidden, shape.width), (shape.width, shape.hidden)
    sides = {"gate": up, "up": up, "down": down}
    if shape.rank:
        for name, (inputs, outputs) in dict(sides).items():
            sides |= {f"{name}_a": (inputs, shape.rank), f"{name}_b": (shape.rank, outputs)}
    # The first entry stands for the earlier layers of a stack.
    weights = {name: normal(1 + shape.experts, *own, scale=own[0] ** -0.5) for name, own in sides.items()}
    random, size = np.random.default_rng(0), (shape.tokens, shape.chosen)
    odds = np.tile(np.arange(shape.experts) + (shape.experts == 1), shape.devices)
    choices = random.choice(len(odds), size, p=odds / odds.sum()).astype(np.int32)
    choices[1::50] = -1
    hidden, d_output = normal(shape.tokens, shape.hidden), normal(shape.tokens, shape.hidden)
    return weights, hidden, jnp.asarray(random.random(size, np.float32)), jnp.asarray(choices), d_output


def _experts_in_both_passes(
    kernel: str, platform: Platform, shape: ExpertShape, weights: Any, *by_token: jax.Array
) -> dict[str, jax.Array]:
    platform = dataclasses.replace(platform, expert_kernel=kernel)
    hidden, shares, choices, d_output = by_token

    def times(own: Any, name: str, rows: jax.Array, grouped: Any) -> jax.Array:
        product = grouped or functools.partial(project, platform)
        outputs = product(rows, own[name])
        return outputs + product(product(rows, own[f"{name}_a"]), own[f"{name}_b"]) if shape.rank else outputs

    def up(own: Any, rows: jax.Array, grouped: Any = None) -> list[jax.Array]:
        return [times(own, name, rows, grouped) for name in ("gate", "up")]

    def down(own: Any, rows: jax.Array, inner: list, own_shares: jax.Array, grouped: Any = None) -> jax.Array:
        gated = jax.nn.silu(inner[0].astype(jnp.float32)) * inner[1] * own_shares[:, None]
        return times(own, "down", gated.astype(rows.dtype), grouped)

    def stack_of(name: str, array: jax.Array) -> Any:
        if name == "gate" and not shape.rank:  # Weights that come from other devices are plain arrays.
            return array[1:]
        is_trained = not shape.rank or name.endswith(("_a", "_b"))
        total = Stack(jnp.ones(array.shape), jnp.float32, 1) if is_trained else None
        return Stack(array, array.dtype, 1, total)

    stacks = {name: stack_of(name, array) for name, array in weights.items()}
    routed = functools.partial(dispatch, platform, shape, Expert(up, down, keeps_inner=True))
    output, pullback = jax.vjp(lambda *arrays: routed(*arrays, choices), stacks, hidden, shares)
    d_stacks, d_hidden, d_shares = pullback(d_output)
    totals = {name: (each.total and each.total.bits) if is_stack(each) else each for name, each in d_stacks.items()}
    gradients = {"input": d_hidden, "routing": d_shares} | totals
    return {"output": output} | {f"{name} gradient": each for name, each in gradients.items() if each is not None}
