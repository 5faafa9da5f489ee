"""Inference with weights that are already on their devices: scoring continuations, and generating answers."""

import dataclasses
import functools
import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from horizonlm_base.activity import counted, doing
from horizonlm_base.errors import UserError
from horizonlm_base.pictures import Picture
from collators.examples import Example
from collators.packing import Demand, pack
from collators.prompts import group_examples
from models.architecture import Architecture
from models.decoder import Params
from models.sampling.drawing import random_keys, require_finite
from models.sampling.engine import Engine, EngineSpec, rounded_up
from models.sampling.scheduler import BURST, Request
from models.sampling.settings import Sampling
from sharding import hosts
from sharding.mesh import count_rows
from trainers.step.engine_sizing import fit_engine
from trainers.step.image_encoder import ImageEncoder
from trainers.step.kernel_choice import KernelChoice, SamplingKernels
from trainers.step.layout import ModelLayout
from trainers.step.learner import Scorer
from trainers.step.out_of_memory import explaining_out_of_memory
from trainers.step.planning import DoesNotFit, PlanRequest, compile_run, describe_memory, memory_budget
from trainers.step.policy import Answering
from trainers.step.predictions import Predictions, Sums
from trainers.step.programs import ForwardPrograms
from trainers.step.state import TrainState
from trainers.updates import host_rows

Tokens = Sequence[int]
Pictures = Sequence[Sequence[Picture]]
"""These are each prompt's images."""
IsWhole = Callable[[list[int]], bool]
SHOWN_BURST = 4
"""An answer that is being read appears this many tokens at a time."""
_NUMBER = "number"
_PAIRS_AT_A_TIME = 2**14
_SHORTEST_LANE = 128
_NO_RUN = PlanRequest(_SHORTEST_LANE)
_SHORTER_TEXTS = (
    "Use more devices or shorter texts. For tasks, --context-length or trainer.tasks.context_length sets a limit."
)
FEWER_ANSWERS = "Ask for shorter answers, or for fewer at a time with --batch-size or trainer.sampling_slots."


class Likelihood(NamedTuple):
    log_prob: float
    is_greedy: bool
    """It is true if every token of the continuation is the likeliest one."""


@dataclass
class InferenceModel:
    """Every host makes the same calls, and gets the same results. The weights are only read."""

    layout: ModelLayout
    weights: Callable[[], Params]
    stop_ids: Collection[int]
    request: PlanRequest = _NO_RUN
    """Within a run, this carries the attention back end that its config asks for."""
    slots: int | None = None
    """A device decodes at most this many answers at once."""
    on_progress: Callable[[], None] = lambda: None
    images: ImageEncoder | None = None
    """It encodes the prompts' images. Give a scorer's, and those that it has seen are not encoded again."""
    _programs: dict[tuple[int, int], ForwardPrograms] = field(default_factory=dict)
    _engines: dict[Answering, EngineSpec] = field(default_factory=dict)
    _kernels: SamplingKernels | None = None

    @explaining_out_of_memory("scoring", _SHORTER_TEXTS)
    def likelihoods(self, pairs: Sequence[tuple[Tokens, Tokens]]) -> list[Likelihood]:
        """Score each `(context, continuation)`. Continuations of the same context share its computation."""
        order = sorted(range(len(pairs)), key=lambda index: tuple(pairs[index][0]))
        sums = np.zeros((len(pairs), 2))
        for first in counted(range(0, len(order), _PAIRS_AT_A_TIME), f"scoring {len(pairs):,} texts", "parts"):
            part = order[first : first + _PAIRS_AT_A_TIME]
            sums[part] = self._score(list(self._branched([pairs[index] for index in part])))[: len(part)]
        require_finite(sums)
        return [Likelihood(log_prob, not misses) for log_prob, misses in sums.tolist()]

    def answers(
        self, prompts: Sequence[Tokens], sampling: Sampling, is_whole: IsWhole | None = None, pictures: Pictures = ()
    ) -> list[list[int]]:
        """Generate `sampling.n` answers to each prompt, each with its stop token if it reaches one."""
        requests = self.requests(prompts, sampling, is_whole, pictures)
        deque(self.stream(requests, sampling), maxlen=0)
        return [each.tokens for each in requests]

    def requests(
        self, prompts: Sequence[Tokens], sampling: Sampling, is_whole: IsWhole | None = None, pictures: Pictures = ()
    ) -> list[Request]:
        """An answer's randomness follows from the seed, its prompt's index and its own. It fits the model's context."""
        sampling.check()
        limits = [min(sampling.max_tokens, room_for_answer(self.layout.architecture, prompt)) for prompt in prompts]
        answers = list(itertools.product(range(len(prompts)), range(sampling.n)))
        keys = random_keys((sampling.seed, *each) for each in answers)
        return [
            Request(list(prompts[at]), key, limits[at], is_whole, pictures=pictures[at] if pictures else ())
            for (at, _), key in zip(answers, keys, strict=True)
        ]

    def stream(self, requests: Sequence[Request], sampling: Sampling, is_shown: bool = False) -> Iterator[None]:
        """Answer the requests, and yield whenever some have new tokens. If the caller shows those, there is no bar."""
        if not requests:
            return
        with (
            explaining_out_of_memory("answering", FEWER_ANSWERS),
            doing("sampling", "answers", len(requests), has_bar=not is_shown) as answering,
        ):
            answering.shows_itself = is_shown
            longest, limit = max(len(each.text) for each in requests), max(each.max_tokens for each in requests)
            engine = self.engine(len(requests) // sampling.n, longest, sampling._replace(max_tokens=limit))
            for advanced in engine.run(requests, SHOWN_BURST if is_shown else BURST):
                answering.done += sum(each.has_ended for each in advanced)
                self.on_progress()
                yield

    def engine(self, prompts: int, longest: int, sampling: Sampling) -> Engine:
        """Return an engine for so many prompts of up to `longest` tokens. Work of like size shares its programs."""
        limit = sampling.max_tokens
        alike = sampling._replace(max_tokens=rounded_up(limit), seed=0, stop=())
        asked = Answering(prompts, rounded_up(longest), alike, self.slots)
        if asked not in self._engines:
            if self._kernels is None:
                self._kernels = KernelChoice(self.layout, Demand([], 0), self.request.kernels).for_sampling()
            budget = memory_budget(self.layout)
            try:
                self._engines[asked] = fit_engine(self.layout, self.stop_ids, asked, budget, self._kernels).spec
            except DoesNotFit as error:
                raise _too_long(f"An answer of {limit:,} tokens to a prompt of {longest:,}", error) from error
        weights, self.images = self.weights(), self.images or ImageEncoder(self.layout, on_progress=self.on_progress)
        return Engine(self._engines[asked], weights, functools.partial(self.images, weights))

    def _branched(self, pairs: Sequence[tuple[Tokens, Tokens]]) -> Iterator[Example]:
        """Turn pairs, sorted by context, into examples with a branch for each. A target carries its pair's number."""
        for context, group in itertools.groupby(range(len(pairs)), lambda number: pairs[number][0]):
            numbers = list(group)
            continuations = [pairs[number][1] for number in numbers]
            room = len(context) + max(self.layout.platform.efficient_row, *map(len, continuations))
            yield from group_examples(context, continuations, [{_NUMBER: number} for number in numbers], room)

    def _score(self, examples: list[Example]) -> np.ndarray:
        programs, rows = self._programs_for([len(each.tokens) for each in examples]), count_rows(self.layout.mesh)
        batches = pack(examples, rows, programs.plan.row_tokens, programs.plan.lanes)
        scorer = Scorer(programs, TrainState(self.weights(), {}, {}), self.on_progress)
        return scorer.evaluate(counted(host_rows(batches, programs), "computing", "micro-batches"))["pairs"]

    def _programs_for(self, lengths: list[int]) -> ForwardPrograms:
        """Work of about the same size shares its programs."""
        longest, total = _power_of_two(max(_SHORTEST_LANE, *lengths)), _power_of_two(sum(lengths))
        if (longest, total) not in self._programs:
            # The companions do not run here, but they still take up their memory.
            held = self.layout.bytes_per_device()
            reserved = {name: held[name] for name in held if name in (*self.layout.reserved, *self.layout.companions)}
            layout = dataclasses.replace(self.layout, named_companions={}, reserved=reserved)
            make_programs = functools.partial(ForwardPrograms, layout, _sums_by_pair, target_extras=(_NUMBER,))
            request = self.request._replace(longest_example=longest, row_tokens="auto", recompute=("layer",))
            demand = Demand(lengths, len(lengths))
            try:
                self._programs[longest, total] = compile_run(request, layout, make_programs, demand)[0]
            except DoesNotFit as error:
                raise _too_long(f"Scoring {max(lengths):,} tokens", error) from error
        return self._programs[longest, total]


def room_for_answer(architecture: Architecture, prompt: Tokens) -> int:
    """Return the longest answer that fits the context. Its last token is never read, so it needs no position."""
    if len(prompt) > (positions := architecture.context_length):
        raise UserError(f"A prompt has {len(prompt):,} tokens, and the model reads {positions:,}. Shorten it.")
    return positions + 1 - len(prompt)


def _sums_by_pair(predictions: Predictions) -> Sums:
    """The sum `pairs` is `[pairs, 2]`: the log-probability, and the count of tokens that are not the likeliest."""

    def score(logits: jax.Array, ids: jax.Array) -> jax.Array:
        own = jnp.take_along_axis(logits, ids[:, None], axis=-1)[:, 0]
        return jnp.stack([own - jax.nn.logsumexp(logits, axis=-1), own < logits.max(axis=-1)], axis=-1)

    values, numbers = predictions.map_logits(score, predictions.targets.ids), predictions.targets.extras[_NUMBER]
    return {"loss": 0.0, "pairs": jax.ops.segment_sum(values, numbers.astype(jnp.int32), _PAIRS_AT_A_TIME)}


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _too_long(work: str, error: DoesNotFit) -> hosts.SharedError:
    return hosts.SharedError(
        f"{work} does not fit a device, where it needs {describe_memory(error.needed)}. {_SHORTER_TEXTS}"
    )
