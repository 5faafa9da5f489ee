"""Google's own gcloud, in a network namespace with only the stand-in for the API."""

import shlex
import subprocess

import pytest

from tests.support.pods import POD, write_script
from tests.support.tpu_api import NO_QUOTA, PROJECT, ZONE

pytestmark = pytest.mark.peer


def test_launch_preemption_resume_and_completion(pod):
    arguments = *POD, "--spot", "--project", PROJECT, "--internal-ip", "--create-flag=--labels=team=a,cost=b"
    with pod.supervisor(*arguments) as supervisor:
        supervisor.wait_for("Started the run")
        pod.wait_for_starts(2)
        pod.preempt(notice_to=[0, 1])
        pod.cue("finished")
        outcome = supervisor.outcome(120).succeeded()
    assert "Preemptions: 1. Failures of the job: 0." in outcome.out
    assert "Freed the slice" in outcome.out
    state = pod.state()
    assert (len(pod.starts()), len(state["created"]), state["requests"]) == (4, 2, {})
    request = state["created"][0]
    (spec,) = request["tpu"]["nodeSpec"]
    assert request["spot"] == {}
    assert (spec["nodeId"], spec["node"]["acceleratorType"]) == ("mine", "v4-16")
    assert (spec["node"]["runtimeVersion"], spec["node"]["labels"]) == (
        "tpu-ubuntu2204-base",
        {"team": "a", "cost": "b"},
    )

    # The one command that a healthy run does not need has the shape of the others.
    dry_run = pod.launch(*arguments, "--supervise", "--dry-run").out.replace("worker.py abort", "worker.py status")
    printed = {tuple(shlex.split(line)) for line in dry_run.splitlines() if not line.startswith("#")}
    assert {tuple(word.replace("--worker=1", "--worker=0") for word in call) for call in state["calls"]} == printed


@pytest.mark.long
def test_the_other_commands_on_a_reserved_slice(pod):
    pod.launch("--tpu", "v5e-8", "--reserved", "trainer.run_dir=results").succeeded()
    (request,) = pod.state()["created"]
    assert request["reservationName"] == f"projects/{PROJECT}/locations/{ZONE}/reservations/-"
    assert "v5litepod-8, reserved, READY\nrun: mine\nworker 0: running" in pod.command("status").succeeded().out
    assert "saved on SIGTERM" in pod.command("stop").succeeded().out
    assert pod.command("logs", "--lines", "1").succeeded().out == "the last line\n"

    advice = pod.command("delete").failed_with("only copy").err.partition("To fetch it: ")[2].splitlines()[0]
    fetch = subprocess.run([*shlex.split(advice), "--dry-run"], capture_output=True, text=True, check=True)
    assert f"horizonlm@127.0.0.20:{pod.home(0)}/horizonlm-job/results ." in fetch.stdout
    pod.command("delete", "--force").succeeded()
    pod.command("status").failed_with("no slice mine")


def test_no_login(pod, monkeypatch):
    monkeypatch.delenv("CLOUDSDK_AUTH_ACCESS_TOKEN_FILE")
    pod.launch(*POD).failed_with("no valid login. Run `gcloud auth login`")


def test_no_project(pod, monkeypatch):
    monkeypatch.delenv("CLOUDSDK_CORE_PROJECT")
    pod.launch(*POD).failed_with("no default project. Add --project")


@pytest.mark.long
def test_no_quota(pod):
    pod.set_faults(no_quota=True)
    pod.launch(*POD).failed_with("too little quota", NO_QUOTA)


@pytest.mark.parametrize("change", [("--zone", "us-east9-z"), ("--tpu", "v6e-256")])
def test_a_zone_that_does_not_exist_or_lacks_the_tpu(pod, change):
    pod.launch(*POD, *change).failed_with("The zone does not exist, or does not offer this TPU", change[1])


def test_an_ssh_agent_without_the_key(pod):
    pod.add_slice()
    write_script(pod.folder / "bin" / "ssh-add", "echo SHA256:another")
    with pod.supervisor(*POD) as supervisor:
        supervisor.wait_for("Your ssh-agent lacks gcloud's key")
