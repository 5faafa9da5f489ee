"""The host keeping up with its devices."""

import time
from types import SimpleNamespace

import pytest
from jax.sharding import Mesh

from collators.horizon import HorizonCollator
from configs.loading import load_config
from models.architecture import resolve_architecture
from trainers.loading.data import choose_workers, workers_for
from trainers.step.state import StateLayout
from trainers.tracking.metrics import DataWaitMonitor, PaddingMonitor


@pytest.mark.parametrize(
    ("command", "platform", "workers"),
    [("-m trainers.run", "gpu", 8), ("-m trainers.run", "cpu", 0), ("unguarded_script.py", "gpu", 0)],
)
def test_workers_are_started_only_by_our_own_command_and_for_accelerators(command, platform, workers, monkeypatch):
    config = load_config(["name=baseline-fixed"])
    layout = StateLayout.from_config(config, resolve_architecture(config.model))
    devices = [SimpleNamespace(platform=platform, device_kind="NVIDIA H100")] * 8
    # A property, since JAX reuses meshes, and one that has cached its devices would hide a plain attribute.
    monkeypatch.setattr(Mesh, "local_devices", property(lambda _: devices))
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(96))
    monkeypatch.setattr("sys.orig_argv", ["python", *command.split(), "name=baseline-fixed"])
    monkeypatch.setattr("sys.argv", ["the program", "name=baseline-fixed"])
    assert (config.data.workers, choose_workers(layout)) == ("auto", workers)


@pytest.mark.parametrize(("chips", "cores", "workers"), [(1, 16, 0), (8, 96, 8), (8, 6, 4), (8, 2, 0)])
def test_workers_follow_the_devices_appetite_as_far_as_there_are_cores(chips, cores, workers):
    assert workers_for(chips * 989e12 / 6.9e9, cores) == workers  # H100s on the main job


@pytest.mark.long
@pytest.mark.slow
def test_a_run_that_waits_for_data_says_so_once(run, monkeypatch):
    collate = HorizonCollator.__call__
    monkeypatch.setattr(HorizonCollator, "__call__", lambda *given: time.sleep(0.25) or collate(*given))
    assert run.train().succeeded().err.count("The devices waited for data") == 1


def test_a_slow_start_and_short_waits_are_no_news(caplog):
    wait = DataWaitMonitor()
    for waited in (60, *[0.5] * 1000):
        wait.note(waited, waited + 10)
    assert not caplog.text
    for _ in range(10):
        wait.note(10, 20)
    assert "Raise data.workers" in caplog.text


def test_a_run_says_once_that_its_rows_are_mostly_empty(caplog):
    full, empty = PaddingMonitor(), PaddingMonitor()
    for fill in (0.1, float("nan"), *[0.9, 0.9, 0.2] * 20):
        full.note(fill, 60)
    assert not caplog.text
    for _ in range(20):
        empty.note(0.25, 10)
    assert caplog.text.count("75% of the computed tokens are padding") == 1
