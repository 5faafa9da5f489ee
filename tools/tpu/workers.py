"""Reaching a slice's workers over gcloud's SSH. No text of the user's is ever part of a remote command."""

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

_USER = "horizonlm"  # the same home folder, whatever the user is called on the machine that launches
_SSH_OPTIONS = ("-oConnectTimeout=30", "-oServerAliveInterval=30")
# SSH_CONNECTION is the client's address and port, then the worker's.
_REPORT = re.compile(r"horizonlm-report \S+ \d+ (?P<address>\S+) \d+ (?P<json>.*)")
_TAIL_LINES = 12


@dataclass(frozen=True)
class Report:
    number: int
    state: Literal["idle", "running", "finished", "stopped", "cancelled", "interrupted", "failed"] = "idle"
    """`stopped` is the run's own exit after a save, and `cancelled` follows the command `stop`."""
    detail: str = ""
    name: str = ""
    config_id: str = ""
    bundle_id: str = ""
    log_bytes: int = 0
    tail: str = ""
    results: Sequence[str] = ()
    """Run folders on this worker's own disk."""

    def __str__(self) -> str:
        return f"worker {self.number}: {self.state}" + (f" ({self.detail})" if self.detail else "")

    def last_lines(self, count: int = _TAIL_LINES) -> str:
        return "\n".join(f"  | {line}" for line in self.tail.strip().splitlines()[-count:])


def most_talkative(reports: Sequence[Report]) -> Report:
    """One host logs for all, and on a TPU pod JAX's process 0 need not be worker 0."""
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
        return self.slice.command("tpu-vm", "scp", *files, f"{_USER}@{self.node}:", *self._route("all"), *flags)

    def fetch_command(self, number: int, folder: str) -> list[str]:
        source = f"{_USER}@{self.node}:{folder}"
        return self.slice.command("tpu-vm", "scp", "--recurse", source, ".", *self._route(str(number)))

    def start_commands(self) -> list[list[str]]:
        return [
            self.copy_command(worker.SCRIPT, worker.BUNDLE),
            self.action_command("install"),
            self.copy_command(worker.ORDER),
            self.action_command("start"),
        ]

    def do(self, action: Action) -> list[Report]:
        """Have every worker act, and give their reports in order."""
        output = gcloud.run(self.action_command(action))
        answers = {match["address"]: match["json"] for match in _REPORT.finditer(output)}
        reports = []
        for number, address in enumerate(self.addresses):
            try:
                reports.append(Report(number, **json.loads(answers[address] or "{}")))
            except (KeyError, ValueError) as error:
                raise gcloud.GcloudError(f"Worker {number} ({address}) gave no readable answer. Try again.") from error
        return reports

    def install(self, staging: Path) -> list[Report]:
        gcloud.run(self.copy_command(worker.SCRIPT, worker.BUNDLE), cwd=staging, timeout=None)
        return self.do("install")

    def start(self, order: dict[str, Any]) -> list[Report]:
        """The order holds tokens, so it travels as a private file that both ends delete once it has arrived."""
        with tempfile.TemporaryDirectory(prefix="horizonlm-") as folder:
            with open(os.open(Path(folder, worker.ORDER), os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
                json.dump(order, file)
            gcloud.run(self.copy_command(worker.ORDER), cwd=Path(folder))
        return self.do("start")

    def _ssh(self, which: str, remote_command: str) -> list[str]:
        flags = (f"--ssh-flag={option}" for option in _SSH_OPTIONS)
        return self.slice.command(
            "tpu-vm", "ssh", f"{_USER}@{self.node}", *self._route(which), f"--command={remote_command}", *flags
        )

    def _route(self, which: str) -> list[str]:
        return [f"--worker={which}", *["--internal-ip"] * self.slice.internal_ip]
