"""Running gcloud, and turning its errors into advice."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from horizonlm_base.errors import UserError

_LONGEST_QUOTE = 700
# The first match counts. A wrong zone comes as a denied permission, and so can a missing login.
_ADVICE = {
    r"gcloud auth login|UNAUTHENTICATED": "gcloud has no valid login. Run `gcloud auth login`.",
    r"\[project\] is not|attribute \[project\]": "gcloud has no default project. Add --project.",
    r"SERVICE_DISABLED|API has not been used": (
        "The project has the API switched off. Run `gcloud services enable tpu.googleapis.com compute.googleapis.com`."
    ),
    r"(?i)quota\b.*\b(exceeded|exhausted)": (
        "The project has too little quota for this slice. Ask for more in the Cloud console under Quotas, delete "
        "queued resources that you no longer use, or try another --zone. Spot quota is separate from on-demand."
    ),
    r"(?i)denied on 'locations/|not found in zone|(invalid|unknown) (zone|location)": (
        "The zone does not exist, or does not offer this TPU to your project. Check --zone and --tpu against "
        "`gcloud compute tpus locations list` and `gcloud compute tpus accelerator-types list --zone=ZONE`."
    ),
    r"PERMISSION_DENIED": "Your account may not do this. Check --project, and that you have the role TPU Admin in it.",
    r"not present in the SSH agent": "Your ssh-agent lacks gcloud's key. Run `ssh-add ~/.ssh/google_compute_engine`.",
    r"return code \[255\]|scp\] exited with": (
        "SSH or a copy to a worker failed. The firewall must allow port 22 and the worker's disk must have room. "
        "Without external addresses, add --internal-ip on a machine in the workers' network."
    ),
}


class GcloudError(UserError):
    """A gcloud call failed, and may succeed later."""


class NotFoundError(GcloudError):
    pass


def run(command: Sequence[str], cwd: Path | None = None, timeout: float | None = 1800, capture: bool = True) -> str:
    """Run a gcloud command and return its output. Without `capture`, the output goes to the terminal."""
    if not (program := shutil.which(command[0])):
        raise UserError(
            "gcloud is not on the PATH. Install the Google Cloud CLI (https://cloud.google.com/sdk/docs/install), "
            "then run `gcloud auth login`."
        )
    label = shlex.join(command[:5])
    try:
        done = subprocess.run(
            [os.path.abspath(program), *command[1:]],
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE if capture else None,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            timeout=timeout,
        )
    except subprocess.TimeoutExpired as error:
        raise GcloudError(f"`{label}` gave no answer in {timeout:g} s. Check the network.") from error
    if done.returncode:
        kind = NotFoundError if ") NOT_FOUND: " in done.stderr else GcloudError
        raise kind(explain(done.stderr, otherwise=f"`{label}` failed with status {done.returncode}."))
    return done.stdout or ""


def explain(message: str, otherwise: str) -> str:
    """Return advice for one of Google's error messages, followed by the message itself."""
    advice = next((advice for pattern, advice in _ADVICE.items() if re.search(pattern, message)), otherwise)
    _, is_marked, rest = message.partition("ERROR: ")
    words = " ".join((rest if is_marked else message).split())
    return f"{advice}\ngcloud says: {words[:_LONGEST_QUOTE] if is_marked else words[-_LONGEST_QUOTE:]}"
