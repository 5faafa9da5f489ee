"""The learning rate of each update."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from horizonlm_base.errors import UserError
from configs.schema import GroupConfig, RunConfig


class Schedule(NamedTuple):
    """Warm up, hold, decay. It is evaluated on the host, so the rate is exact and changing it compiles nothing."""

    peak: float
    warmup: int
    stable: int | None
    """`None` holds the peak for ever."""
    decay: int
    final: float
    initial: float = 0.0
    is_linear: bool = False
    """The decay's shape, which is otherwise a cosine."""

    def __call__(self, updates_done: int) -> float:
        if updates_done < self.warmup:
            return self.initial + (self.peak - self.initial) * updates_done / self.warmup
        if self.stable is None or (decayed := updates_done - self.warmup - self.stable) < 0:
            return self.peak
        if decayed >= self.decay:
            return self.final
        left = 1 - decayed / self.decay if self.is_linear else (1 + math.cos(math.pi * decayed / self.decay)) / 2
        return self.final + (self.peak - self.final) * left


def resolve_schedule(name: str, group: GroupConfig, total_steps: int | None) -> Schedule:
    def run_length() -> int:
        if total_steps is None:
            raise UserError(
                f"The schedule of trainer.groups.{name} depends on the run's length, which is unknown for a stream. "
                "Set trainer.max_steps, or give the stream's length in data.num_rows."
            )
        return total_steps

    def updates(length: float) -> int:
        # Rounded first, or 0.07 * 100 would count as more than 7.
        return math.ceil(round(length * run_length(), 9)) if 0 < length < 1 else int(length)

    def rest_of_run(taken: int) -> int:
        return max(0, run_length() - taken - group.floor_steps)

    warmup, stable, decay = updates(group.warmup_steps), group.stable_steps, updates(group.decay_steps or 0)
    if group.initial_lr is None and 0 < group.warmup_steps < 1:
        warmup = min(warmup, run_length() - 1)  # so that even the shortest run reaches its rate
    final = group.lr * group.min_lr_ratio if group.final_lr is None else group.final_lr
    if group.schedule in ("cosine", "linear"):
        stable, decay = 0, decay or rest_of_run(warmup)
    elif stable is None and decay:
        stable = rest_of_run(warmup + decay)
    elif stable is not None and group.decay_steps is None and not final:
        decay = rest_of_run(warmup + stable)
    initial = group.initial_lr if group.initial_lr is not None else group.lr / (warmup + 1) if warmup else 0.0
    return Schedule(group.lr, warmup, stable, decay, final, initial, group.schedule == "linear")


def refuse_idle_updates(
    config: RunConfig, schedules: Mapping[str, Schedule], done: int, through: int, error: type[UserError] = UserError
) -> None:
    """The updates after `done` and up to `through` must have a rate, unless the user has asked for 0."""
    for name, schedule in schedules.items():
        group, key = config.trainer.groups[name], f"trainer.groups.{name}"
        is_asked = not group.lr or group.final_lr == 0 or f"{key}.decay_steps" in config.provenance.in_command
        if schedule.stable is None or schedule.final or is_asked:
            continue
        end = schedule.warmup + schedule.stable + schedule.decay
        if through > max(done, end + group.floor_steps):
            raise error(
                f"The rate of {key} is 0 from update {end + 1:,} on, so the run would learn nothing there. Let the "
                f"decay fill the run with {key}.decay_steps=null, end the run with trainer.max_steps={end}, or confirm "
                f"the rate with {key}.final_lr=0."
                + " A stored run takes another schedule with trainer.checkpoint.accept_changes=true."
                * bool(done)
            )
