"""What `horizonlm doctor` has measured of the kernels on this machine, which later runs choose by."""

import os
import re
from pathlib import Path
from typing import Any

import jax
from pydantic import BaseModel, PositiveFloat, ValidationError

from horizonlm_base.errors import log


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "horizonlm"


def describe_device(device: Any) -> str:
    """Names all that a kernel's speed and rounding depend on."""
    return f"{device.device_kind} with JAX {jax.__version__}"


class KernelTimings(BaseModel):
    attention: dict[str, dict[int, PositiveFloat]] = {}
    """For each kernel and width of head, the measured time over the estimate of `attention_work`."""
    experts: dict[str, PositiveFloat] = {}
    """For each kernel, the measured time over the estimate of `expert_seconds`."""
    paged: dict[str, PositiveFloat] = {}
    """For each kernel of paged attention, the seconds of one trial."""

    @classmethod
    def load(cls, device: Any) -> "KernelTimings":
        try:
            return cls.model_validate_json(_file(device).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return cls()
        except (OSError, ValidationError):
            log.warning(f"Cannot read {_file(device)}, so kernels are chosen by estimates. Run horizonlm doctor again.")
            return cls()

    def store(self, device: Any) -> Path:
        (file := _file(device)).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(self.model_dump_json(indent=2) + "\n")
        return file

    def slowdown(self, backend: str, head_dim: int) -> float:
        """Returns the factor that was measured at the nearest width."""
        factors = self.attention[backend]
        return factors[min(factors, key=lambda width: abs(width - head_dim))]


def _file(device: Any) -> Path:
    return cache_folder() / "kernels" / (re.sub(r"[^\w.]+", "-", describe_device(device)) + ".json")
