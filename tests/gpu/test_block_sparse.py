"""The block-sparse kernels: their numbers and races in JAX's interpreter, and their registers as compiled."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from models.kernels.attention import AttentionShape
from models.kernels.block_sparse import block_sparse_attention
from models.kernels.checks import find_mismatch
from models.kernels.hopper import plgpu
from models.token_layout import TokenLayout
from tests.support.attention import both_passes, by_the_formula, inputs_for, lanes_of
from tests.support.updates import adapter_gradients
from tests.trainers.test_step import as_on_a_gpu

pytestmark = pytest.mark.gpu

INTERPRETED = functools.partial(block_sparse_attention, interpret=True)
# The first lane has blocks that are full, partly visible and empty. In the second, one answer has no tokens.
PACKED = lanes_of([(20,), (260, 30, 70), (3,), (110,)], length=500)
TWO_LANES = lanes_of([(40, 50, 0, 60)], [], length=170)
CASES = {
    "packed": (PACKED, None, 1, 1, 64),
    "window and groups": (TWO_LANES, 70, 4, 2, 80),
    "wide": (lanes_of([(100, 20, 30)], length=150), None, 1, 1, 256),
    "wide groups with a window": (PACKED, 200, 2, 1, 192),
}


@pytest.mark.long_except("packed", "window and groups")
@pytest.mark.parametrize("case", CASES)
def test_both_passes_follow_the_formula_without_a_race(case, races):
    layout, window, *heads = CASES[case]
    arguments = layout, window, 2 * heads[-1] ** -0.5, *inputs_for(layout, *heads, jnp.bfloat16)
    for found, expected in zip(both_passes(INTERPRETED, *arguments), by_the_formula(*arguments), strict=True):
        assert np.abs(found - expected).max() < 0.01 * np.abs(expected).max()
    assert races() == [False] * (3 if heads[-1] <= 128 else 4)


def test_sinks_take_their_share_in_both_passes(races):
    layout, sinks = lanes_of([(40, 30, 20), (30,)], length=128), np.float32([4, -1])
    arguments = layout, 70, 0.25, *inputs_for(layout, 2, 1, 64, jnp.bfloat16)
    results = both_passes(INTERPRETED, *arguments, sinks=sinks), by_the_formula(*arguments, sinks=sinks)
    for found, expected in zip(*results, strict=True):
        assert np.abs(found - expected).max() < 0.01 * np.abs(expected).max()
    assert races() == [False] * 3


@pytest.mark.long
def test_an_update_has_the_gradients_of_plain_attention(tiny_model):
    options = as_on_a_gpu() | {"plan": (512, "none", 100, 2)}
    (loss, found), (plain_loss, expected) = (
        adapter_gradients(tiny_model, "model.compute_dtype=bfloat16", **options | {"backend": name})
        for name in ("block_sparse", "plain")
    )
    assert loss == pytest.approx(plain_loss, rel=2e-3)
    for path, gradient in expected.items():
        assert np.linalg.norm(found[path] - gradient) < 0.1 * np.linalg.norm(gradient), path


@pytest.mark.long
def test_it_passes_the_check_at_start_up():
    assert find_mismatch(INTERPRETED, [AttentionShape(2, 1, 64, 0.125, 100)], jnp.bfloat16, 300, 2) is None


def test_the_interpreter_notices_a_missing_fence(races, monkeypatch):
    monkeypatch.setattr(plgpu, "commit_smem", lambda: None)
    layout = lanes_of([(128,)], length=128)
    *inputs, _ = inputs_for(layout, 1, 1, 64, jnp.bfloat16)
    INTERPRETED(layout)(*inputs, 0.123).block_until_ready()
    assert races() == [True]


@pytest.mark.long_except("128-False")
@pytest.mark.parametrize(("dim", "has_sinks"), [(64, False), (64, True), (128, False), (192, False), (256, False)])
def test_no_kernel_spills_registers(dim, has_sinks, spilled_bytes):
    def run(layout, query, key, value):
        attend, sinks = block_sparse_attention(layout), jnp.arange(32.0) if has_sinks else None
        output, pullback = jax.vjp(lambda *inputs: attend(*inputs, 0.1, sinks), query, key, value)
        return pullback(output)

    layout = TokenLayout(*[jax.ShapeDtypeStruct((2, 32768), jnp.int32)] * 3)
    inputs = (jax.ShapeDtypeStruct((2, 32768, heads, dim), jnp.bfloat16) for heads in (32, 8, 8))
    assert spilled_bytes(run, layout, *inputs) == [0] * (3 if dim <= 128 else 4)
