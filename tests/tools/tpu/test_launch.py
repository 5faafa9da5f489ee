"""Launching, and the other commands, on folders that stand in for workers."""

import ast
import json
import os
import shlex
import sys
import tempfile
import zipfile
from pathlib import Path

import pip
import yaml

from configs.loading import load_config
from tests.support.pods import CONFIG, ONE_HOST, POD, UV, wait_until
from tools.tpu import worker


def files_in(folder):
    found = (file for file in folder.rglob("*") if file.is_file() and not {".venv", "__pycache__"} & set(file.parts))
    return {str(file.relative_to(folder)): file.read_bytes() for file in found}


def test_launch_status_logs_stop_and_delete(pod):
    dry_run = pod.launch(*POD, "--dry-run").succeeded().out
    assert pod.state()["calls"] == []
    assert "billed" in pod.launch(*POD).succeeded().out
    printed = {tuple(shlex.split(line)) for line in dry_run.splitlines() if not line.startswith("#")}
    assert {tuple(call) for call in pod.state()["calls"]} == printed

    pod.wait_for_starts(2)
    assert (pod.home(1) / "pip-calls").read_text() == "install --quiet --editable .[tpu,gcs]\n"
    assert yaml.safe_load(pod.starts()[0]["recipe"])["trainer"]["run_dir"] == "gs://runs/mine"
    status = pod.command("status").succeeded().out
    assert "mine: v4-16, on-demand, READY\nrun: mine\nworker 0: running\nworker 1: running\n" in status
    assert pod.command("logs", "--lines", "2").succeeded().out == "a long summary\n" * 2  # only worker 1 prints it
    assert "summary" not in pod.command("logs", "--worker", "0").succeeded().out
    pod.command("logs", "--worker", "2").failed_with("from 0 to 1")

    assert "already going" in pod.launch(*POD).succeeded().out
    pod.launch(*POD, "seed=1").failed_with("running mine with another config", "stop mine")
    pod.command("delete").failed_with("is running", "stop mine")
    assert len(pod.starts()) == 2

    with pod.process("logs", "mine", "--follow") as follower:
        follower.wait_for("a long summary")
        assert "worker 1: cancelled (saved on SIGTERM)" in pod.command("stop").succeeded().out
        assert follower.outcome().succeeded().out.endswith("the last line\n")
    pod.command("delete").succeeded()
    pod.command("status").failed_with("no slice mine in us-east5-b", "--zone")


def test_the_workers_get_the_working_tree_the_inputs_and_the_config_as_they_are(pod, monkeypatch):
    text = 'it\'s $(touch pwned) `touch pwned` "${HOME}" ; \\ é\nline two'
    for name in ("deleted.py", "edited.py"):
        Path(name).write_text("committed")
    pod.git("add", ".")
    pod.git("commit", "--message", "Start")
    Path("deleted.py").unlink()
    outside = pod.folder / "else where"
    contents = {
        "edited.py": "edited",
        "new $(file).py": "added",
        ".env": "untracked",
        "notes/todo.txt": "untracked",
        "held out.jsonl": "in the tree",
        "local_data/private": "ignored",
        "local_data/parts/a.jsonl": "a",
        "local_data/parts/b.txt": "not matched",
        outside / "blob": "weights",
        outside / "model" / "config.json": "{}",
        outside / "recipe.yaml": "defaults: [horizon]\nseed: ${oc.decode:${oc.env:MY_SEED}}",
    }
    for name, content in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    pod.git("add", "new $(file).py")
    (outside / "model" / "tokenizer.model").symlink_to(pod.checkout / ".env")
    (outside / "model" / "model.safetensors").symlink_to("../blob")  # as in the Hub's cache
    monkeypatch.setenv("MY_SEED", "7")
    monkeypatch.setenv("MY_TEXT", text)
    config = ["name=a 'name' ${x}", f"notes={text}", f"recipe={outside}/recipe.yaml", f"initialization={outside}/model"]
    config += ["data.dataset.path=local_data/*/*.jsonl", "data.eval_dataset.path=held out.jsonl"]

    outcome = pod.launch("--tpu", "v5e-8", "--bucket", "gs://runs/${x}/", "--env", "MY_TEXT", config=config)
    assert "git does not track them: .env, notes/todo.txt\n" in outcome.succeeded().out
    pod.wait_for_starts(1)
    job = pod.home(0) / "horizonlm-job"
    code = files_in(job / "shipped" / "code")
    tree = {".gitignore", "pyproject.toml", "scripts/setup", "trainers/__init__.py", "trainers/run.py"}
    tree |= {"tools/tpu/__init__.py", "tools/tpu/pin_versions.py"}
    assert code.keys() == tree | {"edited.py", "new $(file).py"}
    assert code["edited.py"] == b"edited"
    monkeypatch.delenv("MY_SEED")
    there = load_config([f"recipe={job / 'shipped' / 'recipe.yaml'}"])
    assert (there.notes, there.seed, there.trainer.run_dir) == (text, 7, "gs://runs/${x}/a 'name' ${x}")
    assert files_in(job / there.initialization) == {"config.json": b"{}", "model.safetensors": b"weights"}
    assert there.data.collator.tokenizer_url == there.initialization
    assert [file.read_text() for file in job.glob(there.data.dataset.path)] == ["a"]
    assert (job / there.data.eval_dataset.path).read_text() == "in the tree"
    assert len(files_in(job / "shipped" / "inputs")) == 4
    environment = pod.starts()[0]["environment"]
    assert environment["MY_TEXT"] == text
    assert environment["HORIZONLM_GIT_COMMIT"] == pod.git("rev-parse", "HEAD").strip()
    assert "HF_TOKEN" not in environment  # this run has no use for it
    assert not list(pod.folder.rglob("pwned"))


def test_tokens_reach_the_run_and_no_command_line_log_or_file(pod, monkeypatch):
    secrets = {"HF_TOKEN": os.environ["HF_TOKEN"], "WANDB_API_KEY": "w" * 40, "AWS_SECRET_ACCESS_KEY": "aws-secret-1"}
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "aws-identifier")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secrets["AWS_SECRET_ACCESS_KEY"])
    monkeypatch.setattr(tempfile, "tempdir", str(pod.folder / "tmp"))
    monkeypatch.delenv("WANDB_BASE_URL")
    with tempfile.NamedTemporaryFile("w", dir=pod.folder.parent) as netrc:
        print(f"machine api.wandb.ai login user password {secrets['WANDB_API_KEY']}", file=netrc, flush=True)
        monkeypatch.setenv("NETRC", netrc.name)
        arguments = "--tpu", "v5e-8", "--bucket", "s3://runs", "trainer.wandb.enabled=true"
        arguments += ("trainer.huggingface.enabled=true",)
        outcomes = [pod.launch(*arguments, "--dry-run").succeeded(), pod.launch(*arguments).succeeded()]
    pod.wait_for_starts(1)
    assert secrets.items() <= pod.starts()[0]["environment"].items()
    assert "token <hidden>" in pod.command("logs").succeeded().out
    assert "horizonlm-order.json 600" in (pod.folder / "copied").read_text()

    (pod.folder / "starts").unlink()  # the stand-in's own notes
    everything = b"".join(files_in(pod.folder).values()) + repr(outcomes).encode()  # state.json has the command lines
    assert not [name for name, value in secrets.items() if value.encode() in everything]
    assert not list((pod.folder / "tmp").iterdir())


def test_a_slice_with_the_only_copy_of_a_result_is_never_freed(pod):
    pod.cue("finished")
    assert "only copy of" in pod.launch(*ONE_HOST, "--supervise").succeeded().out
    (pod.checkout / "trainers" / "later.py").write_text("")
    pod.git("add", ".")
    other_run = "--tpu", "v5e-8", "--bucket", "gs://runs", "--supervise"
    assert "only copy of" in pod.launch(*other_run).succeeded().out

    job = pod.home(0) / "horizonlm-job"
    assert (job / "results" / "metrics.jsonl").exists()
    assert (job / "shipped" / "code" / "trainers" / "later.py").exists()
    assert (pod.home(0) / "uv-calls").read_text().count("\n") == 1  # the environment outlasts a launch
    pod.command("delete").failed_with(f"only copy of {job / 'results'}", "scp --recurse", "--force")
    (pod.folder / "firewall").touch()
    pod.command("delete").failed_with("cannot be checked", "port 22")
    pod.command("delete", "--force").succeeded()
    assert pod.state()["requests"] == {}


def test_a_mount_must_really_be_one(pod):
    def launch(mount):
        places = f"trainer.run_dir={mount}/run", f"data.dataset.path={mount}/only-there.jsonl"
        return pod.launch("--tpu", "v4-16", "--mount", mount, config=[*CONFIG, *places])

    outcome = launch(pod.folder).failed_with("The run failed")
    assert "nothing is mounted there" in outcome.err
    with tempfile.TemporaryDirectory(dir="/dev/shm") as mount:
        launch(mount).succeeded()
    pod.wait_for_starts(2)
    assert f"{mount}/only-there.jsonl" in pod.starts()[0]["recipe"]
    assert "ended by SIGKILL" in pod.command("stop", "--kill").succeeded().out
    wait_until(lambda: not pod.is_running(0))


def test_a_run_that_vanished_has_failed_unless_its_worker_restarted(pod):
    pod.cue("finished")
    pod.launch(*ONE_HOST).succeeded()
    wait_until(lambda: not pod.is_running(0))
    this_boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    for boot, expected in ((this_boot, "failed (its processes were killed)"), ("earlier", "interrupted")):
        (pod.home(0) / "horizonlm-job" / "state.json").write_text(
            json.dumps({"state": "running", "boot": boot, "pid": -1})
        )
        assert f"worker 0: {expected}" in pod.command("status").succeeded().out


def test_uv_is_installed_where_the_image_lacks_it(pod):
    with zipfile.ZipFile(pod.folder / "uv-1-py3-none-any.whl", "w") as wheel:
        script = zipfile.ZipInfo("uv-1.data/scripts/uv")
        script.external_attr = 0o100755 << 16
        wheel.writestr(script, f"#!/bin/sh\n{UV}")
        wheel.writestr("uv-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: uv\nVersion: 1\n")
        wheel.writestr("uv-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("uv-1.dist-info/RECORD", "")
    (pod.folder / "worker-bin" / "uv").unlink()
    (pod.folder / "pip").symlink_to(Path(pip.__file__).parent)
    pod.set_worker_environment(PIP_NO_INDEX=1, PIP_FIND_LINKS=pod.folder, PYTHONPATH=pod.folder)
    pod.launch(*ONE_HOST).succeeded()
    assert "--python 3.12" in (pod.home(0) / "uv-calls").read_text()
    pod.wait_for_starts(1)


def test_the_workers_script_has_the_syntax_of_python_3_8_and_only_standard_imports():
    tree = ast.parse(Path(worker.__file__).read_text(), feature_version=(3, 8))
    modules = [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    modules += [name.name for node in ast.walk(tree) if isinstance(node, ast.Import) for name in node.names]
    assert {module.partition(".")[0] for module in modules} <= sys.stdlib_module_names
