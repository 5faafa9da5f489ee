"""Scoring a rollout: its rewards, the advantages within each group, and the metrics and records of both."""

import math
import time
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from horizonlm_base.errors import UserError, first_few
from sharding import hosts
from trainers.episodes.calling import MAIN_THREAD_ADVICE, needs_main_thread
from trainers.rollouts.calls import RewardFailure, Unreachable
from trainers.rollouts.reward_calls import Call, CallFailed, RewardCalls, Timeout, checked_rewards
from trainers.rollouts.sampling import sample_record, total_and_count
from trainers.rollouts.types import Completion, Reward, Rollout, Scores
from trainers.step.learner import add_sums
from trainers.step.predictions import Sums

_STD_FLOOR = 1e-4
_ROWS_NAMED = 4
_SEARCH_SECONDS = 60.0  # The search for the row that a reward fails on ends after this long.


class RolloutScorer:
    """Each host scores its `own` groups, and gets all scores.

    A reward that judges each group by itself starts on it at once. The others get all of a host's groups at the end.
    """

    def __init__(
        self,
        rewards: Sequence[Reward],
        own: range,
        group_size: int,
        trainer_state: SimpleNamespace,
        timeout: float | None,
        on_progress: Callable[[], None],
    ) -> None:
        self._rewards, self._size, self._state = rewards, group_size, trainer_state
        self._timeout, self._on_progress = timeout, on_progress
        self._own = own
        self._calls, self._by_group = RewardCalls(trainer_state, timeout, on_progress), dict[int, list[Call]]()
        self._failed: CallFailed | None = None

    def add_group(self, index: int, completions: Sequence[Completion]) -> None:
        if index not in self._own or self._failed:
            return
        try:
            self._by_group[index] = self._calls.start([each for each in self._rewards if each.is_by_group], completions)
        except CallFailed as failed:
            self._failed = failed
        if hosts.count() == 1:  # Other hosts would be left waiting in the sampler's collectives.
            self._raise_failure()

    def finish(self, completions: Sequence[Completion], largest: float) -> Scores:
        """No weighted reward may exceed `largest`."""
        with hosts.together("scoring"):
            own = self._finish_on_host(completions[self._own.start * self._size : self._own.stop * self._size])
        by_host, rewards = hosts.exchange("rewards", own), self._rewards
        found = {name: [value for values, _, _ in by_host for value in values[name]] for name in own[0]}
        found |= {each.name: _score_on_devices(each, completions) for each in rewards if each.is_collective}
        table = np.array([found[each.name] for each in rewards], np.float64)  # `None` becomes NaN.
        with np.errstate(over="ignore"):
            weighted = table * np.array([[each.weight] for each in rewards])
        for reward, index in np.argwhere(np.abs(weighted) > largest)[:1]:
            what = (
                f"gave {weighted[reward, index]:.3g} with its weight, which would overflow (the most is {largest:g}),"
            )
            raise hosts.SharedError(_message(rewards[reward], RewardFailure(what), [completions[index]]))
        totals, logged = np.nansum(weighted, axis=0), dict[str, np.ndarray]()
        for _, host_metrics, host_extras in by_host:
            for name, values in host_metrics.items():
                total, count = total_and_count(values)  # A host's mean counts once for each completion that it scored.
                logged[name] = logged.get(name, 0) + np.array([total, count]) * len(host_extras) / max(count, 1)
        is_lost = np.isnan(table[[each.is_judge and bool(each.weight) for each in rewards]]).any(axis=0)
        return Scores(
            np.where(np.isnan(table).all(axis=0) | is_lost, np.nan, totals),
            {each.name: row for each, row in zip(rewards, table, strict=True)},
            logged,
            [extra for _, _, host_extras in by_host for extra in host_extras],
        )

    def close(self) -> None:
        self._calls.cancel()

    def _finish_on_host(self, completions: Sequence[Completion]) -> tuple[dict[str, list], dict[str, list], list[dict]]:
        """Return each reward's values, the logged metrics, and what was logged for each completion."""
        rewards, late = [each for each in self._rewards if not each.is_collective], list[Call]()
        try:
            if completions and not self._failed:
                late = self._calls.start([each for each in rewards if not each.is_by_group], completions)
                self._calls.wait()
        except CallFailed as failed:
            self._failed = failed
        self._raise_failure()
        values: dict[str, list] = {each.name: [] for each in rewards}
        metrics, extras = dict[str, list](), [dict[str, Any]() for _ in completions]
        for group, calls in (*sorted(self._by_group.items()), (self._own.start, late)):
            for call in calls:
                values[call.reward.name] += call.values
                for name, value in call.metrics:
                    metrics.setdefault(name, []).append(value)
                for index, extra in enumerate(call.extras, (group - self._own.start) * self._size):
                    extras[index] |= extra
        return values, metrics, extras

    def _raise_failure(self) -> None:
        """If a call has failed, stop the run with the row named."""
        if self._failed is None:
            return
        self.close()
        call, failure, cause = self._failed.call, self._failed.failure, self._failed.__cause__
        if isinstance(failure, Unreachable):
            advice = "Once it can reach its service, the same command goes on."
            raise UserError(f"The reward {call.reward.name} {failure.what}. {advice}") from cause
        suspects = self._failing_group(call, failure) if failure.index is None else [call.completions[failure.index]]
        raise UserError(_message(call.reward, failure, suspects)) from cause

    def _failing_group(self, call: Call, failure: RewardFailure) -> Sequence[Completion]:
        """Call the reward on one group at a time to find the row at fault. Return all completions if none is found."""
        completions, size = call.completions, self._size
        allowed, started = min(self._timeout or math.inf, _SEARCH_SECONDS), time.monotonic()
        for first in range(0, len(completions), size) if len(completions) > size else ():
            group, left = completions[first : first + size], max(allowed - (time.monotonic() - started), 0)
            again = RewardCalls(self._state, left, self._on_progress)
            try:
                again.start([call.reward], group)
                again.wait()
            except CallFailed as failed:
                if not isinstance(failed.failure, Timeout):
                    return group
                # A group that had most of the time is to blame. Otherwise the search was only slow.
                return group if isinstance(failure, Timeout) and left > allowed / 2 else completions
            finally:
                again.cancel()
        return completions


def _score_on_devices(reward: Reward, completions: Sequence[Completion]) -> list[float | None]:
    try:
        return checked_rewards(reward.score(completions, {}), len(completions)) if completions else []
    except RewardFailure as failure:
        raise hosts.SharedError(_message(reward, failure, [completions[failure.index or 0]])) from None
    except UserError as error:
        raise hosts.SharedError(str(error)) from error


def _message(reward: Reward, failure: RewardFailure, suspects: Sequence[Completion]) -> str:
    origins = list(dict.fromkeys(each.prompt.origin for each in suspects))
    rows = first_few(origins, _ROWS_NAMED)
    place = f"for {rows}" if len(origins) == 1 else f"for these rows together: {rows}"
    uses_environment = suspects[0].environment is not None and needs_main_thread(failure)
    advice = MAIN_THREAD_ADVICE if uses_environment else "Correct it, and the same command goes on."
    return f"The reward {reward.name} {failure.what} {place}. {advice}"


def group_advantages(rewards: np.ndarray, scale: str) -> np.ndarray:
    """Centre and scale `[prompts, group size]` rewards. A NaN is left out of the statistics, and its advantage is 0."""
    scored = np.ma.masked_invalid(rewards)
    centred = (scored - scored.mean(axis=1, keepdims=True)) * has_signal(rewards)[:, None]
    if scale != "none":
        deviation = scored.std(axis=1, ddof=1, keepdims=True) if scale == "group" else scored.std(ddof=1)
        centred = centred / (deviation + _STD_FLOOR)
    return np.ma.filled(centred, 0.0)


def has_signal(rewards: np.ndarray) -> np.ndarray:
    """Tell for each group whether its rewards differ."""
    # The centred rewards cannot tell this, since the mean of equal numbers may round to another number.
    return np.fmax.reduce(rewards, axis=1) > np.fmin.reduce(rewards, axis=1)


def reward_sums(scores: Scores, group_size: int) -> Sums:
    """Return the metrics of a rollout's rewards, each as a total and a count."""
    sums = {"reward": total_and_count(scores.totals)}
    if group_size > 1:
        by_group = scores.totals.reshape(-1, group_size)
        sums["reward_std"] = total_and_count(np.ma.masked_invalid(by_group).std(axis=1, ddof=1).filled(np.nan))
        sums["frac_reward_zero_std"] = total_and_count(~has_signal(by_group))
    sums |= {f"rewards/{name}/mean": total_and_count(values) for name, values in scores.by_reward.items()}
    return sums | {f"logged/{name}": pair for name, pair in scores.metrics.items()}


def pass_sums(scores: Scores, group_size: int, ks: Sequence[int], threshold: float) -> Sums:
    """Estimate pass@k without bias (Chen et al., 2021), from the groups that have at least k scored answers."""
    by_group = scores.totals.reshape(-1, group_size)
    counts = list(
        zip(np.isfinite(by_group).sum(axis=1).tolist(), (by_group < threshold).sum(axis=1).tolist(), strict=True)
    )
    return {
        f"pass@{k}": total_and_count([1 - math.comb(failed, k) / math.comb(n, k) for n, failed in counts if n >= k])
        for k in ks
    }


def joined(first: Scores, second: Scores) -> Scores:
    by_reward = {name: np.append(values, second.by_reward[name]) for name, values in first.by_reward.items()}
    totals, metrics = np.append(first.totals, second.totals), add_sums(first.metrics, second.metrics)
    return Scores(totals, by_reward, metrics, first.extras + second.extras)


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
        | (
            {"completion_mask": completion.mask, "messages": completion.transcript.messages}
            if completion.transcript
            else {}
        )
        | ({"logged": scores.extras[index]} if scores.extras[index] else {})
        for index, completion in enumerate(rollout.completions)
    ]


def _or_none(reward: float) -> float | None:
    return None if np.isnan(reward) else float(reward)
