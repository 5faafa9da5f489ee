"""Scored rollouts for batches of prompts, and the choice of the groups that an update trains on."""

import contextlib
import dataclasses
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from collators.examples import UpdateBatch
from models.sampling.settings import Sampling
from trainers.rollouts import scoring
from trainers.rollouts.episodes import EpisodeSampler, Stage
from trainers.rollouts.keys import RolloutKeys
from trainers.rollouts.sampling import HELD_OUT_STEP, RolloutSampler, total_and_count
from trainers.rollouts.types import Reward, Rollout, Scores
from trainers.step.learner import add_sums
from trainers.updates import OfflineUpdates

_UNSCORED = "answers got None from every reward, or no verdict from a judge, so they teach nothing"


class Drawn(NamedTuple):
    """This is all that was sampled for one update."""

    batch: UpdateBatch
    rollout: Rollout
    scores: Scores
    is_trained: np.ndarray
    """For each group, this tells whether it belongs to the update."""
    scoring_seconds: float


class RolloutSource(NamedTuple):
    keys: RolloutKeys
    offline: OfflineUpdates
    tokenizer: Any
    sampling: Sampling
    rewards: Sequence[Reward]
    largest_reward: float
    stage: Stage | None

    def held_out(self, batch: UpdateBatch, steps_done: int) -> tuple[Rollout, Scores]:
        temperature = self.keys.temperature if self.keys.temperature_eval is None else self.keys.temperature_eval
        sampling = self.sampling._replace(n=self.keys.held_out_group_size, temperature=temperature)
        return self._scored(batch, sampling, HELD_OUT_STEP, steps_done)

    def for_update(self, batch: UpdateBatch, further: Iterator[UpdateBatch], step: int) -> Drawn:
        """Draw further batches while groups lack a signal. The first groups that have one take their places."""
        started, wanted, size = time.monotonic(), len(batch.beside), self.sampling.n
        rollout, scores = self._scored(batch, self.sampling, step, step - 1)
        for draw in range(1, 1 + self.keys.extra_batches):
            if batch.is_last or scoring.has_signal(scores.totals.reshape(-1, size)).sum() >= wanted:
                break
            extra = next(further)
            more, their_scores = self._scored(extra, self.sampling, step, step - 1, draw)
            rollout, scores = _joined(rollout, more), scoring.joined(scores, their_scores)
            batch = dataclasses.replace(
                extra,
                origins=batch.origins + extra.origins,
                notices=batch.notices + extra.notices,
                ends_epoch=batch.ends_epoch or extra.ends_epoch,
            )
        has_signal = scoring.has_signal(scores.totals.reshape(-1, size))
        is_trained = np.isin(np.arange(len(has_signal)), np.argsort(~has_signal, kind="stable")[:wanted])
        if self.keys.extra_batches:
            rollout = rollout._replace(sums=rollout.sums | {"sampling/prompts": total_and_count([len(has_signal)])})
        return Drawn(batch, rollout, scores, is_trained, time.monotonic() - started - rollout.seconds)

    def _scored(
        self, batch: UpdateBatch, sampling: Sampling, step: int, steps_done: int, draw: int = 0
    ) -> tuple[Rollout, Scores]:
        keys, offline = self.keys, self.offline
        state = SimpleNamespace(global_step=steps_done, max_steps=offline.total_steps or keys.max_steps)
        arguments = offline, batch, self.tokenizer, sampling, step, draw
        sampler = EpisodeSampler(*arguments, self.stage) if self.stage else RolloutSampler(*arguments)
        scorer = scoring.RolloutScorer(
            self.rewards, sampler.own, sampling.n, state, keys.reward_timeout, sampler.policy.on_progress
        )
        with contextlib.closing(sampler), contextlib.closing(scorer):
            rollout = sampler.sample(scorer.add_group)
            scores = scorer.finish(rollout.completions, self.largest_reward)
        batch.notices += Counter({_UNSCORED: int(np.isnan(scores.totals).sum())})
        return rollout, scores


def _joined(first: Rollout, second: Rollout) -> Rollout:
    sums = add_sums(first.sums, second.sums)
    for name in sums.keys() & {"sampling/steps", "sampling/waiting_s"}:  # These are an update's totals.
        sums[name] = total_and_count([sums[name][0]])
    return Rollout(first.completions + second.completions, first.group_size, sums, first.seconds + second.seconds)
