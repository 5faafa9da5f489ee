"""What a launcher's variables say about a job: its processes, where they meet, and which GPUs each takes."""

import glob
import os
import re
import zlib
from typing import Any, NamedTuple

from horizonlm_base.errors import UserError

_FIRST_PORT, _PORTS = 61440, 4096  # as JAX chooses them, above Linux's ephemeral ports


class Launch(NamedTuple):
    launcher: str
    size: int
    rank: int | None
    coordinator: str | None
    local_rank: int | None
    local_size: int | None
    """The job's processes on this machine."""
    binds_gpus: bool = False
    """Whether each process is known to see only its own."""

    def settings(self) -> dict[str, Any]:
        """For `jax.distributed.initialize`, as far as the launcher tells."""
        found = {
            "coordinator_address": self.coordinator,
            "num_processes": self.size,
            "process_id": self.rank,
            "local_device_ids": None if os.environ.get("JAX_LOCAL_DEVICE_IDS") else self._own_gpus(),
        }
        return {key: value for key, value in found.items() if value is not None}

    def _own_gpus(self) -> list[int] | None:
        """`None` for all that the process sees. Processes that see the same ones share them out."""
        visible, sharing = _visible_gpus(), self.local_size
        if not visible or self.local_rank is None or self.binds_gpus or sharing == 1 or (visible, sharing) == (1, None):
            return None
        if sharing is None:
            raise UserError(
                f"{self.launcher} does not say how many processes share {visible} GPUs. Set LOCAL_WORLD_SIZE."
            )
        if visible < sharing <= (_installed_gpus() or sharing):  # a wrapper has given each process its own
            return None
        if visible % sharing:
            raise UserError(
                f"{self.launcher} has started {sharing} processes on a machine with {visible} GPU(s), which they "
                "cannot share evenly. Start one process a machine, or one a GPU."
            )
        each = visible // sharing
        return list(range(self.local_rank * each, (self.local_rank + 1) * each))


def find_launch() -> Launch | None:
    """Of a job of several processes. The innermost launcher counts: `srun` may start `torchrun` or MPI's daemons."""
    if whole_number("RANK") is not None and (size := whole_number("WORLD_SIZE") or 1) > 1:
        return _torchrun(size)
    if (size := whole_number("OMPI_COMM_WORLD_SIZE") or 1) > 1:
        return _open_mpi(size)
    if (size := whole_number("SLURM_STEP_NUM_TASKS") or 1) > 1:
        return _slurm(size)
    if (size := whole_number("PMI_SIZE") or 1) > 1:
        local = whole_number("MPI_LOCALRANKID"), whole_number("MPI_LOCALNRANKS")
        return Launch("MPI", size, whole_number("PMI_RANK"), _master(), *local)
    return _torchrun(size) if (size := whole_number("WORLD_SIZE") or 1) > 1 else None


def _torchrun(size: int) -> Launch:
    local = whole_number("LOCAL_RANK"), whole_number("LOCAL_WORLD_SIZE")
    return Launch("The launcher that set WORLD_SIZE", size, whole_number("RANK"), _master(), *local)


def _master() -> str | None:
    if not (host := os.environ.get("MASTER_ADDR")):
        return None
    is_taken = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"  # torchrun itself listens on that port
    return _address(host, (whole_number("MASTER_PORT") or 29500) + is_taken)


def _open_mpi(size: int) -> Launch:
    """Rank 0 is taken to run where `mpirun` does. Version 4 gives that machine's address, and version 5 its name."""
    job = os.environ.get("OMPI_MCA_orte_hnp_uri") or os.environ.get("PMIX_NAMESPACE", "")  # noqa: SIM112
    found = re.search(r"tcp://([^,:]+)|tcp6://\[([^,\]]+)", job) or re.fullmatch(r"\w+-(.+)-\d+@\d+", job)
    coordinator = _address(found[found.lastindex or 1], _port_for(zlib.crc32(job.encode()))) if found else None
    rank, *local = (whole_number(f"OMPI_COMM_WORLD_{name}") for name in ("RANK", "LOCAL_RANK", "LOCAL_SIZE"))
    return Launch("Open MPI", size, rank, _master() or coordinator, local[0], local[1])


def _slurm(size: int) -> Launch:
    nodes = re.sub(r"\[(\d+)[^\]]*\]", r"\1", os.environ.get("SLURM_STEP_NODELIST", ""))  # gpu[07-09] begins with gpu07
    coordinator = _address(nodes.partition(",")[0], _port_for(whole_number("SLURM_JOB_ID") or 0)) if nodes else None
    layout = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE", "")  # as in 8(x2),4
    tasks = [int(n) for n, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", layout) for _ in range(int(times or 1))]
    tasks = tasks[whole_number("SLURM_NODEID") or 0 :] or [-(-size // (whole_number("SLURM_STEP_NUM_NODES") or 1))]
    rank, local_rank = whole_number("SLURM_PROCID"), whole_number("SLURM_LOCALID")
    return Launch("Slurm", size, rank, coordinator, local_rank, tasks[0], _slurm_binds_gpus())


def _slurm_binds_gpus() -> bool:
    """`--gpus-per-task` does, unless `--gpu-bind=none` is given too."""
    if binding := os.environ.get("SLURM_GPU_BIND") or os.environ.get("SLURM_TRES_BIND"):
        return "none" not in binding
    return "SLURM_GPUS_PER_TASK" in os.environ or "gpu" in os.environ.get("SLURM_TRES_PER_TASK", "")


def _port_for(job: int) -> int:
    return whole_number("JAX_COORDINATOR_PORT") or _FIRST_PORT + job % _PORTS


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _visible_gpus() -> int:
    """Counted without CUDA, which may not start before the processes have joined."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return len([each for each in listed.split(",") if each.strip() not in ("", "-1", "NoDevFiles")])
    return len(glob.glob("/dev/nvidia[0-9]*"))


def _installed_gpus() -> int:
    return len(glob.glob("/proc/driver/nvidia/gpus/*"))


def whole_number(name: str) -> int | None:
    if (value := os.environ.get(name, "")) and not value.isdecimal():
        raise UserError(f"{name} is {value!r}, and should be a whole number.")
    return int(value) if value else None
