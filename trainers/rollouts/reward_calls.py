"""The calls of rewards that are under way on a host: their time limits, their results and what they log."""

import contextlib
import functools
import inspect
import math
import numbers
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, cast

from horizonlm_base.threads import in_background
from horizonlm_base.watchdog import CallTimeout, call_within
from trainers.rollouts.calls import RewardFailure
from trainers.rollouts.types import Completion, Reward


class Timeout(RewardFailure):
    def __init__(self, seconds: float | None) -> None:
        super().__init__(f"did not return within {seconds:g} s (trainer.reward_timeout)")


@dataclass
class Call:
    """One call of a reward, with what it has returned and logged."""

    reward: Reward
    completions: Sequence[Completion]
    extras: list[dict[str, Any]]
    metrics: list[tuple[str, float]] = field(default_factory=list)
    values: list[float | None] = field(default_factory=list)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.append((str(name), float(value)))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        for extra, value in zip(self.extras, values, strict=True):
            extra[str(column)] = value if _is_json_scalar(value) else str(value)


class CallFailed(Exception):
    def __init__(self, call: Call, failure: RewardFailure) -> None:
        self.call, self.failure = call, failure


class RewardCalls:
    """Each call may take `seconds`. `start` and `wait` raise `CallFailed` at the first that fails."""

    def __init__(self, trainer_state: SimpleNamespace, seconds: float | None, on_progress: Callable[[], None]) -> None:
        self._state, self._seconds, self._on_progress = trainer_state, seconds, on_progress
        self._running: dict[futures.Future, tuple[Call, float]] = {}

    def start(self, rewards: Sequence[Reward], completions: Sequence[Completion]) -> list[Call]:
        """Start the concurrent rewards, and call the others in turn while those run.

        A blocking function stays in this thread, as libraries such as math-verify set signal handlers.
        """
        calls = [Call(reward, completions, [{} for _ in completions]) for reward in rewards]
        for call in sorted(calls, key=lambda each: not each.reward.is_concurrent):
            self._on_progress()
            started = time.monotonic()
            context = {"trainer_state": self._state, "log_metric": call.log_metric, "log_extra": call.log_extra}
            with self._blaming(call):
                result = call_within(self._seconds, functools.partial(call.reward.score, completions, context))
                if inspect.iscoroutine(result):
                    self._running[in_background(result)] = call, started
                else:
                    call.values = checked_rewards(result, len(completions))
            self._collect_finished()
        return calls

    def wait(self) -> None:
        self._collect_finished()
        while self._running:
            # The first to start is the first to run out of time.
            call, started = min(self._running.values(), key=lambda each: each[0].reward.is_judge)
            is_timed = self._seconds is not None and not call.reward.is_judge
            left = max(started + cast(float, self._seconds) - time.monotonic(), 0) if is_timed else None
            with self._blaming(call):
                call_within(left, functools.partial(futures.wait, list(self._running), None, futures.FIRST_COMPLETED))
            self._collect_finished()

    def cancel(self) -> None:
        for future in self._running:
            future.cancel()

    def _collect_finished(self) -> None:
        for future in [each for each in self._running if each.done()]:
            call, _ = self._running.pop(future)
            with self._blaming(call):
                call.values = checked_rewards(future.result(), len(call.completions))
            self._on_progress()

    @contextlib.contextmanager
    def _blaming(self, call: Call) -> Iterator[None]:
        """Turn whatever the block raises into a failure of this call."""
        try:
            yield
        except CallTimeout:
            raise CallFailed(call, Timeout(self._seconds)) from None
        except RewardFailure as failure:
            raise CallFailed(call, failure) from failure.__cause__
        except Exception as error:
            raise CallFailed(call, RewardFailure.of(error)) from error


def checked_rewards(result: object, count: int) -> list[float | None]:
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple):
        raise RewardFailure(f"returned {type(result).__name__}, and not a list of {count} numbers")
    if len(values) != count:
        raise RewardFailure(f"returned {len(values)} values for {count} answers")
    checked = []
    for index, value in enumerate(values):
        with contextlib.suppress(AttributeError, ValueError, RuntimeError):  # It may be a scalar of NumPy or PyTorch.
            value = value.item()
        is_finite = isinstance(value, numbers.Real) and abs(cast(float, value)) <= sys.float_info.max
        if value is not None and not is_finite:
            shown = "NaN" if isinstance(value, float) and math.isnan(value) else f"{value!r:.60}"
            raise RewardFailure(f"returned {shown}, which is neither a finite number nor None,", index)
        checked.append(None if value is None else float(value))
    return checked


def _is_json_scalar(value: object) -> bool:
    return value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
