import json
import struct

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

from tests.support.runs import read_checkpoint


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
