"""Sampling from the weights being trained, on the run's mesh and in the memory that is free between updates."""

import math
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np

from horizonlm_base.activity import doing
from collators.packing import Demand
from models.sampling.engine import Engine, EngineSpec
from models.sampling.scheduler import Counts, Request
from models.sampling.settings import Sampling
from trainers.step.learner import Scorer
from trainers.step.out_of_memory import OutOfMemory, explaining_out_of_memory

_ADVICE = "Lower trainer.sampling_slots or data.collator.max_completion_length, or use more devices."


class SamplingOutOfMemory(OutOfMemory):
    """A smaller engine would help, and a smaller micro-batch would not."""


class Answering(NamedTuple):
    """The most that is asked of the sampler at once."""

    prompts: int
    prompt_tokens: int
    sampling: Sampling
    slots: int | None = None
    """The user has limited a device to this many answers at a time."""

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

    def sample(self, requests: Sequence[Request], on_end: Callable[[Request], None]) -> Counts:
        """Every host gives the same requests, and gets all answers. `on_end` may make no collective.

        The engine has a thread of its own, so the devices go on while `on_end` runs in the caller's.
        """
        ended, is_abandoned = queue.SimpleQueue[Request | None](), threading.Event()

        def run() -> Counts:
            try:
                engine = Engine(self.engine, self.scorer.compute_params())
                for advanced in engine.run(requests):
                    for request in (each for each in advanced if each.has_ended):
                        ended.put(request)
                        sampling.done += 1
                    self.on_progress()
                    if is_abandoned.is_set():
                        break
                return engine.scheduler.counts
            finally:
                ended.put(None)

        with (
            explaining_out_of_memory("sampling", _ADVICE, SamplingOutOfMemory),
            doing("sampling", "answers", len(requests), has_bar=True) as sampling,
            ThreadPoolExecutor(1) as thread,
        ):
            try:
                counts = thread.submit(run)
                for request in iter(ended.get, None):
                    on_end(request)
                return counts.result()
            finally:
                is_abandoned.set()
