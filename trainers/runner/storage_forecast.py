"""Whether the checkpoints that a run plans will fit on its disk, and within the Hub's limits."""

import dataclasses

from horizonlm_base.errors import log
from horizonlm_store.checkpoints.retention import bytes_needed, free_space
from horizonlm_store.checkpoints.writing import count_files
from sharding import hosts
from trainers.loading.inputs import Inputs
from trainers.runner.outputs import Destinations
from trainers.runner.starting_point import StartingPoint

_SMALL_FILES = 5  # the tokenizer's and the metadata


def forecast_storage(places: Destinations, inputs: Inputs, start: StartingPoint) -> None:
    trainer, planned = inputs.config.trainer, _steps_saved(inputs, start)
    config, (weight_bytes, other_bytes) = trainer.checkpoint, start.layout.saved_bytes
    if not (path := places.folder.path):
        if config.min_free_gb:
            log.info("A run in a bucket takes no disk, so trainer.checkpoint.min_free_gb does not apply.")
    elif (needed := bytes_needed(config, planned, weight_bytes, other_bytes)) > (free := free_space(path)):
        log.warning(
            f"The planned checkpoints and resume states need {needed / 1e9:,.1f} GB, and the disk of {path} has "
            f"{free / 1e9:,.1f} GB free. Set trainer.checkpoint.keep_last, or raise its interval."
        )
    if places.repo and trainer.huggingface.enabled:
        trees = [weight_bytes, other_bytes] if config.save_optimizer else [weight_bytes]
        files = _SMALL_FILES + sum(count_files(size, hosts.count()) for size in trees)
        places.repo.warn_of_limits(len(planned) if start.total_steps else None, files, sum(trees))


def _steps_saved(inputs: Inputs, start: StartingPoint) -> list[int]:
    first, interval = start.progress.step + 1, inputs.config.trainer.checkpoint.interval
    steps = range(first, (start.total_steps or first) + 1)
    if interval == "epoch":
        order = dataclasses.replace(inputs.training.order, epochs=1)
        interval = order.count_batches(order.source.num_rows) or steps.stop
    return [*(step for step in steps if step % interval == 0), *steps[-1:]]
