"""The real trainer, as two processes on two stand-in workers."""

import os
import shutil
import socket
import tempfile
from pathlib import Path

import numpy as np
import pytest

from tests.support.pods import wait_until
from tests.support.runs import ROOT, TinyRun, on_devices

_PASSED_ON = ("JAX_PLATFORMS", "TPU_SKIP_MDS_QUERY", "AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK", "HF_ENDPOINT")
_STEPS = "trainer.max_steps=60", "trainer.checkpoint.interval=60"


@pytest.mark.slow
def test_a_preempted_pod_gives_the_losses_of_an_unbroken_run(pod, run):
    run.train(*_STEPS).succeeded()
    shutil.rmtree(pod.checkout / "trainers")
    for package in ("collators", "configs", "horizonlm_base", "horizonlm_store", "models", "sharding", "trainers"):
        shutil.copytree(ROOT / package, pod.checkout / package, ignore=shutil.ignore_patterns("__pycache__"))
    pod.git("add", ".")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    variables = {name: os.environ[name] for name in _PASSED_ON} | on_devices(1)
    pod.set_worker_environment(JAX_COORDINATOR_ADDRESS=coordinator, JAX_NUM_PROCESSES=2, **variables)
    pod.poll = "0.5"

    with tempfile.TemporaryDirectory(dir="/dev/shm") as mount:
        remote = TinyRun(Path(mount, "run"), run.model, run.data)
        metrics = remote.folder / "metrics.jsonl"
        options = "--tpu", "v4-16", "--spot", "--mount", mount, "--max-failures", "1"
        with pod.supervisor(*options, config=remote.arguments(*_STEPS)) as supervisor:
            wait_until(lambda: not supervisor.process.is_alive() or (metrics.exists() and metrics.read_text()), 120)
            assert supervisor.process.is_alive(), supervisor.outcome()
            pod.preempt(notice_to=[1])
            (saved,) = remote.steps("resume")
            outcome = supervisor.outcome(180).succeeded()
        assert 0 < saved < 60
        assert "Preemptions: 1. Failures of the job: 0." in outcome.out
        assert (len(pod.state()["created"]), pod.state()["requests"]) == (2, {})
        assert not (remote.folder / "superseded").exists()  # as there would be if it had started over
        assert remote.column("step") == list(range(1, 61))
        np.testing.assert_allclose(remote.column("loss"), run.column("loss"), rtol=1e-3)
