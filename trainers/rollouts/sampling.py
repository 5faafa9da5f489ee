"""Sampling a rollout for a batch of prompts, and the metrics that describe it."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Annotated, Any

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, NonNegativeInt, field_validator

from horizonlm_base.answer_extraction import decode_with_thought_marks, opening_of_thought
from horizonlm_base.threads import Inbox
from collators.examples import UpdateBatch
from collators.images.showing import thumbnails
from collators.prompts import CompletionKeys, Prompt, PromptCollator
from configs.schema import TrainerConfig
from models.sampling.drawing import random_keys
from models.sampling.engine import Engine
from models.sampling.scheduler import Request
from models.sampling.settings import Sampling
from sharding import hosts
from trainers.rollouts.types import Completion, Rollout
from trainers.step.policy import Answering
from trainers.step.predictions import Sums
from trainers.updates import OfflineUpdates, ResumePoint

HELD_OUT_STEP = -1
"""Every evaluation samples with this as its step, so that its results differ from the last one's less by chance."""
SAMPLING_CHARTS = {
    "Answer length": "(initial_)?(eval_)?completions/mean_length",
    "Share of answers cut": "(initial_)?(eval_)?completions/clipped_ratio",
    "Entropy": "(initial_)?(eval_)?entropy",
    "Share of slots live": "sampling/occupancy",
    "Seconds an update": "time/.*",
}
_SAMPLE_CHARACTERS = 2000
_PROMPT_END_TOKENS = 32  # The mark that opens a thought is looked for in so many of a prompt's last tokens.


class SamplingKeys(TrainerConfig):
    """The keys of every objective that samples its own answers."""

    top_k: NonNegativeInt = 0
    """Sample from this many of the likeliest tokens. At 0 there is no such limit."""
    min_p: float = Field(default=0.0, ge=0, lt=1)
    """Do not sample a token whose probability is under this share of the likeliest one's."""
    stop: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    """A sampled answer also ends with the token that completes one of these texts."""

    @field_validator("stop", mode="before")
    @classmethod
    def _stop_as_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


def sampling_needs(
    keys: SamplingKeys, lengths: CompletionKeys, group_size: int, temperature: float, top_p: float = 1.0
) -> Answering:
    sampling = Sampling(
        lengths.max_completion_length, temperature, top_p, 0, keys.top_k, keys.min_p, tuple(keys.stop), group_size
    )
    return Answering(
        keys.global_batch_size, lengths.longest_example - sampling.max_tokens, sampling, keys.sampling_slots
    )


@contextlib.contextmanager
def prompt_batches(
    offline: OfflineUpdates, start: ResumePoint, collator: PromptCollator
) -> Iterator[Iterator[UpdateBatch]]:
    """Yield each update's prompts, as its batch's `beside`. Every host gets all of them, and any host's error."""

    def synchronized(batches: Iterator[UpdateBatch]) -> Iterator[UpdateBatch]:
        while True:
            with hosts.together("reading prompts"):
                batch = next(batches, None)
            if batch is None:
                return
            yield batch

    with offline.pipeline.prompts(collator.prompts, start.position, start.skip) as batches:
        yield synchronized(batches)


class RolloutSampler:
    """Samples one batch's answers. An answer's randomness depends only on the seed, the step, its row's index in the
    epoch and its own index."""

    def __init__(
        self, offline: OfflineUpdates, batch: UpdateBatch, tokenizer: Any, sampling: Sampling, step: int, draw: int = 0
    ) -> None:
        """`draw` counts an update's batches, in which a small data set's rows may come again."""
        assert offline.policy is not None
        self.policy, self.own = offline.policy.with_filters(sampling.filters), hosts.share_of(len(batch.beside))
        """`own` are the groups that this host scores."""
        self._tokenizer, self._sampling, self._started = tokenizer, sampling, time.monotonic()
        self._inbox = Inbox()
        rows = range(batch.position.row - len(batch.beside), batch.position.row)
        numbers = range(draw * sampling.n, (draw + 1) * sampling.n)
        self._keys = list(random_keys((sampling.seed, step, row, number) for row in rows for number in numbers))
        self._prompts: list[Prompt] = [prompt for prompt in batch.beside for _ in range(sampling.n)]

    def sample(self, on_group: Callable[[int, list[Completion]], None] = lambda *_: None) -> Rollout:
        """`on_group` gets each prompt's index and its completions as soon as they are all there."""
        size, has_stop_string = self._sampling.n, self._sampling.stop_test(self._tokenizer)
        requests = [
            Request(list(prompt.tokens), key, self._sampling.max_tokens, has_stop_string, pictures=prompt.pictures)
            for prompt, key in zip(self._prompts, self._keys, strict=True)
        ]
        groups, ended = dict[int, list[Completion]](), Counter[int]()

        def on_end(request: Request) -> None:
            ended[index := request.number // size] += 1
            if ended[index] == size:
                groups[index] = list(map(self._completion, requests[index * size : (index + 1) * size]))
                on_group(index, groups[index])

        counts = self.policy.sample(requests, self._play, on_end, self._inbox)
        completions = [each for index in sorted(groups) for each in groups[index]]
        sums = {
            "completions/mean_length": total_and_count([each.sampled_count for each in completions]),
            "completions/clipped_ratio": total_and_count([each.is_truncated for each in completions]),
            **self._sums(requests),
            "sampling/steps": total_and_count([counts.steps]),
            "sampling/occupancy": np.array([counts.live_steps, counts.slot_steps], np.float64),
        }
        return Rollout(completions, size, sums, time.monotonic() - self._started)

    def close(self) -> None:
        """Let go of what the rewards may have looked at."""

    def _play(self, engine: Engine, requests: Sequence[Request]) -> Iterator[list[Request] | None]:
        return ([each for each in advanced if each.has_ended] for advanced in engine.run(requests))

    def _completion(self, request: Request) -> Completion:
        return completion_of(request, self._prompts[request.number], self._tokenizer, self.policy.engine.stop_ids)

    def _sums(self, requests: Sequence[Request]) -> Sums:
        return {"entropy": total_and_count([entropy for each in requests for entropy in each.entropies])}


def completion_of(request: Request, prompt: Prompt, tokenizer: Any, stop_ids: Collection[int]) -> Completion:
    """Its text keeps a stop string, so that a reward judges all that is trained on."""
    tokens = request.tokens
    text = decode_with_thought_marks(tokenizer, tokens[:-1] if tokens[-1] in stop_ids else tokens)
    opening = opening_of_thought("" if prompt.prefill else tokenizer.decode(prompt.tokens[-_PROMPT_END_TOKENS:]))
    return Completion(prompt, tokens, request.log_probs, text, request.is_truncated, opening)


def total_and_count(values: ArrayLike) -> np.ndarray:
    """Represent a mean so that it can be added up over batches. NaNs are left out."""
    values = np.asarray(values, np.float64)
    return np.array([np.nansum(values), np.count_nonzero(~np.isnan(values))])


def mean_metrics(sums: Sums) -> dict[str, float]:
    """Turn each entry that is a total and a count into its mean."""
    return {name: float(pair[0] / pair[1]) for name, pair in sums.items() if np.shape(pair) == (2,) and pair[1]}


def question_text(prompt: Prompt) -> str:
    return prompt.content if isinstance(prompt.content, str) else (prompt.messages or prompt.content)[-1]["content"]


def sample_record(completion: Completion) -> dict[str, Any]:
    """Shorten a completion to a line of `samples.jsonl`, which the report shows."""
    question = question_text(completion.prompt)
    record: dict[str, Any] = {
        "prompt": question[-_SAMPLE_CHARACTERS:],
        "completion": completion.text[:_SAMPLE_CHARACTERS],
        **thumbnails(completion.prompt.pictures),
    }
    if completion.transcript:
        record["messages"] = list(map(_shortened, completion.transcript.messages))
    return record


def _shortened(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _shortened(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_shortened, value))
    return f"{value[:_SAMPLE_CHARACTERS]} […]" if isinstance(value, str) and len(value) > _SAMPLE_CHARACTERS else value
