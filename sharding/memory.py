"""How much memory a device has for arrays."""

from pathlib import Path
from typing import Any

import psutil

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

USABLE_SHARE = 0.95
"""Of an accelerator's memory. The rest holds the programs and the batches."""


def device_memory(device: Any, devices: int) -> int:
    """The bytes that one device may use. CPU devices share the machine, and leave a fifth of it to the rest."""
    if limit := (device.memory_stats() or {}).get("bytes_limit"):
        return int(limit * USABLE_SHARE)
    texts = [path.read_text().strip() for path in map(Path, _CGROUP_LIMITS) if path.exists()]
    return int(0.8 * min([psutil.virtual_memory().total, *(int(text) for text in texts if text.isdigit())]) / devices)
