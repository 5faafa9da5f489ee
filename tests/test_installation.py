"""The installed wheel, used from a folder that has packages of the same names as ours."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.wheel


def test_the_commands_work_from_an_unrelated_folder(tiny_model, tmp_path):
    for name in ("models", "configs"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("raise SystemExit('the wrong package was imported')")
    script, places = Path(sys.executable).with_name("horizonlm"), {"cwd": tmp_path, "text": True}
    train = ["name=quickstart", f"initialization={tiny_model}", "trainer.sample_tokens=2", "data.max_eval_rows=1"]

    subprocess.check_output([script, "train", *train, "trainer.max_steps=1"], **places)
    resumed = subprocess.check_output([sys.executable, "-m", "trainers.run", *train, "trainer.max_steps=2"], **places)
    assert "resuming after 1" in resumed
    assert "<svg" in (tmp_path / "local_data/runs/quickstart/report.html").read_text()
    subprocess.check_output(
        [sys.executable, "-m", "tools.export", "local_data/runs/quickstart", "--out", "out"], **places
    )
    assert (tmp_path / "out" / "model.safetensors").exists()
    subprocess.check_call([sys.executable, "-P", "-c", "import horizonlm; horizonlm.open_model('out')"], **places)
