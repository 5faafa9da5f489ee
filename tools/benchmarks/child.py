"""Running one measured process, under a memory cap."""

import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

_PACKAGES = Path(__file__).parents[2]


class Finished(NamedTuple):
    output: str
    started: float
    peak_bytes: int
    """The largest resident size that was seen."""
    problem: str | None


def run_child(
    command: Sequence[str],
    memory_gb: float,
    environment: Mapping[str, str] | None = None,
    give_up: Callable[[str], str | None] = lambda output: None,
) -> Finished:
    """`give_up` sees the output so far, and ends the process by returning a reason."""
    # Resident memory is watched, not address space limited: XLA and CUDA reserve far more than they use.
    paths = os.pathsep.join(filter(None, [str(_PACKAGES), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, **(environment or {})}
    with tempfile.NamedTemporaryFile() as file:
        started, peak, problem, log = time.time(), 0, None, Path(file.name)
        with subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT, env=environment) as child:
            try:
                while child.poll() is None and problem is None:
                    peak = max(peak, psutil.Process(child.pid).memory_info().rss)
                    too_large = f"it took more than {memory_gb:g} GB" if peak > memory_gb * 1e9 else None
                    problem = too_large or give_up(log.read_text(errors="replace"))
                    time.sleep(0.05)
            finally:
                child.kill()
        output = log.read_text(errors="replace")
    if problem is None and child.returncode:
        last_lines = re.findall(r"^[\w.]*(?:Error|error)\b.*", output, re.MULTILINE) or output.strip().splitlines()
        problem = last_lines[-1][:300] if last_lines else f"it ended with status {child.returncode}"
    return Finished(output, started, peak, problem)
