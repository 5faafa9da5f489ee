import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from collators.packing import Demand
from models.kernels.attention import AttentionShape, plain_attention
from models.kernels.backends import attention_work
from models.kernels.blockwise import blockwise_attention
from models.kernels.checks import find_mismatch
from models.kernels.cudnn import cudnn_attention
from models.kernels.sparsity import EMPTY, FULL, PARTIAL, KeyRanges
from models.kernels.splash import most_partial_blocks, splash_attention
from models.token_layout import TokenLayout
from sharding.platforms import GPU
from tests.support.attention import both_passes, by_the_formula, inputs_for, lanes_of, random_lanes, visible
from trainers.step.kernel_choice import sample_layout
from trainers.step.programs import Plan

ON_A_CPU = {
    "plain": plain_attention,
    "blockwise": functools.partial(blockwise_attention, block=32),
    "splash": functools.partial(splash_attention, interpret=True, block=128),
    "cudnn": functools.partial(cudnn_attention, implementation="xla"),
}
# A plain example, a prompt with two answers, a short example, and padding.
LAYOUT = lanes_of([(140,), (50, 70, 61), (2,)], length=330)
SEGMENTS, SCALE = LAYOUT.segments[0], 0.3
QUERY, KEY, VALUE, _ = inputs_for(LAYOUT, 4, 2, 16)
# The first lane has blocks that are wholly visible, and an answer without tokens. The second is empty.
LONG = lanes_of([(5,), (270, 140, 0, 150), (40,)], [], length=620)


@pytest.mark.newest
@pytest.mark.parametrize("name", ON_A_CPU)
@pytest.mark.parametrize(("layout", "window"), [(LAYOUT, None), (LONG, 300)], ids=["short", "long with a window"])
def test_both_passes_follow_the_formula(name, layout, window):
    arguments, is_real = (layout, window, SCALE, *inputs_for(layout, 4, 2, 16)), layout.segments > 0
    for found, expected in zip(both_passes(ON_A_CPU[name], *arguments), by_the_formula(*arguments), strict=True):
        np.testing.assert_allclose(found[is_real], expected[is_real], atol=3e-5)


@pytest.mark.newest
@pytest.mark.parametrize("name", ON_A_CPU)
def test_sinks_take_their_share_in_both_passes(name):
    layout = lanes_of([(30, 50, 40)], [(90,), (35,)], length=128)
    arguments, sinks = (layout, 60, SCALE, *inputs_for(layout, 4, 2, 16)), np.float32([3.3, -1, 0.5, 6])
    (found, *gradients), (expected, *wanted) = (
        each(*arguments, sinks=sinks) for each in (functools.partial(both_passes, ON_A_CPU[name]), by_the_formula)
    )
    np.testing.assert_allclose(found[layout.segments > 0], expected[layout.segments > 0], atol=3e-5)
    for gradient, formula in zip(gradients, wanted, strict=True):
        np.testing.assert_allclose(gradient, formula, atol=1e-4)


def test_cudnn_gets_its_sinks_unrounded_in_bfloat16(monkeypatch):
    calls, sinks = [], np.float32([3.3, -1.07, 0.51, 17.06])
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *inputs, **_: calls.append(inputs) or inputs[0])
    cudnn_attention(LAYOUT)(*(each.astype(jnp.bfloat16) for each in (QUERY, KEY, VALUE)), SCALE, sinks=sinks)
    query, key, value = (np.asarray(each[0], float) for each in calls[0])
    np.testing.assert_allclose(query[200] @ key[0, 0] * SCALE, sinks, rtol=2e-5)
    assert not value[0].any()


def test_the_check_finds_a_kernel_that_drops_the_sinks():
    def without(layout):
        return lambda *inputs, sinks: plain_attention(layout)(*inputs)

    kinds = [AttentionShape(4, 2, 16, 0.25, None, has_sinks=True)]
    assert "output differs" in find_mismatch(without, kinds, jnp.bfloat16, 64)
    assert find_mismatch(ON_A_CPU["cudnn"], kinds, jnp.bfloat16, 64) is None


@pytest.mark.parametrize("name", ON_A_CPU)
def test_an_example_changes_no_bit_of_another(name):
    attend, is_first = jax.jit(lambda *inputs: ON_A_CPU[name](LAYOUT)(*inputs, SCALE)), (SEGMENTS == 1)[:, None, None]
    changed = attend(QUERY, np.where(is_first, -KEY, KEY), np.where(is_first, 7.0, VALUE))
    np.testing.assert_array_equal(changed[0, SEGMENTS > 1], attend(QUERY, KEY, VALUE)[0, SEGMENTS > 1])


def test_blockwise_never_reads_the_blocks_of_another_example():
    poisoned = np.where((np.arange(330) < 128)[None, :, None, None], np.nan, VALUE).astype("f")
    output = jax.jit(blockwise_attention(LAYOUT, block=32), static_argnums=3)(QUERY, KEY, poisoned, SCALE)
    assert np.isfinite(output[0, 160:]).all()


def test_blockwise_never_reads_the_chosen_answer_for_the_rejected_one():
    poisoned = np.where((np.arange(330) // 32 == 7)[None, :, None, None], np.nan, VALUE).astype("f")
    output = jax.jit(blockwise_attention(LAYOUT, block=32), static_argnums=3)(QUERY, KEY, poisoned, SCALE)
    assert np.isnan(output[0, 224:260]).all()
    assert np.isfinite(output[0, 288:320]).all()


@pytest.mark.parametrize("window", [None, 1, 7, 40])
def test_key_ranges_give_the_mask_and_its_blocks_and_few_of_those_are_partly_visible(window):
    layout, indices = random_lanes(np.random.default_rng(0), 200, 192), np.arange(192)
    ranges, expected = jax.jit(KeyRanges.of)(layout.within_window(window)), visible(layout, window)
    found = KeyRanges(*(np.asarray(each)[..., None] for each in ranges)).sees(indices[:, None], indices)
    np.testing.assert_array_equal(found, expected)
    pairs = expected.reshape(200, 48, 4, 48, 4).sum(axis=(2, 4))
    blocks = np.select([pairs == 0, pairs == 16], [EMPTY, FULL], PARTIAL)
    np.testing.assert_array_equal(jax.jit(lambda ranges: ranges.blocks(4))(ranges), blocks)
    assert (blocks == PARTIAL).sum(axis=(1, 2)).max() <= most_partial_blocks(48, window is not None)


def test_work_is_counted_in_the_blocks_that_each_kernel_visits():
    kind, platform = AttentionShape(4, 2, 64, 1, None), GPU.for_capability((9, 0))
    mask = np.pad(visible(LONG), [(0, 0), (0, 20), (0, 20)])
    is_live = mask.reshape(2, 5, 128, 5, 128).any(axis=(2, 4))
    blocks = {"block_sparse": is_live.sum(), "cudnn": 2 * 15}
    for name, count in blocks.items():
        work = attention_work(name, platform, kind, LONG)
        assert (work.needed_pairs, work.computed_pairs) == (visible(LONG)[LONG.segments > 0].sum(), count * 128**2)


def test_on_chats_the_block_sparse_kernel_computes_little_more_than_is_needed():
    chats = np.random.default_rng(0).lognormal(np.log(400), 0.9, 4096).clip(8, 8192).astype(int)
    sample = sample_layout(Demand(chats.tolist(), 128), Plan(8192, "none", 1))
    kind, platform = AttentionShape(32, 8, 128, 1, None), GPU.for_capability((9, 0))
    sparse, masked = (attention_work(name, platform, kind, sample) for name in ("block_sparse", "cudnn"))
    assert sparse.computed_pairs < 1.5 * sparse.needed_pairs < 0.3 * masked.computed_pairs


def test_a_sample_of_examples_with_shared_prompts_is_laid_out_as_they_are_packed():
    sample = sample_layout(Demand([60], 4, parts=(1, 3, 2)), Plan(256, "none", 1, lanes=2))
    for found, expected in zip(sample[:3], lanes_of(*[[(10, 30, 20)] * 2] * 2, length=128), strict=False):
        np.testing.assert_array_equal(found[0], expected)


def test_splash_marks_the_blocks_between_examples_as_dead():
    (kernel,) = splash_attention(lanes_of([(128,)] * 3, length=384)).args[0]
    np.testing.assert_array_equal(kernel.fwd_mask_info.block_mask[0] != 0, np.eye(3, dtype=bool))


@pytest.mark.newest
def test_splash_lowers_for_a_tpu_with_a_mask_that_is_linear_in_the_length():
    def largest_array(length):
        def run(layout, *inputs):
            output, pullback = jax.vjp(lambda *inputs: splash_attention(layout)(*inputs, SCALE), *inputs)
            return pullback(output)

        layout = TokenLayout(*[jax.ShapeDtypeStruct((1, length), jnp.int32)] * 3)
        inputs = [jax.ShapeDtypeStruct((1, length, heads, 128), jnp.bfloat16) for heads in (2, 1, 1)]
        text = jax.jit(run).trace(layout, *inputs).lower(lowering_platforms=("tpu",)).as_text()
        assert text.count("@tpu_custom_call") == 3
        return max(math.prod(map(int, sizes.split("x"))) for sizes in re.findall(r"tensor<([\dx]+)x\w+>", text))

    assert largest_array(131072) == 4 * largest_array(32768) < 131072**2 / 40


def test_cudnn_is_given_a_mask_and_never_the_offsets_that_misread_grouped_keys(monkeypatch):
    calls = []
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda query, *_, **options: calls.append(options) or query)
    cudnn_attention(LAYOUT)(QUERY, KEY, VALUE, SCALE)
    (options,) = calls
    assert options.keys() == {"mask", "scale", "is_causal", "implementation"}
    assert not (options["mask"][0, 0, :330, :330] & (SEGMENTS[:, None] != SEGMENTS)).any()
