"""What launch refuses, and says, before anything is paid for."""

import shutil
import subprocess
import sys
import types

import pytest

from tests.support.pods import CONFIG, ONE_HOST, POD
from tests.support.runs import ROOT
from tests.support.tpu_api import NO_QUOTA

LLAMA_8B = (  # 8.03e9 parameters, and a full state has 12 bytes for each
    "model={vocab_size:128256,hidden_size:4096,intermediate_size:14336,num_hidden_layers:32,num_attention_heads:32,"
    "num_key_value_heads:8,head_dim:128,max_position_embeddings:8192,tie_word_embeddings:false}"
)


@pytest.mark.parametrize(
    ("arguments", "parts"),
    [
        ([*POD, "trainer.max_stepz=3"], ["Did you mean trainer.max_steps?"]),
        (["--tpu", "v4-16"], ["share no disk", "--bucket"]),
        (["--tpu", "v5e-8", "--spot"], ["preemption wipes", "--bucket"]),
        (["--tpu", "v4-16", "--mount", "/mnt/a", "trainer.run_dir=/mnt/a/../b"], ["share no disk"]),
        (["--tpu", "v4-16", "--mount", "mnt"], ["absolute"]),
        (["--tpu", "v4-16", "--bucket", "runs"], ["not a bucket"]),
        (["--tpu", "v5e-8", "trainer.run_dir=ftp://runs"], ["Cannot use ftp://runs"]),
        ([*POD, "trainer.run_dir=gs://other"], ["one of the two"]),
        ([*POD, "--tpu", "v9-16"], ["Unknown --tpu v9-16", "v5e"]),
        ([*POD, "--tpu", "v4-4"], ["no v4-4"]),
        ([*POD, "--spot", "--reserved"], ["one of them"]),
        ([*POD, "--zone", "us-east5"], ["not a zone"]),
        ([*POD, "--slice", "My_Slice"], ["lower-case"]),
        ([*POD, "--create-flag=--spot"], ["--spot itself"]),
        ([*POD, "--tpu", "tpu7x-8"], ["does not offer tpu7x", "horizonlm kubernetes"]),
        ([*POD, "--create-flag=--autocheckpoint-enabled"], ["--maintenance-notice"]),
        ([*ONE_HOST, "trainer.checkpoint.min_free_gb=150"], ["80 GB free", "--bucket"]),
        ([*ONE_HOST, LLAMA_8B, "trainer.frozen=[]", "trainer.max_steps=1"], ["need at least 96 GB", "--bucket"]),
        ([*POD, "--tpu", "v5e-1", LLAMA_8B, "trainer.frozen=[]"], ["48 GB of memory", "needs about 112 GB"]),
        ([*POD, "--keep"], ["without --supervise"]),
        ([*POD, "mesh.data_axis_size=16"], ["8 devices", "mesh.data_axis_size=16"]),
        ([*POD, "mesh.fsdp_axis_size=4"], ["8 devices"]),
        ([*POD, "distributed.initialize=false"], ["several hosts"]),
        ([*POD, "--env", "NOT_SET_ANYWHERE"], ["NOT_SET_ANYWHERE", "Export"]),
        ([*POD, "data.dataset.path=missing.jsonl"], ["missing.jsonl matches no file"]),
        ([*POD, "data.dataset.path=ftp://data/a.jsonl"], ["Cannot read data.dataset.path=ftp://"]),
        ([*POD, "data.dataset.path=trainers", "data.dataset.data_files=../*.toml"], ["outside"]),
        ([*POD, "trainer.tasks={names:a,include_path:[shipped/code/a,own]}"], ["not find own of", "--mount"]),
        ([*POD, "notes=https://me:hunter22@example.com"], ["credential", "--env"]),
        ([*POD, "trainer.checkpoint.persist_root=/copies"], ["persist_root=/copies", "end with the worker"]),
        ([*ONE_HOST, "trainer.run_dir=shipped/code/out"], ["replaces shipped/", "trainer.run_dir"]),
        ([*POD, "trainer.export_final=true", "trainer.huggingface.push_final=true"], ["no repository", "HF_ID"]),
        ([*POD, "--max-upload-gb", "1e-9"], ["largest file", "--max-upload-gb"]),
    ],
)
def test_bad_input_is_refused_before_gcloud_is_called(pod, arguments, parts):
    pod.launch(*arguments).failed_with(*parts)
    assert pod.state()["calls"] == []


def test_a_value_given_to_env_is_refused_and_not_repeated(pod):
    outcome = pod.launch(*POD, "--env", "MY_KEY=hunter22").failed_with("--env MY_KEY.")
    assert "hunter22" not in outcome.err


def test_access_to_the_hub_is_checked_before_a_slice_is_asked_for(pod, hub):
    arguments = *POD, "initialization=somebody/model"
    repo = hub.add("somebody/model", pod.checkout / "scripts", gated=True)
    pod.launch(*arguments).failed_with("somebody/model", "403", "HF_TOKEN")
    assert pod.state()["calls"] == []

    repo.gated = False
    pod.set_faults(no_quota=True)
    assert "Variables to send: HF_ENDPOINT, HF_TOKEN" in pod.launch(*arguments).failed_with("too little quota").out
    hub.fail("auth-check", 500)
    assert "access to somebody/model is not checked" in pod.launch(*arguments).failed_with("too little quota").err


def test_named_code_is_shipped_with_what_it_imports_and_named_tasks_whether_tracked_or_not(pod):
    sources = {
        "own/score.py": "import os, parse",
        "own/parse.py": "from units import x",
        "own/units.py": "import parse",
    }
    for name, text in (sources | {"own/passwords.py": "", "tasks/a.yaml": "", "tasks/.env": ""}).items():
        (pod.checkout / name).parent.mkdir(exist_ok=True)
        (pod.checkout / name).write_text(text)
    keys = (
        "recipe=grpo",
        "trainer.rewards=[own/score.py:f]",
        "trainer.tasks={names:a,include_path:[shipped/code/tasks]}",
    )
    out = pod.launch(*POD, *keys, "--dry-run").succeeded().out
    assert "git does not track them: own/passwords.py, tasks/.env\n" in out


def test_untracked_code_that_the_config_needs_is_refused(pod, monkeypatch):
    (pod.checkout / "objective.py").touch()
    monkeypatch.setitem(sys.modules, "objective", types.SimpleNamespace(__file__=str(pod.checkout / "objective.py")))
    pod.launch(*POD).failed_with("objective.py", "git add")


def test_launch_needs_a_checkout(pod):
    shutil.rmtree(pod.checkout / ".git")
    pod.launch(*POD).failed_with("not in a git checkout")


def test_missing_gcloud(pod, monkeypatch):
    (pod.folder / "bin" / "gcloud").unlink()
    (pod.folder / "bin" / "git").symlink_to(shutil.which("git"))
    monkeypatch.setenv("PATH", str(pod.folder / "bin"))
    pod.launch(*POD).failed_with("gcloud is not on the PATH", "Install")
    pod.command("status").failed_with("gcloud is not on the PATH")


def test_a_request_that_fails_in_the_queue_is_explained_and_removed(pod):
    pod.set_faults(request_fails=NO_QUOTA)
    pod.launch(*POD, "--supervise").failed_with("too little quota", NO_QUOTA)
    assert pod.state()["requests"] == {}


def test_another_kind_of_slice_is_not_reused(pod):
    pod.add_slice("v4-16")
    pod.launch(*ONE_HOST).failed_with("exists as v4-16, on-demand", "v5litepod-8")
    pod.launch(*POD, "--spot").failed_with("you asked for v4-16, spot")


def test_names_that_a_slice_cannot_have_give_distinct_valid_ones(pod):
    def slice_of(name):
        out = pod.launch(*POD, "--dry-run", config=[*CONFIG, f"name={name}"]).succeeded().out
        return out.partition("--node-id=")[2].split()[0]

    assert slice_of("llama-8b") == "llama-8b"
    assert len({slice_of(name) for name in ("Llama 8B", "llama_8b", "8b", "模型", "x" * 80)}) == 5


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "tools.tpu", "launch", "--help"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "--supervise" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not imported & {"jax", "hydra", "pydantic", "huggingface_hub"}


def test_maintenance_notice_is_asked_for_on_the_alpha_track(pod):
    pod.set_faults(request_fails="Enough of this.")
    pod.launch(*POD, "--maintenance-notice").failed_with("Enough of this.")
    (create,) = (call for call in pod.state()["calls"] if "create" in call)
    assert (create[:3], create[-1]) == (["gcloud", "alpha", "compute"], "--autocheckpoint-enabled")
