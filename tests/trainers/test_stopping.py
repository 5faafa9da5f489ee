"""Signals outside the updates, a suspended process, and a clock that jumps."""

import os
import signal
import subprocess
import sys
import time

import pytest

from tests.support.runs import ROOT
from trainers.evaluation.held_out import Evaluator
from trainers.runner import lifecycle, stopping


@pytest.mark.parametrize(
    ("owner", "name"), [(lifecycle, "open_inputs"), (lifecycle, "compile_run"), (Evaluator, "evaluate")]
)
def test_sigterm_before_the_first_update_is_a_clean_stop(sft, tmp_path, monkeypatch, owner, name):
    original = getattr(owner, name)
    monkeypatch.setattr(stopping, "GRACE_SECONDS", 600)  # On a busy machine, the forced exit would end pytest itself.
    monkeypatch.setenv("HORIZONLM_OUTCOME_FILE", str(tmp_path / "outcome"))
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, lambda *given: os.kill(os.getpid(), signal.SIGTERM) or original(*given))
        earlier = signal.signal(signal.SIGTERM, lambda *_: pytest.fail("the signal would have killed the run"))
        try:
            assert "Stopped by SIGTERM during start-up" in sft.train("data.held_out=2").succeeded().out
        finally:
            signal.signal(signal.SIGTERM, earlier)
    assert (tmp_path / "outcome").read_text() == "stopped: SIGTERM\n"
    sft.train("data.held_out=2").succeeded()
    assert (sft.column("step"), (tmp_path / "outcome").read_text()) == ([1, 2, 3], "finished\n")


@pytest.mark.long_except("lifecycle.compile_run")
@pytest.mark.slow
@pytest.mark.parametrize("blocked", ["lifecycle.compile_run", "optional.write_final_outputs"])
def test_sigterm_does_not_wait_for_a_call_that_blocks(sft, tmp_path, blocked):
    script = (
        "import hashlib, sys, trainers.run; from trainers.runner import lifecycle, optional, stopping; "
        "stopping.GRACE_SECONDS = 0.1; "
        f"{blocked} = lambda *_, **__: print('blocked', flush=True) "
        "or hashlib.pbkdf2_hmac('sha1', b'', b'', 2**31 - 1); "
        "trainers.run.main(sys.argv[1:])"
    )
    command = [sys.executable, "-c", script, *sft.arguments("trainer.export_final=true", "trainer.max_steps=1")]
    environment = os.environ | {"HORIZONLM_OUTCOME_FILE": str(tmp_path / "outcome")}
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE) as process:
        try:
            assert b"blocked\n" in process.stdout
            time.sleep(0.2)
            process.terminate()
            assert process.wait(timeout=30) == 0
        finally:
            process.kill()
    assert (tmp_path / "outcome").read_text() == "stopped: SIGTERM\n"


@pytest.mark.long
@pytest.mark.slow
def test_a_run_that_is_suspended_for_longer_than_the_watchdogs_time_goes_on(run):
    with run.process(
        "trainer.max_steps=60", "trainer.checkpoint.interval=999", "trainer.watchdog_timeout=3"
    ) as process:
        for step in (3, 20):
            run.wait_for_step(step, process)
            process.send_signal(signal.SIGSTOP)
            time.sleep(3.5)
            process.send_signal(signal.SIGCONT)
        output = process.communicate(timeout=120)[0]
    assert process.returncode == 0, output
