"""Runs that releases stored after two updates, and their later losses. They are never written again."""

import json
import shutil

import pytest

import tools.preview
import trainers.run
from configs.loading import load_config
from tests.support.runs import FIXTURES, TinyRun, call, export
from tools.launching import as_recipe


@pytest.mark.parametrize("name", ["lora", "horizon", "following", "precomputed"])
def test_a_released_run_resumes_to_the_same_losses(name, tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / "released_runs", tmp_path, dirs_exist_ok=True)
    shutil.copytree(FIXTURES / "format_1" / "model", tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    outcome = call(trainers.run.main, [f"recipe={name}.yaml"]).succeeded()
    assert "resuming after 2" in outcome.out
    assert name != "precomputed" or "scored 0 new" in outcome.out
    losses = [json.loads(line)["loss"] for line in (tmp_path / name / "metrics.jsonl").read_text().splitlines()]
    assert losses == pytest.approx(json.loads((tmp_path / "expected.json").read_text())[name], rel=1e-5)
    export(name, "out", "--step", 2).succeeded()


@pytest.fixture
def second_release(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / "format_2_runs", tmp_path, dirs_exist_ok=True)
    shutil.copytree(FIXTURES / "format_1" / "model", tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    return json.loads((tmp_path / "expected.json").read_text())


@pytest.mark.parametrize("name", ["lora", "qlora", "kto", "grpo"])
def test_a_run_of_the_second_release_resumes_with_its_old_command(name, second_release, tmp_path):
    expected, run = second_release[name], TinyRun(tmp_path / name, None, None)
    outcome = call(trainers.run.main, expected["command"]).succeeded()
    assert "resuming after 2" in outcome.out
    assert outcome.out.count("began under an earlier reading") == 1
    assert run.column("lr") == expected["lr"]
    for metric in ("loss", "grad_norm"):
        assert run.column(metric) == pytest.approx(expected[metric], rel=1e-4, abs=1e-6)
    assert run.metrics()[-1].get("eval_loss", 0) == pytest.approx(expected.get("eval_loss", 0), rel=1e-5)
    export(name, "out", "--step", 2).succeeded()


def test_a_stored_run_that_would_train_at_rate_0_stops_and_says_how_to_go_on(second_release, tmp_path):
    command, mended = second_release["cosine"]["command"], "trainer.groups.slow.decay_steps=null"
    call(trainers.run.main, command).failed_with("is 0 from update 4 on", mended, "accept_changes=true")
    call(trainers.run.main, [*command, mended, "trainer.checkpoint.accept_changes=true"]).succeeded()
    assert min(TinyRun(tmp_path / "cosine", None, None).column("lr")[1:]) > 0


def test_a_later_stage_holds_out_what_a_released_run_did(second_release):
    arguments = ["name=sft", "initialization=lora", "data.dataset.path=sums.jsonl", "data.held_out=2", "--json"]
    lines = call(tools.preview.main, arguments).succeeded().out.splitlines()
    numbers = {int(json.loads(line)["origin"].rpartition(" ")[2]) for line in lines}
    assert set(range(1, 29)) - numbers == {5, 13, 15, 25}


def test_a_released_run_resumes_from_the_recipe_that_a_launcher_writes(second_release, tmp_path):
    config = load_config(second_release["lora"]["command"])
    (tmp_path / "launched.yaml").write_text(as_recipe(config.to_dict(), config.provenance))
    call(trainers.run.main, ["recipe=launched.yaml"]).succeeded()
    assert TinyRun(tmp_path / "lora", None, None).column("lr") == second_release["lora"]["lr"]
