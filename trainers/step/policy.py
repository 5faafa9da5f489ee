"""Sampling from the weights being trained, on the run's mesh and in the memory that is free between updates."""

import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple, Self

import numpy as np

from horizonlm_base.activity import doing
from horizonlm_base.threads import Inbox
from collators.packing import Demand
from models.sampling.drawing import Filters
from models.sampling.engine import Engine, EngineSpec
from models.sampling.scheduler import Counts, Request
from models.sampling.settings import Sampling
from trainers.step.learner import Scorer
from trainers.step.out_of_memory import OutOfMemory, explaining_out_of_memory

_ADVICE = "Lower trainer.sampling_slots or data.collator.max_completion_length, or use more devices."

Play = Callable[[Engine, Sequence[Request]], Iterator[list[Request] | None]]
"""This drives an engine. It yields the requests that have just finished, or `None` if it has only waited."""


class SamplingOutOfMemory(OutOfMemory):
    """A smaller engine would help, and a smaller micro-batch would not."""


class Answering(NamedTuple):
    """The most that is asked of the sampler at once."""

    prompts: int
    prompt_tokens: int
    sampling: Sampling
    slots: int | None = None
    """The user has limited a device to this many answers at a time."""
    depends_on_time: bool = False
    """Turns wait for tools, so which of them share a batch differs from run to run."""
    prompt_growth: int = 0
    """A prompt may gain this many tokens after the data was measured."""

    def demand(self, of_prompts: Demand, longest_example: int) -> Demand:
        """Estimates the examples to be packed, assuming answers of half their greatest length."""
        groups = np.array(of_prompts.lengths) + self.sampling.n * self.sampling.max_tokens // 2
        cuts = math.ceil(groups.max() / longest_example)
        parts = [fmean(of_prompts.lengths), *[self.sampling.max_tokens / 2] * math.ceil(self.sampling.n / cuts)]
        return Demand(np.ceil(groups / cuts).astype(int).tolist(), of_prompts.examples * cuts, parts)


@dataclass(frozen=True)
class Policy:
    """Samples answers from the very weights that the next update trains."""

    engine: EngineSpec
    scorer: Scorer
    on_progress: Callable[[], None] = lambda: None

    def with_filters(self, filters: Filters) -> Self:
        return replace(self, engine=replace(self.engine, filters=filters))

    def sample(
        self, requests: Sequence[Request], play: Play, on_end: Callable[[Request], None], inbox: Inbox
    ) -> Counts:
        """Every host gives the same requests, and gets all answers. `on_end` may make no collective.

        The engine has a thread of its own, so the devices go on while the caller's runs `on_end` and serves `inbox`.
        """
        is_abandoned = threading.Event()

        def report(request: Request) -> None:
            if not is_abandoned.is_set():  # The inbox may be served again.
                on_end(request)

        def run() -> Counts:
            params = self.scorer.compute_params()
            engine = Engine(self.engine, params, functools.partial(self.scorer.images, params))
            for finished in play(engine, requests):
                if is_abandoned.is_set():
                    break
                if finished is not None:
                    self.on_progress()
                    sampling.done += len(finished)
                    for request in finished:
                        inbox.post(functools.partial(report, request))
            return engine.scheduler.counts

        with (
            explaining_out_of_memory("sampling", _ADVICE, SamplingOutOfMemory),
            doing("sampling", "answers", len(requests), has_bar=True) as sampling,
            ThreadPoolExecutor(1) as thread,
        ):
            try:
                return inbox.serve_until(thread.submit(run))
            finally:
                is_abandoned.set()
