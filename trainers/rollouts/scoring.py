"""Scoring a rollout: its rewards, the advantages within each group, and the metrics and records of both."""

import contextlib
import functools
import math
import numbers
import sys
import time
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from horizonlm_base.errors import UserError, first_few
from horizonlm_base.watchdog import CallTimeout, call_within
from sharding import hosts
from trainers.rollouts.rewards import describe_error
from trainers.rollouts.sampling import sample_record, total_and_count
from trainers.rollouts.types import Completion, Reward, RewardContext, Rollout, Scores
from trainers.step.predictions import Sums

_STD_FLOOR = 1e-4
_ROWS_NAMED = 4
_SEARCH_SECONDS = 60.0  # The search for the row that a reward fails on ends after this long.


class _Failure(Exception):
    """`what` continues "The reward NAME …", and `index` is the completion at fault if that is known."""

    def __init__(self, what: str, index: int | None = None) -> None:
        self.what, self.index = what, index


class _Timeout(_Failure):
    pass


def score_rollout(
    rewards: Sequence[Reward],
    rollout: Rollout,
    trainer_state: SimpleNamespace,
    timeout: float | None,
    on_progress: Callable[[], None],
    largest: float,
) -> Scores:
    """Each host scores its share of the groups, and gets all scores. No weighted reward may exceed `largest`."""
    completions, size = rollout.completions, rollout.group_size
    groups = len(completions) // size
    first, last = (groups * host // hosts.count() * size for host in (hosts.index(), hosts.index() + 1))
    metrics: dict[str, list[float]] = {}
    extras: list[dict[str, Any]] = [{} for _ in completions[first:last]]

    def log_extra(column: str, values: Sequence[Any]) -> None:
        for extra, value in zip(extras, values, strict=True):
            extra[str(column)] = value if _is_json_scalar(value) else str(value)

    context = {
        "trainer_state": trainer_state,
        "log_metric": lambda name, value: metrics.setdefault(str(name), []).append(float(value)),
        "log_extra": log_extra,
    }
    with hosts.together("scoring"):
        local = {
            each.name: _score_on_host(each, completions[first:last], size, context, timeout, on_progress)
            for each in rewards
            if not each.is_collective
        }
    by_host = hosts.exchange("rewards", (local, metrics, extras))
    found = {name: [value for values, _, _ in by_host for value in values[name]] for name in local}
    found |= {each.name: _score_on_devices(each, completions, context) for each in rewards if each.is_collective}
    table = np.array([found[each.name] for each in rewards], np.float64)  # `None` becomes NaN.
    with np.errstate(over="ignore"):
        weighted = table * np.array([[each.weight] for each in rewards])
    for reward, index in np.argwhere(np.abs(weighted) > largest)[:1]:
        what = f"gave {weighted[reward, index]:.3g} with its weight, which would overflow (the most is {largest:g}),"
        raise hosts.SharedError(_message(rewards[reward], _Failure(what), [completions[index]]))
    totals, logged = np.nansum(weighted, axis=0), dict[str, np.ndarray]()
    for _, host_metrics, host_extras in by_host:
        for name, values in host_metrics.items():
            total, count = total_and_count(values)  # A host's mean counts once for each completion that it scored.
            logged[name] = logged.get(name, 0) + np.array([total, count]) * len(host_extras) / max(count, 1)
    return Scores(
        np.where(np.isnan(table).all(axis=0), np.nan, totals),
        {each.name: row for each, row in zip(rewards, table, strict=True)},
        logged,
        [extra for _, _, host_extras in by_host for extra in host_extras],
    )


def _score_on_devices(reward: Reward, completions: Sequence[Completion], context: RewardContext) -> list[float | None]:
    try:
        return _checked(reward.score(completions, context), len(completions)) if completions else []
    except _Failure as failure:
        raise hosts.SharedError(_message(reward, failure, [completions[failure.index or 0]])) from None
    except UserError as error:
        raise hosts.SharedError(str(error)) from error


def _score_on_host(
    reward: Reward,
    completions: Sequence[Completion],
    group_size: int,
    context: RewardContext,
    timeout: float | None,
    on_progress: Callable[[], None],
) -> list[float | None]:
    """Call a reward within its time limit. If it fails, stop the run with the row named."""

    def attempt(batch: Sequence[Completion], context: RewardContext, seconds: float | None) -> list[float | None]:
        on_progress()
        try:
            return _checked(call_within(seconds, functools.partial(reward.score, batch, context)), len(batch))
        except CallTimeout:
            raise _Timeout(f"did not return within {seconds:g} s (trainer.reward_timeout)") from None
        except _Failure:
            raise
        except UserError as error:
            raise _Failure(f"failed ({error})") from error
        except (Exception, SystemExit) as error:
            raise _Failure(f"raised {describe_error(error)}") from error

    def failing_group(failure: _Failure) -> Sequence[Completion]:
        """Call the reward on one group at a time to find the row at fault. Return all completions if none is found."""
        silent = context | dict.fromkeys(("log_metric", "log_extra"), lambda *_, **__: None)
        allowed, started = min(timeout or math.inf, _SEARCH_SECONDS), time.monotonic()
        for first in range(0, len(completions), group_size) if len(completions) > group_size else ():
            group, left = completions[first : first + group_size], max(allowed - (time.monotonic() - started), 0)
            try:
                attempt(group, silent, left)
            except _Timeout:  # A group that had most of the time is to blame. Otherwise the search was only slow.
                return group if isinstance(failure, _Timeout) and left > allowed / 2 else completions
            except _Failure:
                return group
        return completions

    try:
        return attempt(completions, context, timeout) if completions else []
    except _Failure as failure:
        suspects = failing_group(failure) if failure.index is None else [completions[failure.index]]
        raise UserError(_message(reward, failure, suspects)) from failure.__cause__


def _checked(result: object, count: int) -> list[float | None]:
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple):
        raise _Failure(f"returned {type(result).__name__}, and not a list of {count} numbers")
    if len(values) != count:
        raise _Failure(f"returned {len(values)} values for {count} answers")
    checked = []
    for index, value in enumerate(values):
        with contextlib.suppress(AttributeError, ValueError, RuntimeError):  # It may be a scalar of NumPy or PyTorch.
            value = value.item()
        is_finite = isinstance(value, numbers.Real) and abs(cast(float, value)) <= sys.float_info.max
        if value is not None and not is_finite:
            shown = "NaN" if isinstance(value, float) and math.isnan(value) else f"{value!r:.60}"
            raise _Failure(f"returned {shown}, which is neither a finite number nor None,", index)
        checked.append(None if value is None else float(value))
    return checked


def _message(reward: Reward, failure: _Failure, suspects: Sequence[Completion]) -> str:
    origins = list(dict.fromkeys(each.prompt.origin for each in suspects))
    rows = first_few(origins, _ROWS_NAMED)
    place = f"for {rows}" if len(origins) == 1 else f"for these rows together: {rows}"
    return f"The reward {reward.name} {failure.what} {place}. Correct it, and the same command goes on."


def _is_json_scalar(value: object) -> bool:
    return value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))


def group_advantages(rewards: np.ndarray, scale: str) -> np.ndarray:
    """Centre and scale `[prompts, group size]` rewards. A NaN is left out of the statistics, and its advantage is 0."""
    scored = np.ma.masked_invalid(rewards)
    centred = (scored - scored.mean(axis=1, keepdims=True)) * _rewards_differ(rewards)[:, None]
    if scale != "none":
        deviation = scored.std(axis=1, ddof=1, keepdims=True) if scale == "group" else scored.std(ddof=1)
        centred = centred / (deviation + _STD_FLOOR)
    return np.ma.filled(centred, 0.0)


def _rewards_differ(rewards: np.ndarray) -> np.ndarray:
    # The centred rewards cannot tell this, since the mean of equal numbers may round to another number.
    return np.fmax.reduce(rewards, axis=1) > np.fmin.reduce(rewards, axis=1)


def reward_sums(scores: Scores, group_size: int) -> Sums:
    """Return the metrics of a rollout's rewards, each as a total and a count."""
    sums = {"reward": total_and_count(scores.totals)}
    if group_size > 1:
        by_group = scores.totals.reshape(-1, group_size)
        sums["reward_std"] = total_and_count(np.ma.masked_invalid(by_group).std(axis=1, ddof=1).filled(np.nan))
        sums["frac_reward_zero_std"] = total_and_count(~_rewards_differ(by_group))
    sums |= {f"rewards/{name}/mean": total_and_count(values) for name, values in scores.by_reward.items()}
    return sums | {f"logged/{name}": pair for name, pair in scores.metrics.items()}


def best_and_worst_records(rollout: Rollout, scores: Scores, advantages: np.ndarray) -> list[dict[str, Any]]:
    """Pick the lines for `samples.jsonl`: the best and the worst completion of the first group whose rewards differ."""
    if not rollout.completions:
        return []
    first = int(advantages.astype(bool).argmax()) // rollout.group_size * rollout.group_size
    group = advantages[first : first + rollout.group_size]
    picked = dict.fromkeys((first + group.argmax(), first + group.argmin()))
    return [sample_record(rollout.completions[index]) | {"reward": _or_none(scores.totals[index])} for index in picked]


def rollout_records(rollout: Rollout, scores: Scores, advantages: np.ndarray) -> list[dict[str, Any]]:
    """Return a line of `rollouts.jsonl` for every completion."""
    return [
        {
            "origin": completion.prompt.origin,
            "prompt": completion.prompt.content,
            "completion": completion.text,
            "reward": _or_none(scores.totals[index]),
            "rewards": {name: _or_none(values[index]) for name, values in scores.by_reward.items()},
            "advantage": float(advantages[index]),
            "truncated": completion.is_truncated,
            "prompt_ids": completion.prompt.tokens,
            "completion_ids": completion.tokens,
            "log_probs": completion.log_probs,
        }
        | ({"logged": scores.extras[index]} if scores.extras[index] else {})
        for index, completion in enumerate(rollout.completions)
    ]


def _or_none(reward: float) -> float | None:
    return None if np.isnan(reward) else float(reward)
