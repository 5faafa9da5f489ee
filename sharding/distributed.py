"""Start-up on the devices of this host."""

import os

from configs.errors import UserError
from configs.schema import DistributedConfig


def initialize(config: DistributedConfig) -> None:
    """Refuse a multi-host job: each host would train its own copy and overwrite the others' results."""
    reason = "distributed.initialize=true" if config.initialize is True else config.initialize and _multi_host_sign()
    if reason:
        raise UserError(
            f"This looks like a job on several hosts ({reason}), and HorizonLM trains on the devices of one host. "
            "Start one process, with distributed.initialize=false."
        )


def _multi_host_sign() -> str | None:
    # JAX's own detection would ask the cloud metadata server, and wait for it, on every laptop.
    if "," in os.environ.get("TPU_WORKER_HOSTNAMES", ""):
        return "TPU_WORKER_HOSTNAMES names several"
    if os.environ.get("JAX_COORDINATOR_ADDRESS"):
        return "JAX_COORDINATOR_ADDRESS is set"
    for name in ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE"):
        if os.environ.get(name, "1") != "1":
            return f"{name}={os.environ[name]}"
    return None
