"""A TPU slice in the Cloud TPU API: the hardware to ask for, and its queued resource's state, creation and deletion."""

import contextlib
import json
import re
import shlex
from dataclasses import dataclass, replace
from typing import Any, Literal

from horizonlm_base.errors import UserError
from sharding.chips import TPUS, split_name
from tools.resource_names import is_dns_label
from tools.tpu import gcloud

_NOTICE_FLAG = "--autocheckpoint-enabled"
_OWN_FLAGS = re.compile(r"--(no-)?(node-\w+|accelerator-type|type|topology|runtime-version|spot|reserved|description)")
_DESCRIPTION_PREFIX = "Created by HorizonLM for run "
_BAD_HEALTH = re.compile(r"TIMEOUT|.*UNHEALTHY.*")


@dataclass(frozen=True)
class Hardware:
    """The slice that a launch asks for."""

    accelerator: str
    """This is the type as the API names it, such as `v5litepod-16`."""
    devices: int
    hosts: int
    host_bytes: float
    """Each host has this much memory."""
    tier: str
    """The capacity is `on-demand`, `reserved` or `spot`."""
    runtime: str
    flags: tuple[str, ...]
    gives_notice: bool


def choose_hardware(
    name: str, spot: bool, reserved: bool, runtime: str | None, flags: list[str], gives_notice: bool = False
) -> Hardware:
    generation, size = split_name(name)
    if not size or not (tpu := TPUS.get(generation)):
        offered = ", ".join(generation for generation, tpu in TPUS.items() if tpu.api_name)
        raise UserError(f"Unknown --tpu {name}. Give one of {offered} and a size, as in v5e-16.")
    if not tpu.api_name:
        raise UserError(f"The Cloud TPU API does not offer {generation}. Run it on GKE with `horizonlm kubernetes`.")
    if size % 8 and size not in tpu.slices:
        raise UserError(f"There is no {name}. A size is a multiple of 8, or for v5e and v6e also 1 or 4.")
    if spot and reserved:
        raise UserError("--spot and --reserved are different kinds of capacity. Give one of them.")
    for flag in flags:
        if not flag.startswith("--"):
            raise UserError(f"--create-flag takes one whole flag, as in --create-flag=--network=mine, not {flag!r}.")
        if _OWN_FLAGS.fullmatch(name := flag.partition("=")[0]) or name in ("--zone", "--project"):
            raise UserError(f"launch decides {name} itself, so leave it out of --create-flag. See launch --help.")
        if name == _NOTICE_FLAG:
            raise UserError(f"Only gcloud's alpha track has {_NOTICE_FLAG}. Give --maintenance-notice instead.")
    tier, chips, hosts = "spot" if spot else "reserved" if reserved else "on-demand", size // tpu.cores, tpu.hosts(size)
    memory = tpu.host_gb * 1e9 * chips / hosts
    return Hardware(
        f"{tpu.api_name}-{size}", chips, hosts, memory, tier, runtime or tpu.runtime, tuple(flags), gives_notice
    )


Phase = Literal["queued", "ready", "unusable", "leaving", "lost"]
"""`unusable` workers still have their disks. A `lost` slice has none, and must be deleted and created again."""
_REQUEST_PHASES: dict[str, Phase] = {
    "SUSPENDING": "leaving",
    "DELETING": "leaving",
    "SUSPENDED": "lost",
    "FAILED": "lost",
}
_NODE_PHASES: dict[str, Phase] = {"READY": "ready", "DELETING": "leaving", "PREEMPTED": "lost", "TERMINATED": "lost"}


@dataclass(frozen=True)
class SliceStatus:
    """What the API says about a slice at one moment."""

    phase: Phase
    state: str
    """This is the API's state of the queued resource or, while that is active, of its node."""
    error: str
    ended_by_user: bool
    accelerator: str
    tier: str
    runtime: str
    created_for: str | None
    """`launch` created the slice for the run with this id. It is `None` for any other slice."""
    node: str
    addresses: tuple[str, ...] = ()
    """The workers' internal addresses are in gcloud's order of workers."""
    health_problem: str = ""
    """The API says this of a node that is unhealthy, is under repair, or could not be repaired."""


@dataclass(frozen=True)
class Slice:
    """A queued resource with one slice in it, and the gcloud commands that act on it."""

    name: str
    zone: str
    project: str | None
    internal_ip: bool

    def __post_init__(self) -> None:
        if not is_dns_label(self.name):
            raise UserError(
                f"A slice cannot be called {self.name!r}. Use up to 63 lower-case letters, digits and inner hyphens, "
                "starting with a letter."
            )
        if not re.fullmatch(r"[a-z]+-[a-z]+[0-9]+-[a-z0-9]+", self.zone):
            raise UserError(f"--zone {self.zone} is not a zone. Give a region and a letter, as in us-east5-b.")

    def hint(self, verb: str) -> str:
        """Return the `horizonlm tpu` command that does `verb` to this slice, for a message to the user."""
        words = [*verb.split(), self.name, *self._location_flags(), *["--internal-ip"] * self.internal_ip]
        return f"horizonlm tpu {shlex.join(words)}"

    def command(self, *words: str) -> list[str]:
        return ["gcloud", "compute", "tpus", *words, *self._location_flags(), "--quiet"]

    def describe_commands(self, node: str | None = None) -> list[list[str]]:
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
            # The API keeps this, so a later launch from any machine can tell which run the slice is for.
            f"--description={_DESCRIPTION_PREFIX}{run_id}",
            *hardware.flags,
        )
        return ["gcloud", "alpha", *command[1:], _NOTICE_FLAG] if hardware.gives_notice else command

    def delete_command(self) -> list[str]:
        return self.command("queued-resources", "delete", self.name, "--force")

    def describe(self) -> SliceStatus | None:
        """Ask the API for the slice's status. Return `None` if there is no such queued resource."""
        if (request := _describe(self.describe_commands()[0])) is None:
            return None
        status = self._parse_request(request)
        if status.state != "ACTIVE":
            return status
        # The request's state lags behind its node's.
        node = _describe(self.describe_commands(status.node)[1]) or {"state": "DELETING"}
        state = node.get("state", "STATE_UNSPECIFIED")
        endpoints = node.get("networkEndpoints", [])[:: len(node.get("networkConfigs", [])) or 1]
        addresses = tuple(endpoint.get("ipAddress", "") for endpoint in endpoints)
        health_problem = node.get("health", "") if _BAD_HEALTH.fullmatch(node.get("health", "")) else ""
        health_problem = state if state in ("UNKNOWN", "REPAIRING") else health_problem
        return replace(
            status,
            phase=_NODE_PHASES.get(state, "unusable"),
            state=state,
            addresses=addresses,
            health_problem=health_problem,
        )

    def delete(self) -> None:
        with contextlib.suppress(gcloud.NotFoundError):  # An earlier attempt may have succeeded.
            gcloud.run(self.delete_command())

    def _location_flags(self) -> list[str]:
        return [f"--zone={self.zone}", *([f"--project={self.project}"] if self.project else [])]

    def _parse_request(self, request: dict[str, Any]) -> SliceStatus:
        specs, status = request["tpu"]["nodeSpec"], request.get("state", {})
        if len(specs) != 1 or "nodeId" not in specs[0]:
            raise UserError(f"{self.name} holds several slices, and this command handles one. Use gcloud itself.")
        node, state = specs[0]["node"], status.get("state", "STATE_UNSPECIFIED")
        description = node.get("description", "")
        return SliceStatus(
            phase=_REQUEST_PHASES.get(state, "queued"),
            state=state,
            error=status.get("failedData", {}).get("error", {}).get("message", ""),
            ended_by_user=state == "SUSPENDED" and status.get("stateInitiator") == "USER",
            accelerator=node.get("acceleratorType", "TPU of a custom topology"),
            tier="spot" if "spot" in request else "reserved" if "reservationName" in request else "on-demand",
            runtime=node.get("runtimeVersion", ""),
            created_for=description.removeprefix(_DESCRIPTION_PREFIX)
            if description.startswith(_DESCRIPTION_PREFIX)
            else None,
            node=specs[0]["nodeId"],
        )


def _describe(command: list[str]) -> dict[str, Any] | None:
    try:
        return json.loads(gcloud.run(command, timeout=300))
    except gcloud.NotFoundError:
        return None
