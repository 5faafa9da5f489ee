"""Whether the installed libraries go together, and reach the machine's accelerator."""

import importlib.metadata
import platform
import re
from pathlib import Path

import jax

from tools.diagnosis.finding import Outcome

_LIBRARIES = re.compile(r"jax|jaxlib|jax-cuda\d+-(plugin|pjrt)|libtpu|flax|optax|nvidia-(cudnn|cublas|nccl)(-cu\d+)?")
_OLDEST_LEAN_CUDNN_CALL = (0, 11, 2)  # 0.10.2 also computes a gradient for the mask, which is as large as the scores


def installed_versions() -> dict[str, str]:
    found = {each.name.lower().replace("_", "-"): each.version for each in importlib.metadata.distributions()}
    return {"python": platform.python_version()} | {n: found[n] for n in sorted(found) if _LIBRARIES.fullmatch(n)}


def check_versions() -> Outcome:
    versions = installed_versions()
    summary = ", ".join(f"{name} {version}" for name, version in versions.items())
    if odd := [name for name in versions if name.startswith("jax-cuda") and versions[name] != versions.get("jaxlib")]:
        return "failed", f"{summary}. Install {odd[0]} in the version of jaxlib.", versions
    if jax.default_backend() == "gpu" and jax.__version_info__ < _OLDEST_LEAN_CUDNN_CALL:
        return "note", f"{summary}. Attention's backward pass does less work with JAX 0.11.2, on Python 3.12.", versions
    return "passed", summary, versions


def check_devices(device_files: Path = Path("/dev")) -> Outcome:
    devices = jax.local_devices()
    memory = (devices[0].memory_stats() or {}).get("bytes_limit")
    facts = {"platform": devices[0].platform, "kind": devices[0].device_kind, "count": len(devices), "bytes": memory}
    summary = f"{len(devices)} x {devices[0].device_kind}" + (f", with {memory / 1e9:.1f} GB each" if memory else "")
    if devices[0].platform != "cpu":
        return "passed", summary, facts
    is_unused = any(device_files.glob("nvidia[0-9]*")) or any(device_files.glob("accel[0-9]*"))
    if is_unused and jax.config.values["jax_platforms"] != "cpu":
        return "failed", f"{summary}, though the machine has an accelerator. Install the extra cuda or tpu.", facts
    return "note", f"{summary}. No accelerator is in use, so all that follows is about the CPU.", facts
