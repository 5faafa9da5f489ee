"""Running `worker.py` on a slice's workers over gcloud's SSH. No text of the user's is part of a remote command."""

import json
import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tools.tpu import gcloud, worker
from tools.tpu.slices import Slice

Action = Literal["install", "start", "status", "stop", "kill", "abort"]

_USER = "horizonlm"  # One fixed user gives the same home folder, whoever launches.
_SSH_OPTIONS = ("-oConnectTimeout=30", "-oServerAliveInterval=30")
# SSH_CONNECTION is the client's address and port, then the worker's.
_REPORT = re.compile(r"horizonlm-report \S+ \d+ (?P<address>\S+) \d+ (?P<json>.*)")
_TAIL_LINES = 12


@dataclass(frozen=True)
class WorkerStatus:
    """What one worker reports about its run."""

    number: int
    state: Literal["idle", "running", "finished", "stopped", "cancelled", "interrupted", "failed"] = "idle"
    """A run is `stopped` if it saved and exited by itself, and `cancelled` after `horizonlm tpu stop`."""
    detail: str = ""
    name: str = ""
    config_id: str = ""
    bundle_id: str = ""
    log_bytes: int = 0
    tail: str = ""
    results: Sequence[str] = ()
    """These run folders exist only on this worker's disk."""

    def __str__(self) -> str:
        return f"worker {self.number}: {self.state}" + (f" ({self.detail})" if self.detail else "")

    def last_lines(self, count: int = _TAIL_LINES) -> str:
        return "\n".join(f"  | {line}" for line in self.tail.strip().splitlines()[-count:])


def longest_log(reports: Sequence[WorkerStatus]) -> WorkerStatus:
    """Find the worker that logs for all. That is JAX's process 0, which on a TPU pod need not be worker 0."""
    return max(reports, key=lambda report: report.log_bytes)


@dataclass(frozen=True)
class Workers:
    slice: Slice
    node: str
    addresses: tuple[str, ...] = ()

    def action_command(self, action: Action) -> list[str]:
        script = worker.SCRIPT
        return self._ssh(
            "all",
            f"report=$(test ! -e {script} || python3 {script} {action}) && "
            'printf "%s\\n" "horizonlm-report $SSH_CONNECTION $report"',
        )

    def log_command(self, number: int, lines: int | None, follow: bool = False) -> list[str]:
        return self._ssh(str(number), f"python3 {worker.SCRIPT} log {lines or '+1'}" + " follow" * follow)

    def copy_command(self, *files: str) -> list[str]:
        flags = (f"--scp-flag={option}" for option in _SSH_OPTIONS)
        return self.slice.command("tpu-vm", "scp", *files, f"{_USER}@{self.node}:", *self._worker_flags("all"), *flags)

    def fetch_command(self, number: int, folder: str) -> list[str]:
        source = f"{_USER}@{self.node}:{folder}"
        return self.slice.command("tpu-vm", "scp", "--recurse", source, ".", *self._worker_flags(str(number)))

    def start_commands(self) -> list[list[str]]:
        return [
            self.copy_command(worker.SCRIPT, worker.BUNDLE),
            self.action_command("install"),
            self.copy_command(worker.START_FILE),
            self.action_command("start"),
        ]

    def run(self, action: Action) -> list[WorkerStatus]:
        """Run an action on every worker, and return their statuses in order."""
        output = gcloud.run(self.action_command(action))
        answers = {match["address"]: match["json"] for match in _REPORT.finditer(output)}
        reports = []
        for number, address in enumerate(self.addresses):
            try:
                reports.append(WorkerStatus(number, **json.loads(answers[address] or "{}")))
            except (KeyError, ValueError) as error:
                raise gcloud.GcloudError(f"Worker {number} ({address}) gave no readable answer. Try again.") from error
        return reports

    def install(self, staging: Path) -> list[WorkerStatus]:
        gcloud.run(self.copy_command(worker.SCRIPT, worker.BUNDLE), cwd=staging, timeout=None)
        return self.run("install")

    def start(self, settings: dict[str, Any]) -> list[WorkerStatus]:
        """Start the run. Its settings hold tokens, so they travel in a private file that both ends then delete."""
        with tempfile.TemporaryDirectory(prefix="horizonlm-") as folder:
            with open(os.open(Path(folder, worker.START_FILE), os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
                json.dump(settings, file)
            gcloud.run(self.copy_command(worker.START_FILE), cwd=Path(folder))
        return self.run("start")

    def _ssh(self, which: str, remote_command: str) -> list[str]:
        flags = (f"--ssh-flag={option}" for option in _SSH_OPTIONS)
        return self.slice.command(
            "tpu-vm", "ssh", f"{_USER}@{self.node}", *self._worker_flags(which), f"--command={remote_command}", *flags
        )

    def _worker_flags(self, which: str) -> list[str]:
        return [f"--worker={which}", *["--internal-ip"] * self.slice.internal_ip]
