"""The TPU launch command and the Slurm script in docs/clusters.md."""

import os
import re
import shlex
import subprocess

import pytest

import tools.tpu
from configs.loading import load_config
from tests.support.pods import write_script
from tests.support.runs import ROOT, call

LAUNCH, _, SLURM = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "clusters.md").read_text(), re.DOTALL)


def test_the_launch(pod):
    (pod.checkout / "chats.jsonl").touch()
    outcome = call(tools.tpu.main, [*shlex.split(LAUNCH.replace("\\\n", ""))[2:], "--dry-run"]).succeeded()
    assert "--accelerator-type=v5litepod-16 --runtime-version=v2-alpha-tpuv5-lite --spot" in outcome.out
    assert "Run folder: gs://my-bucket/runs/mine" in outcome.out


@pytest.mark.parametrize(
    ("outcome", "status", "is_requeued"),
    [("finished", 0, False), ("stopped: SIGTERM", 0, True), ("stopped: SIGTERM", 1, False)],
)
def test_the_slurm_script_queues_only_a_stopped_run_again(tmp_path, outcome, status, is_requeued):
    programs = tmp_path / ".venv" / "bin"
    write_script(programs / "activate", f"PATH={shlex.quote(str(programs))}:$PATH")
    write_script(programs / "srun", f'echo "$*" > srun; echo {outcome} > "$HORIZONLM_OUTCOME_FILE"; exit {status}')
    write_script(programs / "scontrol", 'echo "$*"')
    environment = os.environ | {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2"}
    done = subprocess.run(["bash", "-c", SLURM], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (status, "requeue 7\n" * is_requeued)
    overrides = (tmp_path / "srun").read_text().partition("horizonlm train")[2].split()
    assert load_config(overrides).mesh.data_axis_size == 2
