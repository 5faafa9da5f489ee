"""Running the commands as a user does, in this process where that will do."""

import contextlib
import io
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax.traverse_util import flatten_dict
from safetensors.numpy import load_file

import tools.export
import trainers.run
from tests.support import background

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
FIXTURES = ROOT / "tests" / "fixtures"
SETTINGS = (
    "name=baseline-fixed",
    "model=auto",
    "model.compute_dtype=float32",
    "data.dataset.streaming=false",
    "data.collator.max_length=96",
    "data.collator.cluster_length=2",
    "trainer.global_batch_size=4",
    "trainer.max_steps=8",
    "trainer.micro_batch_tokens=256",
    "trainer.groups.slow.lr=3e-3",
    "trainer.groups.slow.warmup_steps=2",
    "trainer.checkpoint.interval=2",
    "trainer.wandb.enabled=false",
    "trainer.huggingface.enabled=false",
)


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def succeeded(self):
        assert self.status == 0, self.out + self.err
        return self

    def failed_with(self, *parts):
        assert self.status == 1, self.out + self.err
        assert self.err.count("error: ") == 1, self.err
        assert "Traceback" not in self.err
        for part in parts:
            assert str(part) in self.err.partition("error: ")[2], self.err
        return self


def call(main, arguments, devices=1):
    out, err = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        mock.patch.object(jax, "devices", return_value=jax.local_devices()[:devices]),
    ):
        status = main([str(argument) for argument in arguments])
    return Outcome(status, out.getvalue(), err.getvalue())


def on_devices(count):
    """The variable that gives a new process `count` devices, with the tests' other compiler flags."""
    return {"XLA_FLAGS": os.environ["XLA_FLAGS"].replace("device_count=8", f"device_count={count}")}


def export(model, out, *options):
    return call(tools.export.main, [model, "--out", out, *options])


def read_tensors(folder):
    return {name: array for file in Path(folder).glob("*.safetensors") for name, array in load_file(file).items()}


def read_checkpoint(folder):
    """All arrays of a checkpoint by path, as plain Orbax restores them."""
    trees = [ocp.StandardCheckpointer().restore(tree.parent) for tree in sorted(folder.absolute().glob("*/_METADATA"))]
    assert trees
    return {path: array for tree in trees for path, array in flatten_dict(tree, sep="/").items()}


def assert_same_arrays(found, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(found[name], array, err_msg=name, strict=True)


@dataclass
class TinyRun:
    folder: Path
    model: Path
    data: Path

    def arguments(self, *overrides):
        places = f"initialization={self.model}", f"data.dataset.path={self.data}", f"trainer.run_dir={self.folder}"
        return [*SETTINGS, *places, *overrides]

    def train(self, *overrides, devices=1):
        return call(trainers.run.main, self.arguments(*overrides), devices)

    @contextlib.contextmanager
    def process(self, *overrides, prefix=(), **environment):
        """The command in a process of its own, on one device. With a `prefix` or `environment` it starts afresh."""
        command = [*prefix, sys.executable, "-m", "trainers.run", *self.arguments(*overrides)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        variables = os.environ | on_devices(1)
        variables.pop("WANDB_SERVICE", None)  # left by any earlier run inside this process
        variables |= environment
        with (
            subprocess.Popen(command, cwd=ROOT, env=variables, **pipes)
            if prefix or environment
            else background.Command("trainers.run", self.arguments(*overrides), variables)
        ) as process:
            try:
                yield process
            finally:
                process.kill()

    def wait_for_step(self, step, process):
        deadline, file = time.monotonic() + 120, self.folder / "metrics.jsonl"
        while not file.exists() or file.read_text().count("\n") < step:
            assert process.poll() is None, process.stdout.read()
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def metrics(self):
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]

    def column(self, name):
        return [line[name] for line in self.metrics()]

    def steps(self, kind="checkpoints"):
        return sorted(int(file.parent.name) for file in (self.folder / kind).glob("*/metadata.json"))

    def saved(self, step, kind="checkpoints"):
        return self.folder / kind / f"{step:012d}"

    def metadata(self, step, kind="checkpoints"):
        return json.loads((self.saved(step, kind) / "metadata.json").read_text())

    def assert_same_as(self, other):
        """Every step once, the same losses, and the same final weights and optimizer state, to the bit."""
        for name in ("step", "loss", "grad_norm", "atoms_seen"):
            assert self.column(name) == other.column(name), name
        last = other.steps()[-1]
        assert_same_arrays(read_checkpoint(self.saved(last, "resume")), read_checkpoint(other.saved(last, "resume")))


class SftRun(TinyRun):
    def arguments(self, *overrides):
        data = [f"data.dataset.path={self.data}"] if self.data else []
        return [
            "name=x",
            "recipe=sft",
            "model.compute_dtype=float32",
            "data.collator.max_length=96",
            "trainer.micro_batch_tokens=128",
            "trainer.global_batch_size=4",
            "trainer.groups.slow={lr:3e-3,warmup_steps:0,decay_steps:0}",
            f"initialization={self.model}",
            f"trainer.run_dir={self.folder}",
            *data,
            *overrides,
        ]
