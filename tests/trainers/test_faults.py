"""Faults during a run: each is reported, and nothing that was saved is lost."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from horizonlm_base.location import locate
from collators import horizon
from configs.schema import CheckpointConfig
from horizonlm_store.checkpoints.retention import Owner, prune, steps_to_keep
from tests.support import tiny
from tests.support.runs import ROOT, assert_same_arrays, export, read_checkpoint


@pytest.fixture
def poisoned(run, tmp_path):
    """A run whose model gives NaN on `~`, with that character in the rows that the test names."""
    run.model = tiny.write_model(tmp_path / "model", tie_word_embeddings=False)
    tensors = load_file(run.model / "model.safetensors")
    tensors["model.embed_tokens.weight"][ord("~")] = np.inf
    save_file(tensors, run.model / "model.safetensors")

    def with_bad_rows(*numbers):
        rows = tiny.horizons(20)
        for number in numbers:
            rows[number]["episode_00"][0]["content"] = "~"
        run.data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
        return run

    return with_bad_rows


def test_a_non_finite_update_is_skipped_and_reported_with_its_rows(poisoned):
    run = poisoned(9)
    outcome = run.train(
        "data.shuffle=false",
        "trainer.max_steps=4",
        "trainer.checkpoint.interval=1",
        "trainer.checkpoint.save_optimizer=true",
    )
    assert "Update 3 is skipped" in outcome.succeeded().err
    assert [line.get("skipped") for line in run.metrics()] == [None, None, True, None]
    assert (run.metrics()[2]["loss"], run.metrics()[2]["skipped_rows"][1]) == (None, f"{run.data}, line 10")
    assert_same_arrays(read_checkpoint(run.saved(3)), read_checkpoint(run.saved(2)))
    assert np.isfinite(read_checkpoint(run.saved(4))["params/norm/scale"]).all()


def test_too_many_in_a_row_stop_the_run(poisoned):
    run = poisoned(0, 9, 13)
    run.train("data.shuffle=false", "trainer.max_skipped_updates=2").failed_with(
        "2 updates in a row", "saved at step 4"
    )


def test_a_bad_row_found_late_saves_first(run, unbroken, tmp_path, monkeypatch):
    monkeypatch.setattr(horizon, "_EPISODES_CHECKED", 4)
    monkeypatch.setattr("trainers.loading.data._MOST_ROWS_SAMPLED", 4)
    run.data = tiny.write_rows(tmp_path / "rows.jsonl", [*tiny.horizons(13), {"episode_00": "oops"}])
    run.train("data.shuffle=false").failed_with("rows.jsonl, line 14", "saved at step 3")
    tiny.write_rows(run.data, tiny.horizons(20))
    run.train("data.shuffle=false", "trainer.checkpoint.accept_changes=true").succeeded()
    assert run.column("atoms_seen")[4] == unbroken.column("atoms_seen")[4]  # each row once in the first epoch


def test_a_failed_evaluation_saves_first(run, tmp_path, monkeypatch):
    run.train("trainer.max_steps=2").succeeded()
    monkeypatch.setattr(horizon, "_EPISODES_CHECKED", 1)
    held_out = tiny.write_rows(tmp_path / "held.jsonl", [*tiny.horizons(22)[20:], {"episode_00": "oops"}])
    run.train(f"data.eval_dataset.path={held_out}", "trainer.eval_interval=3").failed_with(
        "held.jsonl, line 3", "saved at step 3"
    )
    assert run.column("step") == [1, 2, 3]


@pytest.mark.slow
def test_a_hang_in_the_data_becomes_a_stack_dump_and_an_exit(run, tmp_path):
    run.data = shutil.copy(run.data, tmp_path / "rows.jsonl")
    with run.process("trainer.max_steps=1000000", "trainer.watchdog_timeout=4") as process:
        run.wait_for_step(3, process)
        os.mkfifo(tmp_path / "pipe")
        (tmp_path / "pipe").replace(run.data)  # opening it blocks for ever, as a dead network mount does
        output = process.communicate(timeout=60)[0]
    assert process.returncode == 3
    assert "No progress for 4 s while waiting for data" in output
    assert "row_files.py" in output


def test_a_second_ctrl_c_exits_at_once():
    script = "from trainers.runner.stopping import *\nwith StopRequest(None).training():\n print(); time.sleep(60)"
    with subprocess.Popen(
        [sys.executable, "-uc", script], cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        time.sleep(0.3)
        assert process.poll() is None
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=10) == -signal.SIGINT


@pytest.mark.slow
def test_a_full_disk_keeps_what_was_saved(run, unbroken, tmp_path):
    private = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*private, "mount", "-t", "tmpfs", "none", tmp_path]).returncode:
        pytest.skip("cannot mount a small file system here")
    (disk := tmp_path / "disk").mkdir()
    # The run gets a disk of its own, with room for two saves. What is on it afterwards is copied out.
    script = 'd=$1 to=$2; shift 2; mount -t tmpfs -o size=1250k none "$d"; "$@"; s=$?; cp -r "$d/run" "$to"; exit $s'
    with run.process(
        f"trainer.run_dir={disk}/run", prefix=[*private, "sh", "-c", script, "sh", disk, run.folder]
    ) as process:
        output = process.communicate(timeout=120)[0]
    assert process.returncode == 1, output
    assert "planned checkpoints" in output
    assert "the disk is full" in output or "No space left" in output
    assert "Traceback" not in output
    assert run.steps("resume") == [2, 4]
    run.train().succeeded()
    run.assert_same_as(unbroken)


@pytest.mark.parametrize(
    ("keys", "kept"),
    [
        ({}, {10, 20, 30, 40, 50}),
        ({"keep_last": 2}, {40, 50}),
        ({"keep_every": 20}, {20, 40, 50}),
        ({"keep_best": 2}, {10, 30, 50}),
        ({"keep_last": 2, "keep_best": 1}, {30, 40, 50}),
    ],
)
def test_retention_keeps_what_any_key_asks_for_and_the_newest(keys, kept):
    assert steps_to_keep([10, 20, 30, 40, 50], {10: 2.0, 30: 1.0, 40: 3.0, 50: 4.0}, CheckpointConfig(**keys)) == kept


def test_pruning_that_lags_leaves_the_states_that_are_being_written(tmp_path):
    for step in (2, 4, 6, 7, 8):
        (tmp_path / "resume" / f"{step:012d}").mkdir(parents=True)
    prune(locate(tmp_path), CheckpointConfig(), Owner("", []), 7, intact_states=[4, 6], in_use=())
    assert sorted(map(int, os.listdir(tmp_path / "resume"))) == [4, 6, 7, 8]


def test_the_best_checkpoint_is_judged_by_held_out_loss(run, tmp_path):
    unlike = tiny.write_rows(tmp_path / "held.jsonl", [{"question": "QQQQ", "answer": "ZXZXZXZX"}])
    run.train(
        f"data.eval_dataset.path={unlike}", "trainer.checkpoint.keep_best=1", "trainer.groups.slow.lr=0.03"
    ).succeeded()
    losses = {line["step"]: line["eval_loss"] for line in run.metrics() if "eval_loss" in line}
    assert list(losses) == [2, 4, 6, 8]
    assert run.steps() == [min(losses, key=losses.get), 8]


def test_checkpoints_go_once_the_export_is_verified_and_the_run_stays_finished(run, tmp_path):
    removing = "trainer.export_final=true", "trainer.checkpoint.remove_after_export=true"
    run.train(*removing).succeeded()
    assert run.steps() == run.steps("resume") == []
    assert "has finished" in run.train(*removing).succeeded().out
    assert len(run.metrics()) == 8
    export(run.folder, tmp_path / "again").succeeded()


def test_persist_root_brings_a_run_back_when_its_folder_is_lost(run, unbroken, tmp_path):
    persist = f"trainer.checkpoint.persist_root={tmp_path / 'safe'}"
    run.train(persist, "trainer.max_steps=5").succeeded()
    kept = sorted(
        str(file.parent.relative_to(tmp_path / "safe")) for file in (tmp_path / "safe").rglob("metadata.json")
    )
    assert kept == ["baseline-fixed/checkpoints/000000000005", "baseline-fixed/resume/000000000005"]
    (run.saved(5, "resume") / "metadata.json").write_text("{")  # a damaged state must not replace its good copy
    assert "resuming after 5" in run.train(persist, "trainer.max_steps=5").succeeded().out
    shutil.rmtree(run.folder)
    assert "resuming after 5" in run.train(persist).succeeded().out
    run.assert_same_as(unbroken)


@pytest.mark.long
@pytest.mark.slow
def test_sigkill_at_random_moments_changes_nothing(tmp_path):
    command = [sys.executable, "-m", "tools.benchmark", "faults", "--kills", "3", "--json", tmp_path / "faults.json"]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | {"XLA_FLAGS": ""}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads((tmp_path / "faults.json").read_text())
    assert (report["kills"], report["identical"]) == (3, 3)
