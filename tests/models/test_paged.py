"""The kernels for paged attention that need no GPU's compiler, against attention by its formula in NumPy."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas import tpu

from models.kernels.attention import AttentionShape
from models.kernels.paged_backends import TPUPagedKernel
from models.kernels.paged_checks import find_paged_mismatch, paged_trial
from sharding.platforms import CPU, TPU
from tests.support import tiny
from tests.support.attention import assert_attends_to_pages
from tests.support.sampling import assert_samples_with
from trainers.step.kernel_choice import SamplingKernels

SMALL_TPU = dataclasses.replace(TPU, page_tokens=16)


@pytest.fixture
def on_a_tpu():
    device = jax.sharding.AbstractDevice("TPU v5e", 1, "tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        yield


@pytest.fixture
def interpreted(monkeypatch):
    """Pallas's interpreter takes this kernel only if a constant index has a shape."""
    monkeypatch.setattr(jax._src.literals.TypedInt, "shape", (), raising=False)
    with tpu.force_tpu_interpret_mode(True):
        yield


@pytest.mark.parametrize(("window", "has_sinks"), [(None, False), (40, False), (40, True)])
def test_the_plain_form_follows_the_formula_over_several_turns(window, has_sinks):
    lengths = [0, 1, 32, 33, 390, 64, 65, 100, 7, 150, 150]
    kind = AttentionShape(6, 2, 24, 0.3, window, has_sinks=has_sinks)
    assert_attends_to_pages("xla", CPU, kind, jnp.float32, lengths, 1e-5)


@pytest.mark.newest
@pytest.mark.long_except("20")
@pytest.mark.parametrize("window", [None, 20])
def test_the_tpus_kernel_follows_the_formula_in_its_interpreter(window, interpreted, on_a_tpu, monkeypatch):
    monkeypatch.setattr("models.kernels.paged_backends._TPU_TABLE_ENTRIES", 8)  # two rows at a time
    kind = AttentionShape(4, 2, 64, 0.2, window)
    assert_attends_to_pages("ragged_paged", SMALL_TPU, kind, jnp.bfloat16, [50, 0, 17], 0.01)


@pytest.mark.newest
def test_the_tpus_kernel_lowers_for_a_tpu(on_a_tpu):
    function, arguments = paged_trial(
        "ragged_paged", TPU, AttentionShape(32, 8, 128, 0.1, None), jnp.bfloat16, [300] * 16
    )
    assert "@tpu_custom_call" in jax.jit(function).trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()


def test_the_check_finds_a_kernel_that_misses_one_key(monkeypatch, interpreted, on_a_tpu):
    attend = TPUPagedKernel.attend
    monkeypatch.setattr(TPUPagedKernel, "attend", lambda *given: attend(*given[:5], given[5] - 1, given[6]))
    problem = find_paged_mismatch("ragged_paged", SMALL_TPU, [AttentionShape(4, 2, 64, 0.2, None)], jnp.bfloat16)
    assert "output differs" in problem


def test_the_engine_samples_with_the_tpus_kernel(tmp_path, interpreted):
    folder = tiny.write_model(tmp_path, **tiny.VARIANTS["mistral"])
    assert_samples_with(SamplingKernels(paged="ragged_paged"), folder, SMALL_TPU, "mesh.tensor_axis_size=2", devices=2)
