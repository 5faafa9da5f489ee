"""Analysing a checkpoint during training, in a child process of the lowest priority that runs this module."""

import atexit
import json
import os
import subprocess
import sys

from horizonlm_base import ROOT
from horizonlm_base.errors import UserError, log, run_command
from horizonlm_base.location import Location, locate
from horizonlm_store.checkpoints.checkpoint import Checkpoint
from horizonlm_store.run_folder import claim_spectra
from horizonlm_store.spectra import ONE_CORE_A_WORKER


def analyse_checkpoint(checkpoint: Checkpoint, run_folder: Location, full: bool, workers: int) -> None:
    """Write a checkpoint's spectra into the run folder, unless they are there, and wait until that is done."""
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
        start_new_session=True,  # Ctrl-C must reach only the trainer.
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
    from horizonlm_store.spectra.analysis import analyse, initial_model
    from horizonlm_store.stored_model import open_model

    model = open_model(checkpoint)
    locate(out).write(json.dumps(analyse(model, initial_model(model), full, workers)).encode())


if __name__ == "__main__":
    sys.exit(run_command(lambda: _analyse(*json.loads(sys.argv[1]))))
