import dataclasses
import json
import struct
import sys

import numpy as np
import psutil
import pytest
from tensorboardX.proto.event_pb2 import Event

from horizonlm_base.location import locate
from tests.support.runs import read_checkpoint
from trainers.tracking.trackers import TensorBoard


def scalars(folder, tag):
    """`{step: value}` from TensorBoard's files: records of a length, a checksum, an event and a checksum."""
    found = {}
    for file in sorted(folder.iterdir()):
        content = file.read_bytes()
        while content:
            (size,) = struct.unpack("<Q", content[:8])
            event, content = Event.FromString(content[12 : 12 + size]), content[16 + size :]
            found.update((event.step, value.simple_value) for value in event.summary.value if value.tag == tag)
    return found


def test_tensorboard_gets_the_losses_across_a_resume(sft):
    for epochs in (1, 2):
        sft.train("trainer.tensorboard=true", f"trainer.epochs={epochs}").succeeded()
    assert scalars(sft.folder / "tensorboard", "loss") == pytest.approx(dict(enumerate(sft.column("loss"), 1)))


def test_tensorboard_keeps_the_events_of_starts_within_one_second(tmp_path):
    for step in (1, 2, 3):
        tracker = TensorBoard(locate(tmp_path), step - 1)
        tracker.log({"step": step, "loss": step / 2})
        tracker.close(failed=False)
    assert scalars(tmp_path, "loss") == {1: 0.5, 2: 1.0, 3: 1.5}


def test_json_progress_is_alone_on_standard_output(sft):
    outcome = sft.train("trainer.progress=json", "trainer.log_interval=2", "trainer.max_steps=5").succeeded()
    assert list(map(json.loads, outcome.out.splitlines())) == [sft.metrics()[step - 1] for step in (2, 4, 5)]
    assert "Parameters" in outcome.err


def test_evaluating_saving_and_logging_each_epoch(sft):
    each_epoch = (f"trainer.{key}=epoch" for key in ("eval_interval", "checkpoint.interval", "log_interval"))
    outcome = sft.train(*each_epoch, "data.held_out=2", "trainer.epochs=2", "trainer.progress=json").succeeded()
    assert [line["step"] for line in sft.metrics() if "eval_loss" in line] == sft.steps() == [3, 6]
    assert [json.loads(line)["step"] for line in outcome.out.splitlines()] == [1, 3, 6]  # 1 has the first evaluation


def test_statistics_of_chosen_weights(sft):
    sft.train("trainer.weight_stats={pattern:'.',interval:3}", "mesh.data_axis_size=2", devices=4).succeeded()
    *earlier, last = sft.metrics()
    assert not [name for line in earlier for name in line if "/" in name]
    array = read_checkpoint(sft.saved(3))["params/layers/mlp/up_proj/kernel"]
    expected = {"mean": array.mean(), "std": array.std(), "min": array.min(), "norm": np.linalg.norm(array)}
    assert {name: last[f"weights/layers/mlp/up_proj/kernel/{name}"] for name in expected} == pytest.approx(
        expected, rel=1e-4
    )
    norms = [value for name, value in last.items() if name.startswith("grad_norm/")]
    assert np.linalg.norm(norms) == pytest.approx(last["grad_norm"], rel=1e-5)
    sft.train("trainer.weight_stats.pattern=absent").failed_with("matches no parameter")


@pytest.mark.long
@pytest.mark.slow
def test_services_that_are_killed_cost_a_warning_each(run):
    long = "trainer.max_steps=100000", "trainer.checkpoint.interval=100000", "trainer.global_batch_size=64"
    with run.process(*long, "trainer.wandb.enabled=true", "data.workers=2", prefix=["env"]) as process:
        run.wait_for_step(3, process)
        children = {" ".join(each.cmdline()): each for each in psutil.Process(process.pid).children()}
        for part in ("wandb-core", "spawn_main"):
            next(child for command, child in children.items() if part in command).kill()
        run.wait_for_step(len(run.metrics()) + 12, process)
        process.terminate()
        output = process.communicate(timeout=60)[0]
    assert process.returncode == 0, output
    assert (output.count("wandb has failed"), output.count("A data worker has ended")) == (1, 1), output
    assert "Traceback" not in output, output
    whole = dataclasses.replace(run, folder=run.folder / "whole")
    whole.train(*long, f"trainer.max_steps={len(run.metrics())}").succeeded()
    run.assert_same_as(whole)


# A sweep's agent or a notebook hands its wandb service down to the commands that it starts.
_PARENT_WITH_WANDB = "import subprocess, sys, wandb; wandb.setup(); sys.exit(subprocess.call(sys.argv[1:]))"


@pytest.mark.long_except("alone")
@pytest.mark.parametrize("prefix", [[], [sys.executable, "-c", _PARENT_WITH_WANDB]], ids=["alone", "under a parent"])
def test_wandb_logs_offline_when_its_server_refuses(run, hub, monkeypatch, prefix):
    monkeypatch.setenv("WANDB_API_KEY", "w" * 40)
    hub.fail("POST /graphql", 401)
    with run.process("trainer.wandb.enabled=true", "trainer.max_steps=2", prefix=prefix) as process:
        output = process.communicate(timeout=120)[0]
    assert process.returncode == 0, output
    assert "wandb logs offline" in output
    assert list(run.folder.glob("wandb/offline-run-*/*.wandb")), output


def test_a_tensorboard_that_cannot_write_costs_a_warning(sft):
    sft.folder.mkdir()
    (sft.folder / "tensorboard").write_text("a file in its way")
    assert sft.train("trainer.tensorboard=true").succeeded().err.count("TensorBoard has failed") == 1
