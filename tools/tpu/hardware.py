"""The slice that a launch asks for."""

import re
from dataclasses import dataclass

from horizonlm_base.errors import UserError
from sharding.chips import TPUS, split_name

NOTICE_FLAG = "--autocheckpoint-enabled"
_OWN_FLAGS = re.compile(r"--(no-)?(node-\w+|accelerator-type|type|topology|runtime-version|spot|reserved|description)")


@dataclass(frozen=True)
class Hardware:
    accelerator: str
    """The type as the API names it."""
    devices: int
    hosts: int
    host_bytes: float
    """The memory of each."""
    tier: str
    """`on-demand`, `reserved` or `spot`."""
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
        raise UserError(f"The Cloud TPU API does not offer {generation}. Run it on GKE: python -m tools.kubernetes.")
    if size % 8 and size not in tpu.slices:
        raise UserError(f"There is no {name}. A size is a multiple of 8, or for v5e and v6e also 1 or 4.")
    if spot and reserved:
        raise UserError("--spot and --reserved are different kinds of capacity. Give one of them.")
    for flag in flags:
        if not flag.startswith("--"):
            raise UserError(f"--create-flag takes one whole flag, as in --create-flag=--network=mine, not {flag!r}.")
        if _OWN_FLAGS.fullmatch(name := flag.partition("=")[0]) or name in ("--zone", "--project"):
            raise UserError(f"launch decides {name} itself, so leave it out of --create-flag. See launch --help.")
        if name == NOTICE_FLAG:
            raise UserError(f"Only gcloud's alpha track has {NOTICE_FLAG}. Give --maintenance-notice instead.")
    tier, chips, hosts = "spot" if spot else "reserved" if reserved else "on-demand", size // tpu.cores, tpu.hosts(size)
    memory = tpu.host_gb * 1e9 * chips / hosts
    return Hardware(
        f"{tpu.api_name}-{size}", chips, hosts, memory, tier, runtime or tpu.runtime, tuple(flags), gives_notice
    )
