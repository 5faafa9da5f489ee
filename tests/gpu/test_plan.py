"""The update as XLA compiles it for GPUs. The limits are today's counts with a little room, so a step back fails."""

import importlib.util
import re

import pytest

import tools.plan
from tests.support.gpu import (
    GEMMA_4,
    LAYER_WEIGHTS,
    LAYERS,
    MAIN_JOB,
    QWEN_3_5,
    QWEN_30B,
    SHAPE_1B,
    SHAPE_8B,
    VOCABULARY,
    two_layers_of,
    with_shape,
)
from tests.support.runs import SHARED, call
from tools.planning.hlo import find_collectives

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def main_job(compile_for):
    return compile_for("h100-1", *MAIN_JOB)


def test_the_main_job_wastes_no_product_and_fills_the_card(main_job):
    result, _ = main_job
    work = result["work_per_token"]
    assert work["product_flops"] == pytest.approx(6 * LAYERS * LAYER_WEIGHTS + 4 * 2048 * VOCABULARY, rel=1e-3)
    assert work["moved_bytes"] < 5.85e6
    assert work["kernels"] < 1250
    assert (work["host_turns"], work["unsized_loops"]) == (result["micro_batch_tokens"] / result["logit_chunk"], [])
    assert result["attention_computed_over_needed"] == pytest.approx((1024 + 128) / 1025)
    assert work["attention_forward_calls"] == work["attention_backward_calls"] == LAYERS
    assert result["micro_batch_tokens"] == 1024 * result["micro_batch"]["lanes"]
    assert result["peak_bytes_per_chip"] > 0.75 * 80 * 2**30


def test_the_counts_are_those_of_an_independent_counter(main_job):
    if not (script := SHARED / "gpu" / "hlo_cost.py").exists():
        pytest.skip("the other counter is not here")
    spec = importlib.util.spec_from_file_location("hlo_cost", script)
    spec.loader.exec_module(peer := importlib.util.module_from_spec(spec))
    (result, program), work = main_job, main_job[0]["work_per_token"]
    tokens = result["micro_batch_tokens"]
    totals, _ = peer.cost(program, tokens / result["logit_chunk"])
    expected = totals["flops"] / tokens, totals["bytes"] / tokens, totals["attention forward"]
    assert (work["product_flops"], work["moved_bytes"], work["attention_forward_calls"]) == pytest.approx(expected)


def test_the_estimated_time_is_that_of_the_counts_at_an_h100s_usual_rates(main_job):
    result, work = main_job[0], main_job[0]["work_per_token"]
    attention = LAYERS * 14 * 2048 * (1024 + 128) / 2
    per_token = work["product_flops"] / 700e12 + work["moved_bytes"] / 3e12 + attention / 500e12
    tokens = result["micro_batches_per_update"] * result["micro_batch_tokens"]
    assert result["estimated_step_time_s"] == pytest.approx(tokens * per_token, rel=0.03)


def test_lora_on_8b_moves_little(compile_for):
    result, _ = compile_for("h100-1", *with_shape("sft", SHAPE_8B), "model.lora={rank:16}")
    work = result["work_per_token"]
    assert work["moved_bytes"] < 19.7e6
    assert work["product_flops"] < 30.3e9
    assert work["attention_forward_calls"] == 32


@pytest.mark.long
def test_qlora_on_8b_fits_half_of_a_24_gb_card(compile_for):
    keys = "model.lora={rank:16}", "model.quantize=nf4", "model.recompute=layer", "trainer.micro_batch_tokens=2048"
    result, _ = compile_for("h100-1", *with_shape("sft", SHAPE_8B), *keys)
    assert result["peak_bytes_per_chip"] < 12e9  # the layers' kernels alone are 14 GB in bfloat16


@pytest.mark.long_except("main job")
@pytest.mark.parametrize(
    ("gpus", "overrides"), [("h100-8", MAIN_JOB), ("a100-8", with_shape("sft", SHAPE_1B))], ids=["main job", "sft"]
)
def test_the_layers_weights_and_gradients_travel_beside_products(gpus, overrides, compile_for):
    _, program = compile_for(gpus, *overrides, "trainer.micro_batch_tokens=8192")
    moved = hidden = 0
    for each in find_collectives(program, 8):
        if each.kind in ("all-gather", "reduce-scatter"):
            # XLA joins the embedding and the head to a layer's message. Only the layer's part counts here.
            sizes = [(shape[0] * shape[1], VOCABULARY in shape) for shape in each.shapes if len(shape) == 2]
            in_layers = sum(size for size, is_end in sizes if not is_end) / max(1, sum(size for size, _ in sizes))
            moved, hidden = moved + each.bytes * in_layers, hidden + each.is_hidden * each.bytes * in_layers
    assert moved >= (3 * LAYERS - 1) * 3 * 2048 * 8192 * 2 * 7 / 8  # the MLPs: gathered twice, and reduced
    assert hidden / moved >= 0.9


@pytest.mark.long_except("l40s-1-sft-mlp-2")
@pytest.mark.parametrize(
    ("gpus", "recipe", "recompute", "forward_calls"),
    [("l40s-1", "sft", "mlp", 2), ("h200-1", "sft", "layer", 4), ("a100-1", "dpo", "none", 4)],
)
def test_attention_runs_again_only_if_planned_or_for_a_reference(gpus, recipe, recompute, forward_calls, compile_for):
    overrides = with_shape(recipe, SHAPE_1B, num_hidden_layers=2, recompute=recompute)
    work = compile_for(gpus, *overrides)[0]["work_per_token"]
    assert (work["attention_forward_calls"], work["attention_backward_calls"]) == (forward_calls, 2)


@pytest.mark.long
def test_a_trained_embedding_is_touched_only_at_its_tokens_rows(compile_for):
    overrides = with_shape("sft", SHAPE_1B, num_hidden_layers=1)
    frozen, trained = (
        compile_for("h100-1", *overrides, "trainer.micro_batch_tokens=2048", f"trainer.frozen={patterns}")[0]
        for patterns in ("[embed]", "[]")
    )
    extra = trained["work_per_token"]["moved_bytes"] - frozen["work_per_token"]["moved_bytes"]
    assert extra < 0.1 * 4 * VOCABULARY  # of one pass over the float32 table, for each of as many tokens as its width


@pytest.mark.long
def test_with_the_deterministic_switch_no_scatter_adds_in_a_free_order(compile_for):
    def unordered_scatters(deterministic):
        overrides = with_shape("sft", SHAPE_1B, num_hidden_layers=1)
        _, program = compile_for("h100-1", *overrides, f"trainer.deterministic={deterministic}")
        return [line for line in re.findall(r" scatter\(.*", program) if "unique_indices=true" not in line]

    assert unordered_scatters(False)
    assert not unordered_scatters(True)


def test_an_offloaded_optimizer_takes_memory_only_while_it_is_applied(compile_for):
    overrides = with_shape("sft", SHAPE_1B, num_hidden_layers=1)
    result, _ = compile_for("h100-1", *overrides, "trainer.offload_optimizer=true", "trainer.micro_batch_tokens=2048")
    assert result["bytes_per_chip"]["optimizer"] < 1e6
    assert result["bytes_per_chip"]["activations"] >= 8 * (LAYER_WEIGHTS + 2 * 2048 * VOCABULARY)


@pytest.mark.long
@pytest.mark.parametrize("family", [QWEN_3_5, GEMMA_4], ids=lambda f: f[0])
def test_activations_are_linear_in_the_length(family, compile_for):
    short, long = (
        compile_for("h200-1", *two_layers_of(*family, length), attention="block_sparse")[0]["bytes_per_chip"]
        for length in (16384, 65536)
    )
    short, long = short["activations"], long["activations"]
    assert 3 * short < long < 4.3 * short


@pytest.mark.long
def test_only_the_layers_with_wide_heads_leave_the_fused_kernel(compile_for):
    result, _ = compile_for("h100-1", *two_layers_of(*GEMMA_4, 2048), "model.attention_backend=cudnn")
    assert result["kernel_summary"] == "cudnn attention (blockwise in the layers with heads of 512)"
    assert result["work_per_token"]["attention_backward_calls"] == 1


CARDS = {
    "t4": ("float32", "blockwise"),
    "l4": ("bfloat16", "blockwise"),
    "a100": ("bfloat16", "blockwise"),
    "h100": ("bfloat16", "cudnn"),
    "b200": ("bfloat16", "cudnn"),
    "rtx5090": ("bfloat16", "blockwise"),
}


@pytest.mark.long
@pytest.mark.parametrize("family", [QWEN_3_5, GEMMA_4], ids=lambda family: family[0])
@pytest.mark.parametrize("card", CARDS)
def test_heads_of_256_compile_for_every_card(card, family, compile_for):
    dtype, attention = CARDS[card]
    result, program = compile_for(f"{card}-1", *two_layers_of(*family, 256), attention=attention)
    assert result["compute_dtype"] == dtype
    assert ("__cudnn$fmha" in program) == (attention == "cudnn")


@pytest.mark.long
@pytest.mark.parametrize(("card", "dtype"), [("t4", "auto"), ("t4", "bfloat16"), ("rtx5090", "auto")])
def test_experts_and_the_sampler_compile_for_the_oldest_and_the_newest_card(card, dtype, compile_for):
    shape = {"model_type": "qwen3_moe", "hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 1}
    keys = f"model.compute_dtype={dtype}", "model.lora.rank=4", "model.quantize=nf4", "trainer.global_batch_size=2"
    lengths = "data.collator.max_length=256", "data.collator.max_completion_length=64"
    overrides = *with_shape("grpo", shape, head_dim=64, vocab_size=1024), *keys, *lengths
    result, _ = compile_for(f"{card}-1", *overrides, attention="blockwise" if card == "t4" else "cudnn")
    assert result["sampling"]["work_per_step"]["product_flops"] > 0


def test_a_kernel_that_refuses_the_type_is_an_error_that_names_the_key():
    arguments = [*MAIN_JOB, "model.attention_backend=cudnn", "model.compute_dtype=float32", "--gpu", "h100-1"]
    call(tools.plan.main, [*arguments, "initialization=/no/such/folder"]).failed_with("attention_backend", "float32")


@pytest.mark.long_except("mosaic")
@pytest.mark.parametrize("kernel", ["loop", "mosaic"])
def test_experts_stay_on_their_devices_and_cost_by_those_chosen(kernel, compile_for):
    result, program = compile_for("h200-8", *QWEN_30B, "mesh.expert_axis_size=8", f"model.expert_backend={kernel}")
    dense, chosen = 2048 * (2 * 4096 + 2 * 512 + 128), 8 * 3 * 2048 * 768
    # Along an expert axis, the loop's backward pass computes two of an expert's three products again.
    needed, recomputed = 6 * (2 * (dense + chosen) + 2048 * 1024), 2 * 2 * chosen * 2 / 3 * (kernel == "loop")
    assert needed + recomputed < result["work_per_token"]["product_flops"] < 1.1 * (needed + recomputed)
    assert not [each for each in find_collectives(program, 8) for shape in each.shapes if 768 in shape]
