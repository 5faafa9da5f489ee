"""Analysing a run's checkpoints as they are saved, in a process of the lowest priority."""

import atexit
import json
import os
import subprocess
import sys

from horizonlm_base import ROOT
from horizonlm_base.errors import UserError, log, run_command
from trainers.inspection.spectra import ONE_CORE_A_WORKER
from trainers.storage.checkpoints.checkpoint import Checkpoint, step_name
from trainers.storage.guard import begins_with, claim
from trainers.storage.location import Location, locate

SPECTRA = "spectra"


def claim_spectra(run_folder: Location, step: int, named_by: str) -> Location:
    """The file for a step's spectra."""
    file = run_folder / SPECTRA / f"{step_name(step)}.json"
    claim(file, named_by, [], begins_with(rb'\{"model": .*"profile": '))
    return file


def analyse_checkpoint(checkpoint: Checkpoint, run_folder: Location, full: bool, workers: int) -> None:
    out = claim_spectra(run_folder, checkpoint.step, "trainer.spectrum.enabled")
    if (done := out.read()) and (not full or json.loads(done)["profile"] == "full"):
        return
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, json.dumps([str(checkpoint.location), str(out), full, workers])],
        env=os.environ | ONE_CORE_A_WORKER | {"PYTHONPATH": paths},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,  # Ctrl-C is for the trainer
    )
    os.setpriority(os.PRIO_PROCESS, child.pid, 19)
    atexit.register(child.kill)
    messages = child.communicate()[1].strip()
    atexit.unregister(child.kill)
    if child.returncode:
        raise UserError(messages.rpartition("\n")[2].removeprefix("error: ") or f"Exit status {child.returncode}.")
    for line in messages.splitlines():
        if line.startswith("warning: "):
            log.warning(line.removeprefix("warning: "))


def _analyse(checkpoint: str, out: str, full: bool, workers: int) -> None:
    from trainers.inspection.spectra.analysis import analyse, initial_model
    from trainers.storage.stored_model import open_model

    model = open_model(checkpoint)
    locate(out).write(json.dumps(analyse(model, initial_model(model), full, workers)).encode())


if __name__ == "__main__":
    sys.exit(run_command(lambda: _analyse(*json.loads(sys.argv[1]))))
