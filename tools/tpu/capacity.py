"""Whether a job fits a worker's disk and host memory, from the model's shape alone."""

import math

import jax

from horizonlm_base.errors import UserError, first_line, log
from sharding.platforms import TPU
from tools.launching import is_bucket
from tools.planning.arithmetic import abstract_mesh
from tools.planning.forecast import architecture_of, companions_of
from tools.tpu.hardware import Hardware
from tools.tpu.job import Job
from trainers.step.layout import shard_bytes
from trainers.step.state import StateLayout
from trainers.storage.checkpoints.retention import bytes_needed
from trainers.storage.stored_model import StoredModel, open_model

FREE_DISK = 80e9
"""Of a boot disk of 100 GiB, beside the image and the packages."""
_OWN_MEMORY = 16e9  # for the system, the compiler and the data
_EXPORTED_COPIES = 4  # of the largest tensor, while it is converted and verified


def check_capacity(job: Job, hardware: Hardware, shipped_bytes: int) -> None:
    config, free = job.config, FREE_DISK - 2 * shipped_bytes  # the archive, and its files
    if not job.outlives_slice and config.trainer.checkpoint.min_free_gb * 1e9 > free:
        raise UserError(
            f"A worker's disk has about {free / 1e9:.0f} GB free, less than trainer.checkpoint.min_free_gb. Add "
            "--bucket gs://bucket/folder, or lower that key."
        )
    if free < 0:
        raise UserError("What is shipped does not fit a worker's disk. Put models and data on the Hub or in a bucket.")
    try:
        architecture, companions = architecture_of(config, _open), companions_of(config, _open)
    except UserError as error:
        log.warning(f"The workers' disk and memory are not checked against the model: {first_line(error)}")
        return
    layout = StateLayout.from_config(
        config, architecture, abstract_mesh(config.mesh, hardware.devices), companions, TPU
    )
    if not job.outlives_slice and (needed := _disk_needed(job, layout)) > free:
        raise UserError(
            f"The run's checkpoints need at least {needed / 1e9:,.0f} GB, and a worker's disk has about "
            f"{free / 1e9:.0f} GB free. Add --bucket gs://bucket/folder, or --mount."
        )
    if (needed := _memory_needed(job, layout, hardware)) > hardware.host_bytes:
        raise UserError(
            f"A host of a {hardware.accelerator} has {hardware.host_bytes / 1e9:,.0f} GB of memory, and this run needs "
            f"about {needed / 1e9:,.0f} GB there: a copy of its shards while they are saved, and any offloaded "
            "optimizer state. Take a larger slice."
        )


def _open(reference: str, step: int | None = None, revision: str | None = None, base: str | None = None) -> StoredModel:
    for place in filter(is_bucket, (reference, base or "")):
        raise UserError(f"{place} is in a bucket, which only the workers read.")
    return open_model(reference, step, revision, base)


def _disk_needed(job: Job, layout: StateLayout) -> float:
    """A run whose length follows from its data is taken to save once."""
    trainer, (weights, rest) = job.config.trainer, layout.saved_bytes
    last, interval = trainer.max_steps or 1, trainer.checkpoint.interval
    steps = [*(range(interval, last, interval) if isinstance(interval, int) else ()), last]
    exported = 2 * layout.architecture.parameter_count * trainer.export_final
    return bytes_needed(trainer.checkpoint, steps, weights, rest) + exported


def _memory_needed(job: Job, layout: StateLayout, hardware: Hardware) -> float:
    trainer = job.config.trainer
    offloaded = sum(map(shard_bytes, jax.tree.leaves(layout.optimizer_state))) * trainer.offload_optimizer
    largest = max(math.prod(spec.shape[spec.is_stacked :]) for spec in layout.architecture.parameters.values())
    passing = max(sum(layout.saved_bytes) / hardware.hosts, _EXPORTED_COPIES * 4 * largest * trainer.export_final)
    return _OWN_MEMORY + offloaded * hardware.devices / hardware.hosts + passing
