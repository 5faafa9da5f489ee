"""What a run does when a device runs out of memory, although the compiler had said that its plan fits.

Until its first update is done, the run starts over with a smaller plan. It reads its state and its data position
anew, since a failed program may have consumed the arrays that were donated to it.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

from horizonlm_base.errors import first_line, log
from sharding import hosts
from trainers.loading.inputs import Inputs
from trainers.step.engine_sizing import FittedEngine
from trainers.step.out_of_memory import OutOfMemory, is_out_of_memory
from trainers.step.planning import PlanRequest, gigabytes, plans_for, remedies, smaller_plans
from trainers.step.policy import SamplingOutOfMemory
from trainers.step.programs import Plan, Programs
from trainers.tracking.progress import Progress


class TooLarge(NamedTuple):
    """What has run out of memory in this process."""

    plan: Plan | None = None
    sampling_bytes: float = math.inf
    """The sampler failed at this size."""


class StartOver(Exception):
    def __init__(self, too_large: TooLarge) -> None:
        self.too_large = too_large


@contextlib.contextmanager
def falling_back(
    inputs: Inputs, progress: Progress, programs: Programs, engine: FittedEngine | None, known: TooLarge
) -> Iterator[None]:
    """Turn running out of memory into `StartOver`, or else into an error that names the keys to set."""
    first_step, layout, plan = progress.step, programs.layout, programs.plan

    def may_start_over() -> bool:
        # The other hosts may be inside a collective, where they cannot be told to start over too.
        return progress.step == first_step and hosts.count() == 1

    try:
        yield
    except SamplingOutOfMemory as error:
        if engine is None or engine.spec.capacity.slots == 1 or not may_start_over():
            raise
        log.warning(
            f"A device ran out of memory in sampling, so the run starts over with half of {gigabytes(engine.size)}."
        )
        raise StartOver(known._replace(sampling_bytes=engine.size)) from error
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        work = f"update {progress.step + 1}, at {plan.row_tokens:,} tokens with recompute={plan.recompute}"
        smaller = smaller_plans(layout, plans_for(PlanRequest.of(inputs.config), layout, inputs.demand), plan)
        if not smaller:
            raise OutOfMemory(work, f"The config allows no smaller plan. {remedies(layout, plan)}", error) from error
        if not may_start_over():
            raise OutOfMemory(work, f"Run it again with {_keys_for(smaller[0], plan)}.", error) from error
        log.warning(
            f"A device ran out of memory in {work} ({first_line(error)}), so the run starts over with a smaller plan."
        )
        raise StartOver(known._replace(plan=plan)) from error


def _keys_for(plan: Plan, failed: Plan) -> str:
    keys = f"trainer.micro_batch_tokens={plan.row_tokens} model.recompute={plan.recompute}"
    if plan.logit_chunk < min(failed.logit_chunk, plan.row_tokens):
        keys += f" trainer.num_logit_iterations={math.ceil(plan.row_tokens / plan.logit_chunk)}"
    return keys
