"""Having the model answer a batch of prompts, and what is measured and kept of the answers."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from horizonlm_base.patterns import decode_with_thought_marks, opening_of_thought
from collators.prompts import Prompt
from collators.update_batch import UpdateBatch
from configs.schema import RunConfig
from models.sampling.drawing import random_keys
from models.sampling.generator import Sampling
from sharding import hosts
from trainers.step.policy import Answering
from trainers.step.predictions import Sums
from trainers.updates import Bookmark, OfflineUpdates

HELD_OUT = -1
"""In place of an update's number. Every evaluation has the same randomness, so their results differ less by chance."""
CHARTS = {
    "Answer length": "(initial_)?(eval_)?completions/mean_length",
    "Share of answers cut": "(initial_)?(eval_)?completions/clipped_ratio",
    "Entropy": "(initial_)?(eval_)?entropy",
    "Seconds an update": "time/.*",
}
_CHARACTERS_KEPT = 2000
_LAST_TOKENS = 32


class Answer(NamedTuple):
    prompt: Prompt
    tokens: list[int]
    """With the stop token, if it has one."""
    log_probs: list[float]
    text: str
    """Of special tokens, it has only the marks around a thought."""
    is_cut: bool
    opening: str = ""
    """The end of the prompt, if that has opened a thought."""


class Rollouts(NamedTuple):
    answers: list[Answer]
    """A prompt's after another's."""
    sums: Sums
    seconds: float


def answering_of(config: RunConfig, answers: int, top_p: float = 1.0) -> Answering:
    trainer: Any = config.trainer
    collator: Any = config.data.collator
    sampling = Sampling(collator.max_completion_length, trainer.temperature, top_p)
    return Answering(trainer.global_batch_size, answers, collator.longest_example - sampling.max_tokens, sampling)


@contextlib.contextmanager
def prompt_batches(offline: OfflineUpdates, start: Bookmark, collator: Any) -> Iterator[Iterator[UpdateBatch]]:
    """Each host gets all prompts of an update."""

    def together(batches: Iterator[UpdateBatch]) -> Iterator[UpdateBatch]:
        while True:
            with hosts.together("reading prompts"):
                batch = next(batches, None)
            if batch is None:
                return
            yield batch

    with offline.pipeline.prompts(collator.prompts, start.position, start.skip) as batches:
        yield together(batches)


def answer_prompts(
    offline: OfflineUpdates, batch: UpdateBatch, tokenizer: Any, count: int, seed: int, update: int
) -> Rollouts:
    """An answer's randomness follows from the seed, the update, its row's place in the epoch and its own number."""
    assert offline.policy is not None
    started, prompts = time.monotonic(), batch.beside
    rows = range(batch.position.row - len(prompts), batch.position.row)
    keys = random_keys((seed, update, row, number) for row in rows for number in range(count))
    drawn = offline.policy.sample([prompt.tokens for prompt in prompts], keys)
    answers, openings = [], [opening_of_thought(tokenizer.decode(each.tokens[-_LAST_TOKENS:])) for each in prompts]
    for index, (tokens, log_probs, _) in enumerate(drawn):
        is_cut = tokens[-1] not in offline.policy.generator.stop_ids
        text = decode_with_thought_marks(tokenizer, (tokens if is_cut else tokens[:-1]).tolist())
        prompt, opening = prompts[index // count], openings[index // count]
        answers.append(Answer(prompt, tokens.tolist(), log_probs.tolist(), text, is_cut, opening))
    sums = {
        "completions/mean_length": mean_of([len(answer.tokens) for answer in answers]),
        "completions/clipped_ratio": mean_of([answer.is_cut for answer in answers]),
        "entropy": mean_of(np.concatenate([[], *(each.entropies for each in drawn)])),
    }
    return Rollouts(answers, sums, time.monotonic() - started)


def mean_of(values: Any) -> np.ndarray:
    """As an entry of an update's sums: the total and the count of those that are not NaN."""
    values = np.asarray(values, np.float64)
    return np.array([np.nansum(values), np.count_nonzero(~np.isnan(values))])


def means_in(sums: Sums) -> dict[str, float]:
    return {name: float(pair[0] / pair[1]) for name, pair in sums.items() if np.shape(pair) == (2,) and pair[1]}


def question_of(prompt: Prompt) -> str:
    return prompt.content if isinstance(prompt.content, str) else prompt.content[-1]["content"]


def sample_of(answer: Answer) -> dict[str, Any]:
    """A line for the report's samples."""
    return {"prompt": question_of(answer.prompt)[-_CHARACTERS_KEPT:], "completion": answer.text[:_CHARACTERS_KEPT]}
