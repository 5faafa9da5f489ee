"""LoRA on a quantised base against plain LoRA on weights that the tests have rounded themselves."""

import dataclasses
import json

import jax
import numpy as np
import pytest

import tools.evaluate
import tools.generate
import tools.spectrum
from horizonlm_store.stored_model import open_model
from models.sampling.settings import Sampling
from models.weight_views import ExtendedWeights
from sharding.platforms import CPU
from tests.support import families, pairs, rollouts, tiny
from tests.support.quantizing import write_widened_copy
from tests.support.runs import SftRun, call, export, read_checkpoint, read_tensors
from tests.support.updates import adapter_gradients, assert_same_update
from tests.trainers.test_step import as_on_a_gpu, make_programs
from trainers.step.engine_sizing import fit_engine
from trainers.step.layer_loop import split_residuals
from trainers.step.policy import Answering
from trainers.step.utilization import Work, necessary_flops

LORA, NF4 = ("model.lora.rank=4", "trainer.groups.slow.lr=1e-2"), "model.quantize=nf4"
HELD_OUT = "data.held_out=4"
SLOW = pytest.mark.slow


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Two blocks in the inputs that `tensor` shares, and one in the others, which `fsdp` cannot divide."""
    return tiny.write_model(tmp_path_factory.mktemp("base"), num_hidden_layers=2, head_dim=32, intermediate_size=128)


@pytest.fixture(scope="module")
def widened(base, tmp_path_factory):
    return {codec: write_widened_copy(base, tmp_path_factory.mktemp(codec) / "m", codec) for codec in ("nf4", "int8")}


@pytest.fixture(scope="module")
def trained(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    rows = [{"messages": row["episode_00"]} for row in tiny.horizons(16)]
    run = SftRun(folder / "run", base, tiny.write_rows(folder / "sft.jsonl", rows))
    assert "with LoRA on a base in nf4" in run.train(*LORA, NF4, HELD_OUT).succeeded().out
    return run


@pytest.mark.long_except("nf4-overrides1-options1", "int8-overrides2-options2")
@pytest.mark.parametrize(
    ("codec", "overrides", "options"),
    [
        ("nf4", [], {}),
        ("nf4", ["mesh.tensor_axis_size=2"], as_on_a_gpu("none", 4)),
        ("int8", ["mesh={sequence_axis_size:2,tensor_axis_size:2}"], {"devices": 8, "plan": (256, "layer", 64)}),
    ],
)
def test_loss_and_gradients_are_plain_loras_on_the_widened_weights(codec, overrides, options, base, widened):
    found = adapter_gradients(base, f"model.quantize={codec}", *overrides, **options)
    assert_same_update(found, adapter_gradients(widened[codec]))


@pytest.mark.long_except("phi3")
@SLOW
@pytest.mark.parametrize("name", families.TRAINED)
def test_every_family_trains_as_on_its_widened_weights(name, tmp_path):
    base = families.write_model(tmp_path / "base", name)
    expected = adapter_gradients(write_widened_copy(base, tmp_path / "widened", "nf4"))
    assert_same_update(adapter_gradients(base, NF4), expected)


@pytest.mark.parametrize("recompute", ["none", "mlp", "layer"])
@pytest.mark.parametrize("module", ["layer_scan", "layer_unroll"])
def test_no_kernel_is_kept_for_the_backward_pass(module, recompute, base, monkeypatch):
    def noting(pullback, inputs):
        activations, rebuild = split_residuals(pullback, inputs)
        kept.extend(array.shape for array in activations)
        return activations, rebuild

    kept, platform = [], dataclasses.replace(CPU, unrolled_layers=8 * (module == "layer_unroll"))
    monkeypatch.setattr("trainers.step.layer_loop.split_residuals", noting)
    programs = make_programs(base, LORA[0], NF4, plan=(200, recompute, 64), platform=platform, backend="plain")
    monkeypatch.setattr(type(programs), "_compile", lambda _, jitted, *arguments: jitted.trace(*arguments))
    assert programs.accumulate
    assert kept
    assert [shape for shape in kept if np.prod(shape) > 32 and 200 not in shape] == []  # a norm, or by token


def test_the_counts_are_the_plain_models_and_the_sampler_widens_the_base_only_if_that_fits(base):
    plain, small = (make_programs(base, LORA[0], *keys, devices=2).layout for keys in ([], [NF4]))
    work = Work(100, 50, 1000, 128)
    assert necessary_flops(work, small) == necessary_flops(work, plain)
    assert small.architecture.parameter_count == plain.architecture.parameter_count

    def prepared(free):
        budget = sum(small.bytes_per_device().values()) + free
        return fit_engine(small, [0], Answering(1, 8, Sampling(8)), budget, compiles=False).spec.preparation.copies

    widened = prepared(10**9)
    assert "layers/mlp/up_proj/kernel" in widened
    assert not [path for path in widened if "lora" in path or "codes" in path]
    assert (
        prepared(4 * sum(each.size for each in widened.values()))["layers/mlp/up_proj/kernel_codes"].dtype == np.uint8
    )


def test_the_codes_are_the_same_on_any_mesh(base):
    def load(*overrides, devices):
        layout = make_programs(base, LORA[0], NF4, *overrides, devices=devices).layout
        return layout.load(ExtendedWeights(open_model(base).weights(), layout.architecture, 0), None).params

    spread = load("mesh.tensor_axis_size=2", devices=8)
    assert spread["layers/mlp/down_proj/kernel_codes"].addressable_shards[0].data.shape == (2, 32, 8)
    assert spread["layers/mlp/down_proj/kernel_scales"].addressable_shards[0].data.shape == (2, 1, 8)
    jax.tree.map(np.testing.assert_array_equal, spread, load(devices=1))


def test_resuming_is_exact_and_needs_the_same_codec(trained, tmp_path):
    broken = dataclasses.replace(trained, folder=tmp_path / "broken")
    broken.train(*LORA, NF4, HELD_OUT, "trainer.max_steps=1").succeeded()
    changed = *LORA, HELD_OUT, "model.quantize=null", "trainer.checkpoint.accept_changes=true"
    broken.train(*changed).failed_with("holds its base only in nf4", "model.quantize=nf4")
    broken.train(*LORA, NF4, HELD_OUT).succeeded()
    broken.assert_same_as(trained)


@pytest.mark.parametrize(
    ("options", "is_widened", "said"),
    [
        ([], True, "merged into the nf4 base that training saw"),
        (["--merge-into", "original"], False, "merged into the original weights"),
        (["--base"], True, "is the nf4 base that training saw"),
    ],
)
def test_an_export_has_the_base_that_it_names(options, is_widened, said, trained, widened, tmp_path):
    assert said in export(trained.folder, tmp_path / "out", *options).succeeded().out
    assert said in (tmp_path / "out" / "README.md").read_text()
    found, state = read_tensors(tmp_path / "out"), read_checkpoint(trained.saved(3))
    for name, expected in read_tensors(widened["nf4"] if is_widened else trained.model).items():
        if name.endswith("_proj.weight") and options != ["--base"]:
            _, _, layer, block, module, _ = name.split(".")
            a, b = (state[f"params/layers/{block}/{module}/lora_{factor}"][int(layer)] for factor in "ab")
            expected = expected + 32 / 4 * (a @ b).T
        np.testing.assert_allclose(found[name], expected, atol=1e-6, err_msg=name)


def test_the_tools_see_the_model_that_was_trained(trained, tmp_path):
    metrics = json.loads(call(tools.evaluate.main, [trained.folder, "--json"]).succeeded().out)
    assert metrics["eval_loss"] == pytest.approx(trained.metrics()[-1]["eval_loss"], rel=1e-5)

    export(trained.folder, tmp_path / "merged").succeeded()
    answers = [
        json.loads(call(tools.generate.main, [model, "red", "--max-tokens", 6, "--json"]).succeeded().out)
        for model in (trained.folder, tmp_path / "merged")
    ]
    assert answers[0]["token_ids"] == answers[1]["token_ids"]

    matrices = json.loads(call(tools.spectrum.main, [trained.folder, "--full", "--json"]).succeeded().out)["matrices"]
    for values in (each["change"]["singular_values"] for each in matrices if each["layer"] is not None):
        assert values[4] < 1e-3 * values[0]  # the adapter's rank, with none of the rounding

    assert "trained on its base in nf4" in export(trained.folder, tmp_path / "adapter", "--adapter").succeeded().out
    config = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(trained.model)


@pytest.mark.long_except("keys0")
@SLOW
@pytest.mark.parametrize("keys", [[], ["trainer.precompute_ref_log_probs=true"]])
def test_dpo_has_the_quantised_base_as_its_reference(keys, base, widened, tmp_path):
    data = tiny.write_rows(tmp_path / "pairs.jsonl", pairs.rows(12))
    small, plain = pairs.DpoRun(tmp_path / "small", base, data), pairs.DpoRun(tmp_path / "plain", widened["nf4"], data)
    small.train(*LORA, NF4, HELD_OUT, *keys).succeeded()
    plain.train(*LORA, HELD_OUT).succeeded()
    assert small.column("loss") == pytest.approx([np.log(2), plain.column("loss")[1]], rel=1e-4)
    metrics = json.loads(call(tools.evaluate.main, [small.folder, "--json"]).succeeded().out)
    assert metrics["eval_loss"] == pytest.approx(plain.metrics()[-1]["eval_loss"], rel=1e-4)


@pytest.mark.long
@SLOW
@pytest.mark.parametrize("recipe", ["pretrain", "kto", "simpo", "orpo", "reward", "distill"])
def test_the_other_objectives_learn_as_on_the_widened_weights(recipe, base, widened, tiny_model, tmp_path):
    rows, keys = pairs.rows(8), [f"recipe={recipe}", "trainer.max_steps=2", "trainer.micro_batch_tokens=256", *LORA]
    if recipe in ("pretrain", "distill"):
        rows = [{"text": row["prompt"] + row["chosen"]} for row in rows]
    keys += [f"trainer.teacher={tiny_model}"] * (recipe == "distill")
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    small, plain = SftRun(tmp_path / "small", base, data), SftRun(tmp_path / "plain", widened["nf4"], data)
    small.train(*keys, NF4).succeeded()
    plain.train(*keys).succeeded()
    for name in ("loss", "grad_norm"):
        assert small.column(name) == pytest.approx(plain.column(name), rel=1e-4), name


@pytest.mark.long
@SLOW
def test_grpo_samples_and_learns_as_on_the_widened_weights(tmp_path):
    base, runs = rollouts.write_model(tmp_path / "base"), []
    for model, keys in ((base, [NF4]), (write_widened_copy(base, tmp_path / "widened", "nf4"), [])):
        runs.append(run := rollouts.GrpoRun.within(model, model))
        run.train(*LORA, *keys, "trainer.beta=0.1", "trainer.max_steps=2", devices=2).succeeded()
    assert [line["completion_ids"] for line in runs[0].rollouts(2)] == [
        line["completion_ids"] for line in runs[1].rollouts(2)
    ]
    assert runs[0].column("grad_norm") == pytest.approx(runs[1].column("grad_norm"), rel=1e-3)


@pytest.mark.parametrize(
    ("keys", "devices", "parts"),
    [
        ([], 1, ["model.quantize needs LoRA"]),
        (["model.lora.also_train=[mlp]"], 1, ["also_train matches layers/mlp/gate_proj/kernel"]),
        ([*LORA, "mesh.tensor_axis_size=2"], 2, ["mesh.tensor_axis_size (2)", "1 block(s)", "o_proj"]),
    ],
)
def test_what_cannot_work_is_refused(keys, devices, parts, sft):
    sft.train(NF4, *keys, devices=devices).failed_with(*parts)


def test_a_plain_model_has_no_choice_of_base(base, tmp_path):
    export(base, tmp_path / "out", "--merge-into", "original").failed_with("model.quantize", "--merge-into")
