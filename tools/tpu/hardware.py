"""The slice that a launch asks for."""

import re
from dataclasses import dataclass

from horizonlm_base.errors import UserError

# By generation: its name in the API, how many of the number in a type's name make one JAX device, and its image.
_GENERATIONS = {
    "v4": ("v4", 2, "tpu-ubuntu2204-base"),
    "v5e": ("v5litepod", 1, "v2-alpha-tpuv5-lite"),
    "v5p": ("v5p", 2, "v2-alpha-tpuv5"),
    "v6e": ("v6e", 1, "v2-alpha-tpuv6e"),
}
_LARGEST_ON_ONE_HOST = 8
_OWN_FLAGS = re.compile(r"--(no-)?(node-\w+|accelerator-type|type|topology|runtime-version|spot|reserved|description)")


@dataclass(frozen=True)
class Hardware:
    accelerator: str
    """The type as the API names it."""
    devices: int
    has_several_hosts: bool
    tier: str
    """`on-demand`, `reserved` or `spot`."""
    runtime: str
    flags: tuple[str, ...]


def choose_hardware(tpu: str, spot: bool, reserved: bool, runtime: str | None, flags: list[str]) -> Hardware:
    match = re.fullmatch(r"(\w+)-([1-9][0-9]*)", tpu.replace("v5litepod", "v5e"))
    if not match or match[1] not in _GENERATIONS:
        raise UserError(f"Unknown --tpu {tpu}. Give one of {', '.join(_GENERATIONS)} and a size, as in v5e-16.")
    (generation, per_device, image), size = _GENERATIONS[match[1]], int(match[2])
    if size % 8 and (per_device, size) not in ((1, 1), (1, 4)):
        raise UserError(f"There is no {tpu}. A size is a multiple of 8, or for v5e and v6e also 1 or 4.")
    if spot and reserved:
        raise UserError("--spot and --reserved are different kinds of capacity. Give one of them.")
    for flag in flags:
        if not flag.startswith("--"):
            raise UserError(f"--create-flag takes one whole flag, as in --create-flag=--network=mine, not {flag!r}.")
        if _OWN_FLAGS.fullmatch(name := flag.partition("=")[0]) or name in ("--zone", "--project"):
            raise UserError(f"launch decides {name} itself, so leave it out of --create-flag. See launch --help.")
    tier = "spot" if spot else "reserved" if reserved else "on-demand"
    return Hardware(
        f"{generation}-{size}", size // per_device, size > _LARGEST_ON_ONE_HOST, tier, runtime or image, tuple(flags)
    )
