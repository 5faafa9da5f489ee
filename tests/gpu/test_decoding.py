"""Decoding on Hopper: its kernel's numbers and races in JAX's interpreter, and the step as compiled for an H100."""

import dataclasses

import jax.numpy as jnp
import pytest

from models.kernels import paged_hopper
from models.kernels.attention import AttentionShape
from models.kernels.paged_checks import paged_trial
from sharding.platforms import GPU
from tests.support import tiny
from tests.support.attention import assert_attends_to_pages
from tests.support.gpu import QWEN_3_5, QWEN_30B, SHAPE_8B, two_layers_of, with_shape
from tests.support.sampling import assert_samples_with
from trainers.step.kernel_choice import SamplingKernels

pytestmark = pytest.mark.gpu

H100 = GPU.for_capability((9, 0))
CASES = {
    "whole rows": (AttentionShape(6, 2, 64, 0.2, None), 1),
    "split rows with a window": (AttentionShape(9, 1, 96, 0.2, 150), 3),
    "wide": (AttentionShape(2, 1, 256, 0.1, 70), 2),
    "whole rows with sinks": (AttentionShape(6, 2, 64, 0.2, 128, has_sinks=True), 1),
    "split rows with sinks": (AttentionShape(6, 2, 64, 0.2, None, has_sinks=True), 2),
}


@pytest.mark.long_except("whole rows", "split rows with a window", "whole rows with sinks")
@pytest.mark.parametrize("case", CASES)
def test_the_kernel_follows_the_formula_without_a_race(case, races, monkeypatch):
    kind, splits = CASES[case]
    monkeypatch.setattr(paged_hopper, "_MOST_SPLITS", splits)
    simulated = dataclasses.replace(H100, is_simulated=True)
    assert_attends_to_pages("paged_mosaic", simulated, kind, jnp.bfloat16, [300, 0, 64], 0.01)
    assert races() == [False]


@pytest.mark.long_except("256-4")
@pytest.mark.parametrize(("dim", "rows"), [(64, 256), (128, 4), (128, 256), (256, 4), (256, 256)])
def test_the_kernel_spills_no_register(dim, rows, spilled_bytes):
    function, arguments = paged_trial(
        "paged_mosaic", H100, AttentionShape(14, 2, dim, 0.1, None), jnp.bfloat16, [9] * rows
    )
    assert spilled_bytes(function, *arguments) == [0]


@pytest.mark.long
def test_the_engine_samples_with_the_kernel(tmp_path):
    folder = tiny.write_model(tmp_path, **tiny.VARIANTS["mistral"], num_hidden_layers=2)
    assert_samples_with(SamplingKernels(paged="paged_mosaic"), folder, H100)


def sampling_of(compile_for, overrides, *changes, limit=1024, attention="cudnn"):
    keys = [each for each in overrides if not each.startswith(("name=", "trainer.micro", "data."))]
    lengths = f"data.collator.max_completion_length={limit}", f"data.collator.max_length={limit + 512}"
    batch = "trainer.global_batch_size=32", f"trainer.micro_batch_tokens={limit + 512}"
    result, _ = compile_for("h100-1", "name=grpo", *keys, *lengths, *batch, *changes, attention=attention)
    return result["sampling"] | result["sampling"]["work_per_step"] | result["estimated_step_time_parts_s"]


def test_a_step_has_no_scores_and_copies_neither_weights_nor_pages(compile_for):
    found = sampling_of(
        compile_for, with_shape("grpo", SHAPE_8B, num_hidden_layers=2, vocab_size=1024), "model.lora.rank=16"
    )
    assert "paged_mosaic" in found["summary"]
    assert found["kernels"] <= 30 + 2 * 16  # around the layers, and in each
    assert found["host_turns"] == 1
    # The answers' features alone pass through memory. One layer's scores would add 50 MB, or its keys 400.
    assert found["moved_bytes"] < 2 * 55e6
    assert found["temporary_bytes"] < 0.002 * found["bytes_per_chip"]
    pages = 256 * 1024 * 1024 / 6 * 2 * 4096  # Lengths are spread evenly, so their squares' mean is a third.
    reading = (found["steps"] * 2 * 2 * 218e6 + pages) / 3e12
    assert found["steps"] == 1024
    assert reading < found["sampling"] < 2 * reading


@pytest.mark.long
def test_the_memory_is_the_same_at_limits_of_1k_and_32k(compile_for):
    model = with_shape("grpo", SHAPE_8B, num_hidden_layers=2, vocab_size=1024)
    short, long = (
        sampling_of(compile_for, model),
        sampling_of(compile_for, model, limit=32768, attention="block_sparse"),
    )
    assert long["summary"].partition(" in place")[2].split("; about")[0] == short["summary"].partition(" in place")[2]
    assert long["temporary_bytes"] == pytest.approx(short["temporary_bytes"], rel=0.02)


@pytest.mark.long
def test_experts_are_read_where_they_lie(compile_for):
    found = sampling_of(compile_for, QWEN_30B)
    assert found["host_turns"] == 1
    assert found["moved_bytes"] < 0.15 * 2 * 128 * 3 * 2048 * 768 * 2
    assert found["temporary_bytes"] < 0.01 * found["bytes_per_chip"]


@pytest.mark.long
def test_states_are_updated_in_place(compile_for):
    assert sampling_of(compile_for, two_layers_of(*QWEN_3_5, 1536))["temporary_bytes"] < 0.25 * 256 * 32 * 128 * 128 * 4


@pytest.mark.long
def test_a_quantised_base_is_widened_once(compile_for):
    model = with_shape("grpo", SHAPE_8B, num_hidden_layers=2, vocab_size=1024)
    assert sampling_of(compile_for, model, "model.lora={rank:16}", "model.quantize=nf4")["moved_bytes"] < 2 * 55e6


@pytest.mark.long
@pytest.mark.parametrize("must_repeat", [True, False])
def test_episodes_decode_by_the_same_step_and_keep_one_width_only_where_they_must_repeat(must_repeat, compile_for):
    model = with_shape("grpo", SHAPE_8B, num_hidden_layers=2, vocab_size=1024)
    tools, switch = (
        "trainer.tools=[examples/calculator/calculator.py:calculator]",
        f"trainer.deterministic={must_repeat}",
    )
    found, plain = sampling_of(compile_for, model, switch, tools), sampling_of(compile_for, model, switch)
    assert ("paged_mosaic" in found["summary"], "one width" in found["summary"]) == (True, must_repeat)
    assert (found["kernels"], found["moved_bytes"]) == (plain["kernels"], plain["moved_bytes"])
