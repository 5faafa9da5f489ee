"""Runs that the first release stored after two of six updates, and its later losses. They are never written again."""

import json
import shutil

import pytest

import trainers.run
from tests.support.runs import FIXTURES, call, export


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
