"""Running the scheduler without a model, to count its steps and pages. Sampled tokens are 1, and a turn's last is 0."""

import bisect
from collections.abc import Callable, Iterator

from models.sampling.scheduler import Burst, Request, Sampled, Scheduler

Lengths = Callable[[Request], int]


def simulate(scheduler: Scheduler, lengths: Lengths) -> Iterator[int]:
    """Yields each burst's steps while its pages are held, until all turns have reached these lengths."""
    while scheduler.has_work:
        burst = scheduler.plan()
        steps, results = _outcome(burst, lengths)
        yield steps
        scheduler.record(burst, results)


def _outcome(burst: Burst, lengths: Lengths) -> tuple[int, Callable[[int, int], Sampled]]:
    left = [
        {index: min(row.steps, lengths(row.request) - len(row.request.log_probs)) for index, row in own.rows.items()}
        for own in burst.work
    ]

    def ends_after(step: int) -> bool:
        live = [sum(count > step for count in own.values()) for own in left]
        return sum(live) < burst.least_in_all or max(live) < burst.least_on_one

    def results(device: int, index: int) -> Sampled:
        request, count = burst.work[device].rows[index].request, min(steps, left[device][index])
        is_last = len(request.log_probs) + count == lengths(request)
        return Sampled([1] * (count - 1) + [int(not is_last)], [0.0] * count, [0.0] * count)

    steps = 1 + bisect.bisect_left(range(1, burst.steps), True, key=ends_after)
    return steps, results
