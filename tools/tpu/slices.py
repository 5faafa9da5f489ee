"""A queued resource and the one slice in it: looking at it, creating it and deleting it."""

import contextlib
import json
import re
import shlex
from dataclasses import dataclass, replace
from typing import Any, Literal

from horizonlm_base.errors import UserError
from tools.resource_names import is_dns_label
from tools.tpu import gcloud
from tools.tpu.hardware import NOTICE_FLAG, Hardware

_MARK = "Created by HorizonLM for run "
_BAD_HEALTH = re.compile(r"TIMEOUT|.*UNHEALTHY.*")

Phase = Literal["queued", "ready", "unusable", "leaving", "lost"]
"""`unusable` workers still have their disks. A `lost` slice has none, and has to be deleted and created again."""

_REQUEST_PHASES: dict[str, Phase] = {
    "SUSPENDING": "leaving",
    "DELETING": "leaving",
    "SUSPENDED": "lost",
    "FAILED": "lost",
}
_NODE_PHASES: dict[str, Phase] = {"READY": "ready", "DELETING": "leaving", "PREEMPTED": "lost", "TERMINATED": "lost"}


@dataclass(frozen=True)
class Sighting:
    """What the API says about a slice at one moment."""

    phase: Phase
    state: str
    """The API's word for the request or, while that is active, for its node."""
    error: str
    ended_by_user: bool
    accelerator: str
    tier: str
    runtime: str
    created_for: str | None
    """The id of the run that `launch` created it for."""
    node: str
    addresses: tuple[str, ...] = ()
    """The workers' internal addresses, in gcloud's order of workers."""
    illness: str = ""
    """The API's word for a node that is in bad health, or whose repair has failed or goes on."""


@dataclass(frozen=True)
class Slice:
    name: str
    zone: str
    project: str | None
    internal_ip: bool
    prog: str

    def __post_init__(self) -> None:
        if not is_dns_label(self.name):
            raise UserError(
                f"A slice cannot be called {self.name!r}. Use up to 63 lower-case letters, digits and inner hyphens, "
                "starting with a letter."
            )
        if not re.fullmatch(r"[a-z]+-[a-z]+[0-9]+-[a-z0-9]+", self.zone):
            raise UserError(f"--zone {self.zone} is not a zone. Give a region and a letter, as in us-east5-b.")

    def hint(self, verb: str) -> str:
        """The command of ours that does `verb` to this slice."""
        words = [*verb.split(), self.name, *self._place(), *["--internal-ip"] * self.internal_ip]
        return f"{self.prog} {shlex.join(words)}"

    def command(self, *words: str) -> list[str]:
        return ["gcloud", "compute", "tpus", *words, *self._place(), "--quiet"]

    def look_commands(self, node: str | None = None) -> list[list[str]]:
        return [
            self.command("queued-resources", "describe", self.name, "--format=json"),
            self.command("tpu-vm", "describe", node or self.name, "--format=json"),
        ]

    def create_command(self, hardware: Hardware, run_id: str) -> list[str]:
        command = self.command(
            *("queued-resources", "create", self.name, f"--node-id={self.name}"),
            f"--accelerator-type={hardware.accelerator}",
            f"--runtime-version={hardware.runtime}",
            *([] if hardware.tier == "on-demand" else [f"--{hardware.tier}"]),
            # Kept by the API, so that a later launch knows whose slice it is, from any machine.
            f"--description={_MARK}{run_id}",
            *hardware.flags,
        )
        return ["gcloud", "alpha", *command[1:], NOTICE_FLAG] if hardware.gives_notice else command

    def delete_command(self) -> list[str]:
        return self.command("queued-resources", "delete", self.name, "--force")

    def look(self) -> Sighting | None:
        """`None` if there is no such queued resource."""
        if (request := _describe(self.look_commands()[0])) is None:
            return None
        seen = self._read_request(request)
        if seen.state != "ACTIVE":
            return seen
        # The request's state lags behind its node's.
        node = _describe(self.look_commands(seen.node)[1]) or {"state": "DELETING"}
        state = node.get("state", "STATE_UNSPECIFIED")
        endpoints = node.get("networkEndpoints", [])[:: len(node.get("networkConfigs", [])) or 1]
        addresses = tuple(endpoint.get("ipAddress", "") for endpoint in endpoints)
        illness = node.get("health", "") if _BAD_HEALTH.fullmatch(node.get("health", "")) else ""
        illness = state if state in ("UNKNOWN", "REPAIRING") else illness
        return replace(
            seen, phase=_NODE_PHASES.get(state, "unusable"), state=state, addresses=addresses, illness=illness
        )

    def delete(self) -> None:
        with contextlib.suppress(gcloud.NotFoundError):  # an earlier try went through
            gcloud.run(self.delete_command())

    def _place(self) -> list[str]:
        return [f"--zone={self.zone}", *([f"--project={self.project}"] if self.project else [])]

    def _read_request(self, request: dict[str, Any]) -> Sighting:
        specs, status = request["tpu"]["nodeSpec"], request.get("state", {})
        if len(specs) != 1 or "nodeId" not in specs[0]:
            raise UserError(f"{self.name} holds several slices, and this command handles one. Use gcloud itself.")
        node, state = specs[0]["node"], status.get("state", "STATE_UNSPECIFIED")
        description = node.get("description", "")
        return Sighting(
            phase=_REQUEST_PHASES.get(state, "queued"),
            state=state,
            error=status.get("failedData", {}).get("error", {}).get("message", ""),
            ended_by_user=state == "SUSPENDED" and status.get("stateInitiator") == "USER",
            accelerator=node.get("acceleratorType", "TPU of a custom topology"),
            tier="spot" if "spot" in request else "reserved" if "reservationName" in request else "on-demand",
            runtime=node.get("runtimeVersion", ""),
            created_for=description.removeprefix(_MARK) if description.startswith(_MARK) else None,
            node=specs[0]["nodeId"],
        )


def _describe(command: list[str]) -> dict[str, Any] | None:
    try:
        return json.loads(gcloud.run(command, timeout=300))
    except gcloud.NotFoundError:
        return None
