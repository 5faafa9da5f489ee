"""Installing the package versions that a run began with: `python -m tools.tpu.pin_versions RUN_DIR PIP_ARGUMENT…`.

This runs on a worker. The list of versions is kept in the run folder, so it outlives the slice and the launcher.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from horizonlm_base.errors import UserError, log, run_command
from horizonlm_base.location import locate

_REQUIREMENTS = "requirements.txt"
_PIP = ".venv/bin/pip"


def pin_versions(run_dir: str, *project: str) -> None:
    file = locate(run_dir) / _REQUIREMENTS
    installed = subprocess.run([_PIP, "freeze", "--exclude-editable"], capture_output=True, check=True).stdout
    if file.read() is None:
        file.write(installed)
    if (pinned := file.read() or b"") == installed:  # If workers write together, the last one wins.
        return
    log.info(f"Installing the versions that this run began with, from {file}.")
    with tempfile.NamedTemporaryFile(suffix=".txt") as local:
        Path(local.name).write_bytes(pinned)
        if subprocess.run([_PIP, "install", "--quiet", "--requirement", local.name, *project]).returncode:
            raise UserError(f"Cannot install the versions in {file}. Delete that file to take today's.")


if __name__ == "__main__":
    sys.exit(run_command(lambda: pin_versions(*sys.argv[1:])))
