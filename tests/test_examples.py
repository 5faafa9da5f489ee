import json
import runpy
import sys

import pytest

import horizonlm
import tools.evaluate
from tests.support import tiny
from tests.support.runs import ROOT, SftRun, call


def run_example(name, arguments, monkeypatch, succeeds=True):
    def main(arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        try:
            runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        except SystemExit as stop:
            return stop.code
        return 0

    outcome = call(main, arguments)
    return outcome.succeeded() if succeeds else outcome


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


def test_the_notebook(sft, monkeypatch):
    outcome = run_example("notebook.py", [sft.model, sft.folder], monkeypatch)
    last, first = sft.metrics()[-1], sft.metrics()[0]["initial_eval_loss"]
    assert last["eval_gain"] == pytest.approx(1 - last["eval_loss"] / first)
    assert f"Saved {sft.saved(last['step'])}\nAfter update {last['step']}," in outcome.out


def test_an_objective_with_its_own_key_and_a_companion(sft, monkeypatch, tmp_path):
    anchored = SftRun(tmp_path / "anchored", sft.model, sft.data)
    for steps in (2, 3):
        run_example(
            "companion_objective.py",
            anchored.arguments("trainer.kl_weight=2", f"trainer.max_steps={steps}"),
            monkeypatch,
        )
    sft.train().succeeded()
    assert anchored.column("nll")[0] == pytest.approx(sft.column("loss")[0], rel=1e-5)
    assert [kl > 1e-5 for kl in anchored.column("kl")] == [False, True, True]  # a resume does not move the anchor
    assert anchored.column("loss") == pytest.approx([line["nll"] + 2 * line["kl"] for line in anchored.metrics()])

    def refused(*overrides):
        return run_example("companion_objective.py", anchored.arguments(*overrides), monkeypatch, succeeds=False)

    refused("trainer.kl_weight=3").failed_with("trainer.kl_weight: 2.0 -> 3.0")
    refused("trainer.kl_weight=-1").failed_with("trainer.kl_weight cannot be -1")
    refused("trainer.kl_wieght=1").failed_with("Did you mean trainer.kl_weight?")
    assert "subclass AnchoredTrainer" in call(tools.evaluate.main, [anchored.folder]).succeeded().err


def test_an_objective_on_pairs(sft, monkeypatch, tmp_path):
    """Under a wide margin the hinge is linear, so its mean follows from SimPO's mean margin."""
    rows = [{"prompt": f"Say {n}.", "chosen": f"It is {n}.", "rejected": "No" * n} for n in range(1, 5)]
    sft.data = tiny.write_rows(tmp_path / "pairs.jsonl", rows)
    keys = "recipe=simpo", "trainer.micro_batch_tokens=256"
    run_example("pair_objective.py", sft.arguments(*keys, "trainer.margin=9", "trainer.epochs=2"), monkeypatch)
    simpo = SftRun(tmp_path / "simpo", sft.model, sft.data)
    simpo.train(*keys, "trainer.beta=1").succeeded()
    assert sft.column("loss")[0] == pytest.approx(9 - simpo.column("rewards/margins")[0], rel=1e-5)
    assert sft.column("loss")[1] < sft.column("loss")[0]
