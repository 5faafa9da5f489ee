"""Each family in the step, on meshes, and in every objective. tests/models has its plain pass."""

import json

import numpy as np
import pytest

from sharding.platforms import CPU, GPU
from tests.support import families, steps, tiny
from tests.support.models import load_folder
from tests.support.runs import SftRun, export, read_checkpoint, read_tensors
from tests.support.steps import layout_of
from tools.benchmarks.byte_tokenizer import byte_tokenizer
from trainers.step.utilization import Work, necessary_flops

SHORT = "data.collator.max_length=64"
SHARED_AXES = "mesh.tensor_axis_size=2", "mesh.sequence_axis_size=2"


@pytest.fixture(scope="module", params=families.TRAINED)
def family(request, tmp_path_factory):
    model, params = load_folder(families.write_model(tmp_path_factory.mktemp("model"), request.param))
    return model, params, steps.plain_loss_and_gradients(model, params)


@pytest.mark.long_except("gemma3-unrolled, in lanes")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("platform", "overrides", "recompute"),
    [(CPU, SHARED_AXES, "mlp"), (GPU, SHARED_AXES[:1], "none")],
    ids=["in a scan", "unrolled, in lanes"],
)
def test_packed_examples_and_a_shared_prompt_on_8_devices_equal_plain_sequences(family, platform, overrides, recompute):
    model, params, plain = family
    layout = layout_of(model.architecture, *overrides, platform=platform)
    steps.assert_equals_plain_sequences(layout, params, plain, recompute)


@pytest.mark.parametrize("family", ["gemma4"], indirect=True)
def test_the_backward_pass_ends_at_the_lowest_trained_layer_of_any_stack(family):
    model, params, plain = family
    frozen = "trainer.frozen=[embed,model_projection,projection_norm,{pattern:mlp,layers:[4]}]"
    layout = layout_of(model.architecture, "trainer.trained_layers={which:last,count:4}", frozen)
    assert layout.selection.trained_layers["layers/self_attn/q_proj/kernel"] == [3, 4]
    assert layout.selection.trained_layers["layers/wide_mlp/up_proj/kernel"] == [3, 5]
    assert "layers/self_attn/k_proj/kernel" not in layout.selection
    steps.assert_equals_plain_sequences(layout, params, plain, "layer")


def test_the_flop_count_follows_each_layers_kind(tmp_path):
    def forward_and_backward(name, work):
        model, _ = load_folder(families.write_model(tmp_path / name, name))
        return necessary_flops(work, layout_of(model.architecture, devices=1)) / 6

    mlp, attention, delta_net = 3 * 32 * 48, 32 * (2 * 64 + 32 + 32 + 64), 32 * (32 + 32 + 3 * 48 + 2 * 8)
    assert forward_and_backward("qwen3_5", Work(1, 0, 0, 1)) == 5 * mlp + 2 * attention + 3 * (
        delta_net + 3 * 8 * 8 * 6
    )
    assert forward_and_backward("qwen3_5", Work(0, 0, 1, 1)) == 2 * 2 * 4 * 16
    assert forward_and_backward("gemma4", Work(0, 0, 1, 1)) == 2 * 4 * (4 * 16 + 2 * 32)


def pairs(count):
    return [{"prompt": f"{n} + 1?", "chosen": f"It is {n + 1}.", "rejected": "No" + "o" * n} for n in range(count)]


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "recipe", "overrides"),
    [
        ("gemma4", "dpo", ["model.lora.rank=2"]),
        ("qwen3_5", "dpo", ["model.compute_dtype=bfloat16"]),
        ("gemma3", "reward", []),
        ("mixtral", "dpo", ["model.lora.rank=2", "trainer.router_aux_loss_weight=0.01"]),
        ("gpt_oss", "dpo", ["model.lora.rank=2", "model.compute_dtype=bfloat16"]),
        ("gpt_oss", "reward", []),
        ("gemma4_moe", "kto", ["model.lora.rank=2"]),
        ("gemma4_unified", "orpo", []),
        ("qwen3_next", "reward", ["model.lora.rank=2"]),
        ("ministral3", "reward", []),
        ("granite", "simpo", []),
        ("olmo3", "kto", []),
        ("smollm3", "orpo", []),
        ("phi3", "simpo", ["model.lora.rank=2"]),
    ],
)
def test_an_objective_learns_resumes_exactly_and_exports(name, recipe, overrides, tmp_path):
    model, data = families.write_model(tmp_path / "model", name), tiny.write_rows(tmp_path / "rows.jsonl", pairs(4))
    whole, resumed = (SftRun(tmp_path / folder, model, data) for folder in ("whole", "resumed"))
    settings = f"recipe={recipe}", "trainer.epochs=null", "data.shuffle=false", SHORT, *overrides
    for run, updates in (whole, 4), (resumed, 2), (resumed, 4):
        run.train(*settings, f"trainer.max_steps={updates}").succeeded()
    resumed.assert_same_as(whole)
    assert whole.column("loss")[-1] < whole.column("loss")[0 if recipe != "kto" else 1]
    export(whole.folder, tmp_path / "out", "--dtype", "float32").succeeded()
    names = read_tensors(model).keys()
    expected = names - {"lm_head.weight"} | {"score.weight"} if recipe == "reward" else names
    assert read_tensors(tmp_path / "out").keys() == expected
    if name == "gemma4":
        assert "optimizer/slow/layers/layer_scalar" not in " ".join(read_checkpoint(whole.saved(4, "resume")))


def test_gemma_4_cannot_be_a_reward_model(tmp_path):
    run = SftRun(
        tmp_path / "run",
        families.write_model(tmp_path / "model", "gemma4"),
        tiny.write_rows(tmp_path / "rows.jsonl", pairs(4)),
    )
    run.train("recipe=reward", SHORT).failed_with("no reward model of type gemma4_text")


@pytest.mark.slow
def test_a_family_trains_from_scratch_with_its_options(sft, tmp_path):
    shape = {"vocab_size": 264, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    heads = {"num_key_heads": 1, "num_value_heads": 2, "key_head_dim": 8, "value_head_dim": 8}
    sft.train(
        "initialization=null",
        f"data.collator.tokenizer_url={sft.model}",
        "model={model_type:qwen3_5_text,num_hidden_layers:1}",
        *(f"model.{key}={value}" for key, value in shape.items()),
        *(f"model.options.linear_{key}={value}" for key, value in heads.items()),
    ).succeeded()
    assert sft.column("loss")[0] == pytest.approx(np.log(264), abs=0.1)
    assert sft.column("loss")[-1] < 5.5
    export(sft.folder, tmp_path / "out").succeeded()
    assert json.loads((tmp_path / "out/config.json").read_text())["linear_num_value_heads"] == 2
    assert read_tensors(tmp_path / "out")["model.layers.0.linear_attn.conv1d.weight"].shape == (32, 1, 4)


def test_a_token_that_the_smallest_gemma_has_no_row_for_is_refused_only_in_a_row(tmp_path):
    tokenizer, model = byte_tokenizer(), families.write_model(tmp_path / "model", "gemma3")
    tokenizer.add_tokens([*(f"<{number}>" for number in range(len(tokenizer), 264)), "<image_soft_token>"])
    tokenizer.save_pretrained(model)
    rows = [{"prompt": "Say it.", "completion": "Fine." if number < 4 else "<image_soft_token>"} for number in range(8)]
    run = SftRun(tmp_path / "run", model, tiny.write_rows(tmp_path / "rows.jsonl", rows))
    run.train("data.shuffle=false").failed_with("no embedding for token 264", "saved at step 1")
