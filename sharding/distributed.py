"""Joining the other hosts of a job, and leaving them."""

import atexit
import contextlib
import glob
import importlib.util
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any

import jax

from horizonlm_base.errors import UserError, first_line, log
from configs.schema import DistributedConfig
from sharding import hosts
from sharding.launchers import find_launch, whole_number

_VARIABLES = {
    "coordinator_address": "JAX_COORDINATOR_ADDRESS",
    "num_processes": "JAX_NUM_PROCESSES",
    "process_id": "JAX_PROCESS_ID",
}
_ASK_THE_CLUSTER = None


@contextlib.contextmanager
def joined(config: DistributedConfig) -> Iterator[None]:
    """Enter before anything uses a device."""
    if (arguments := startup_arguments(config)) is None or jax.distributed.is_initialized():
        yield
        return
    _join(arguments, config)
    try:
        yield
    except hosts.SharedError:
        raise
    except BaseException:
        # JAX would wait at exit for the other hosts, which are waiting for this one.
        atexit.register(_exit_at_once)
        raise


def leave() -> None:
    """All hosts call this once nothing is left to do together. The leader may then take its time."""
    if hosts.count() > 1:
        hosts.exchange("leaving", None)
        jax.distributed.shutdown()


def startup_arguments(config: DistributedConfig) -> dict[str, Any] | None:
    """For `jax.distributed.initialize`, or `None` to train alone.

    JAX's own detection would ask the cloud metadata server, and wait for it, on every laptop.
    """
    if config.initialize is False:
        return None
    given, launch = _given_settings(config), find_launch()
    if launch:
        given = launch.settings() | given
    elif _is_on_a_tpu() and len(given) < len(_VARIABLES):
        return given | {"cluster_detection_method": _ASK_THE_CLUSTER}
    elif (index := whole_number("JOB_COMPLETION_INDEX")) is not None:  # a pod of a Kubernetes Job
        given = {"process_id": index} | given
    if not (missing := [key for key in _VARIABLES if key not in given]):
        if given["process_id"] >= given["num_processes"]:
            raise UserError(f"distributed.process_id counts from 0, so it must be under {given['num_processes']}.")
        return given | {"cluster_detection_method": "deactivate"}
    if config.initialize is True:
        return given | {"cluster_detection_method": _ASK_THE_CLUSTER}
    if given and given.get("num_processes") != 1:
        sign = f"{launch.launcher} has started {launch.size} processes. " if launch else ""
        sign = sign or "This is a pod of an indexed Kubernetes Job. " * ("JOB_COMPLETION_INDEX" in os.environ)
        needed = " and ".join(f"distributed.{key} (or {_VARIABLES[key]})" for key in missing)
        raise UserError(f"{sign}A job on several hosts also needs {needed}. distributed.initialize=false trains alone.")
    if (nodes := whole_number("SLURM_JOB_NUM_NODES") or 1) > 1:
        log.warning(f"Slurm has given this job {nodes} nodes, and this process trains alone. Start it with srun.")
    return None


def _given_settings(config: DistributedConfig) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for key, name in _VARIABLES.items():
        if (value := getattr(config, key)) is None:
            value = (os.environ.get(name) or None) if key == "coordinator_address" else whole_number(name)
        given |= {} if value is None else {key: value}
    return given


def _is_on_a_tpu() -> bool:
    if "tpu" not in (os.environ.get("JAX_PLATFORMS") or "tpu"):
        return False
    if "," in os.environ.get("TPU_WORKER_HOSTNAMES", ""):
        return True
    has_chips = glob.glob("/dev/accel[0-9]*") or glob.glob("/dev/vfio/[0-9]*")
    return bool(has_chips) and importlib.util.find_spec("libtpu") is not None


def _join(arguments: dict[str, Any], config: DistributedConfig) -> None:
    if "JAX_ENABLE_PREEMPTION_SERVICE" not in os.environ:
        # It would swallow a SIGTERM during start-up. The loop agrees on a step to stop at by itself.
        jax.config.update("jax_enable_preemption_service", False)
    place = f" at {arguments['coordinator_address']}" if "coordinator_address" in arguments else ""
    log.info(f"Waiting up to {config.startup_timeout} s for the other hosts{place}.")
    try:
        jax.distributed.initialize(
            **arguments,
            initialization_timeout=config.startup_timeout,
            heartbeat_timeout_seconds=config.heartbeat_timeout,
        )
    except (RuntimeError, ValueError, OSError) as error:
        raise UserError(
            f"Cannot join the other hosts: {first_line(error)} Start the command on every host, and check "
            "distributed.coordinator_address, num_processes and process_id. distributed.initialize=false trains alone."
        ) from error
    hosts.exchange("starting", None)  # the first collective has a short time-out, and now all hosts are here
    if not hosts.is_leader():
        log.info(f"This is host {hosts.index()} of {hosts.count()}. Host 0 reports the progress.")
        log.setLevel(logging.WARNING)


def _exit_at_once() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(1)
