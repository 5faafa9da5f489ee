"""Scoring answers with all of a run's rewards. One that fails stops the run, with the row named."""

import contextlib
import functools
import math
import numbers
import sys
import time
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import numpy as np

from horizonlm_base.errors import UserError, first_few
from horizonlm_base.watchdog import TimeIsUp, call_within
from sharding import hosts
from trainers.rollouts.answers import Answer, mean_of
from trainers.rollouts.own_rewards import describe_error

_ROWS_NAMED = 4
_LONGEST_SEARCH = 60.0


class Reward(NamedTuple):
    name: str
    weight: float
    score: Callable[[Sequence[Answer], dict[str, Any]], Any]
    """From answers, and TRL's `trainer_state`, `log_metric` and `log_extra`, to a number or `None` for each."""
    is_collective: bool = False
    """It runs on the devices, so every host gives it all answers."""


class Scores(NamedTuple):
    totals: np.ndarray
    """`[answers]`: the weighted sum of those that apply, and NaN where none does."""
    by_reward: dict[str, np.ndarray]
    metrics: dict[str, np.ndarray]
    """What the functions have logged, as a total and a count in which each answer weighs the same."""
    extras: list[dict[str, Any]]
    """What they have logged for each answer."""


class _Failure(Exception):
    def __init__(self, what: str, answer: int | None = None) -> None:
        self.what, self.answer = what, answer


class _Timeout(_Failure):
    pass


def score_answers(
    rewards: Sequence[Reward],
    answers: Sequence[Answer],
    group: int,
    state: SimpleNamespace,
    timeout: float | None,
    on_progress: Callable[[], None],
    largest: float,
) -> Scores:
    """Each host scores its share of the groups, and gets the scores of all. No weighted reward may pass `largest`."""
    first, last = (len(answers) // group * host // hosts.count() * group for host in (hosts.index(), hosts.index() + 1))
    metrics: dict[str, list[float]] = {}
    extras: list[dict[str, Any]] = [{} for _ in answers[first:last]]

    def log_extra(column: str, values: Sequence[Any]) -> None:
        for extra, value in zip(extras, values, strict=True):
            extra[str(column)] = value if _is_plain(value) else str(value)

    context = {
        "trainer_state": state,
        "log_metric": lambda name, value: metrics.setdefault(str(name), []).append(float(value)),
        "log_extra": log_extra,
    }
    with hosts.together("scoring"):
        own = {
            each.name: _score(each, answers[first:last], group, context, timeout, on_progress)
            for each in rewards
            if not each.is_collective
        }
    shares: list[Any] = hosts.exchange("rewards", (own, metrics, extras))
    found = {name: [value for share in shares for value in share[0][name]] for name in own}
    for each in (each for each in rewards if each.is_collective):
        try:
            found[each.name] = _checked(each.score(answers, context), len(answers)) if answers else []
        except _Failure as failure:
            raise hosts.SharedError(_message(each, failure, [answers[failure.answer or 0]])) from None
        except UserError as error:
            raise hosts.SharedError(str(error)) from error
    table = np.array([found[each.name] for each in rewards], np.float64)  # `None` becomes NaN
    with np.errstate(over="ignore"):
        weighted = table * np.array([[each.weight] for each in rewards])
    for reward, answer in np.argwhere(np.abs(weighted) > largest)[:1]:
        what = f"gave {weighted[reward, answer]:.3g} with its weight, which would overflow (the most is {largest:g}),"
        raise hosts.SharedError(_message(rewards[reward], _Failure(what), [answers[answer]]))
    totals, logged = np.nansum(weighted, axis=0), dict[str, np.ndarray]()
    for _, own_metrics, of_each_answer in shares:
        for name, values in own_metrics.items():
            total, count = mean_of(values)
            logged[name] = logged.get(name, 0) + np.array([total, count]) * len(of_each_answer) / max(count, 1)
    return Scores(
        np.where(np.isnan(table).all(axis=0), np.nan, totals),
        {each.name: row for each, row in zip(rewards, table, strict=True)},
        logged,
        [extra for share in shares for extra in share[2]],
    )


def _score(
    reward: Reward,
    answers: Sequence[Answer],
    group: int,
    context: dict[str, Any],
    timeout: float | None,
    on_progress: Callable[[], None],
) -> list[float | None]:
    def attempt(answers: Sequence[Answer], context: dict[str, Any], seconds: float | None) -> list[float | None]:
        on_progress()
        try:
            return _checked(call_within(seconds, functools.partial(reward.score, answers, context)), len(answers))
        except TimeIsUp:
            raise _Timeout(f"did not return within {seconds:g} s (trainer.reward_timeout)") from None
        except _Failure:
            raise
        except UserError as error:
            raise _Failure(f"failed ({error})") from error
        except (Exception, SystemExit) as error:
            raise _Failure(f"raised {describe_error(error)}") from error

    def narrowed_down(failure: _Failure) -> Sequence[Answer]:
        """The function saw all rows at once. Given one at a time, it shows which it fails on."""
        silent = context | dict.fromkeys(("log_metric", "log_extra"), lambda *_, **__: None)
        allowed, started = min(timeout or math.inf, _LONGEST_SEARCH), time.monotonic()
        for first in range(0, len(answers), group) if len(answers) > group else ():
            left = max(allowed - (time.monotonic() - started), 0)
            try:
                attempt(answers[first : first + group], silent, left)
            except _Timeout:  # a group that had most of the time is to blame, and otherwise the search was slow
                is_to_blame = isinstance(failure, _Timeout) and left > allowed / 2
                return answers[first : first + group] if is_to_blame else answers
            except _Failure:
                return answers[first : first + group]
        return answers

    try:
        return attempt(answers, context, timeout) if answers else []
    except _Failure as failure:
        suspects = narrowed_down(failure) if failure.answer is None else [answers[failure.answer]]
        raise UserError(_message(reward, failure, suspects)) from failure.__cause__


def _checked(result: Any, count: int) -> list[float | None]:
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple):
        raise _Failure(f"returned {type(result).__name__}, and not a list of {count} numbers")
    if len(values) != count:
        raise _Failure(f"returned {len(values)} values for {count} answers")
    checked = []
    for index, value in enumerate(values):
        with contextlib.suppress(AttributeError, ValueError, RuntimeError):  # a scalar of NumPy's or PyTorch's
            value = value.item()
        if value is not None and not (
            isinstance(value, numbers.Real) and abs(cast(float, value)) <= sys.float_info.max
        ):
            shown = "NaN" if isinstance(value, float) and math.isnan(value) else f"{value!r:.60}"
            raise _Failure(f"returned {shown}, which is neither a finite number nor None,", index)
        checked.append(None if value is None else float(value))
    return checked


def _message(reward: Reward, failure: _Failure, suspects: Sequence[Answer]) -> str:
    origins = list(dict.fromkeys(answer.prompt.origin for answer in suspects))
    rows = first_few(origins, _ROWS_NAMED)
    place = f"for {rows}" if len(origins) == 1 else f"for these rows together: {rows}"
    return f"The reward {reward.name} {failure.what} {place}. Correct it, and the same command goes on."


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
