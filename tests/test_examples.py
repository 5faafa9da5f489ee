import json
import runpy
import sys

import pytest

import horizonlm
from tests.support.runs import ROOT, SftRun, call


def run_example(name, arguments, monkeypatch):
    def main(arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        try:
            runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        except SystemExit as stop:
            return stop.code
        return 0

    return call(main, arguments).succeeded()


def test_fine_tuning_from_python(sft, monkeypatch):
    run_example("fine_tune.py", [sft.model, sft.data, sft.folder], monkeypatch)
    assert sft.column("step") == [1]
    assert "<svg" in (sft.folder / "report.html").read_text()
    assert json.loads((sft.folder / "export" / "config.json").read_text())["model_type"] == "llama"


def test_an_objective_from_outside(sft, monkeypatch, tmp_path):
    sft.train().succeeded()
    focal = SftRun(tmp_path / "focal", sft.model, sft.data)
    run_example("own_objective.py", focal.arguments(), monkeypatch)
    assert focal.column("nll")[0] == pytest.approx(sft.column("loss")[0], rel=1e-5)
    assert all(line["loss"] < line["nll"] for line in focal.metrics())
    assert focal.column("nll")[-1] < focal.column("nll")[0]


def test_a_trainer_refuses_the_config_of_another_objective(sft):
    with pytest.raises(horizonlm.UserError, match=r"DPOTrainer cannot train with a config for .*SFTTrainer"):
        horizonlm.DPOTrainer(horizonlm.load_config(sft.arguments())).train()
    assert not sft.folder.exists()
