"""Whether the checkpoints that a run plans will fit on its disk, and within the Hub's limits."""

import dataclasses

from horizonlm_base.errors import log
from models.weights import by_path
from trainers.inputs.opening import Inputs
from trainers.storage.checkpoints.retention import bytes_needed, free_space
from trainers.storage.checkpoints.shards import plan_files
from trainers.training.destinations import Destinations
from trainers.training.starting_point import StartingPoint

_SMALL_FILES = 5  # the tokenizer's and the metadata


def forecast_storage(places: Destinations, inputs: Inputs, start: StartingPoint) -> None:
    trainer, items, planned = inputs.config.trainer, start.layout.saved_items, _steps_saved(inputs, start)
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
        uploaded = items if config.save_optimizer else ["params"]
        files = _SMALL_FILES + sum(1 + len(plan_files(item, by_path(items[item]))) for item in uploaded)
        size = weight_bytes + other_bytes * config.save_optimizer
        places.repo.warn_of_limits(len(planned) if start.total_steps else None, files, size)


def _steps_saved(inputs: Inputs, start: StartingPoint) -> list[int]:
    first, interval = start.progress.step + 1, inputs.config.trainer.checkpoint.interval
    steps = range(first, (start.total_steps or first) + 1)
    if interval == "epoch":
        order = dataclasses.replace(inputs.training.order, epochs=1)
        interval = order.count_batches(order.source.num_rows) or steps.stop
    return [*(step for step in steps if step % interval == 0), *steps[-1:]]
