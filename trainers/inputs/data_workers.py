"""How many processes must prepare data for a host's devices not to wait."""

import math
import os

from sharding.allocator import is_our_command
from trainers.step.layout import ModelLayout
from trainers.step.work import Work, necessary_flops, peak_flops

_TOKENS_A_SECOND = 150_000  # that one process prepares from conversations, by the benchmark suite `scaling`
_CORES_KEPT = 2  # for the training loop and the saves


def choose_workers(layout: ModelLayout) -> int:
    """For `data.workers=auto`. A worker imports the main script again, which a user's own may not survive."""
    devices = layout.mesh.local_devices
    if devices[0].platform == "cpu" or not is_our_command():
        return 0
    rate = peak_flops(devices, layout.compute_dtype) / necessary_flops(Work(1, 1, 0, 1), layout)
    return workers_for(rate, len(os.sched_getaffinity(0)))


def workers_for(tokens_a_second: float, cores: int) -> int:
    """The rate is the devices' peak. They reach about half of it, which leaves a margin."""
    needed = min(math.ceil(tokens_a_second / _TOKENS_A_SECOND), cores - _CORES_KEPT)
    return needed if needed > 1 else 0  # the thread does the work of one
