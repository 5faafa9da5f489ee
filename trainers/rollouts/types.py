"""The nouns of online training. A `Prompt`, from `collators.prompts`, is one row of the data, tokenized."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from horizonlm_base.pictures import Picture
from collators.prompts import Prompt
from trainers.episodes.episode import Transcript
from trainers.step.predictions import Sums


class Completion(NamedTuple):
    """A completion is one answer that the model sampled for a prompt."""

    prompt: Prompt
    tokens: list[int]
    """They end with a stop token, unless the completion is truncated."""
    log_probs: list[float]
    """The sampler gave each token this log-probability."""
    text: str
    """It keeps the marks around a thought, and no other special tokens. The prompt's prefill is no part of it."""
    is_truncated: bool
    thought_opening: str = ""
    """If the chat template ends the prompt by opening a thought, as with `<think>`, this is that text."""
    mask: list[int] | None = None
    """An episode's tokens are all those after its prompt. This is 1 at the sampled ones, and 0 at the replies."""
    transcript: Transcript | None = None
    environment: Any = None
    """The episode took place in this object of the user's. Only the host that scores it has that."""

    @property
    def sampled_count(self) -> int:
        return sum(self.mask) if self.mask else len(self.tokens)


class Rollout(NamedTuple):
    """A rollout is all that was sampled for one batch of prompts. The completions of one prompt are its group."""

    completions: list[Completion]
    """They are ordered by prompt, so each group is `group_size` neighbours."""
    group_size: int
    sums: Sums
    """These give the sampling metrics, each as a `total_and_count`."""
    seconds: float


RewardContext = dict[str, Any]
"""A reward function may take these arguments beside the completions: `trainer_state`, `log_metric` and `log_extra`."""


class Reward(NamedTuple):
    """A reward is one entry of `trainer.rewards`, ready to be called."""

    name: str
    weight: float
    score: Callable[[Sequence[Completion], RewardContext], object]
    """It should return a number or `None` for each completion, or a coroutine for them. The caller checks that."""
    is_collective: bool = False
    """A reward model runs on all hosts' devices together, so every host must call it with all completions."""
    is_concurrent: bool = False
    """It works in the background, so it is started before the rewards that block."""
    is_by_group: bool = False
    """Its values do not depend on the other groups, so it gets each group while those are still being sampled."""
    is_judge: bool = False
    """It limits its own requests' time. Its `None` is a lost verdict, so the answer has no total either."""


class Scores(NamedTuple):
    """These are the rewards of a rollout. Each array is `[completions]`, with NaN where no reward applies."""

    totals: np.ndarray
    """A completion's total is the weighted sum of its rewards."""
    by_reward: dict[str, np.ndarray]
    metrics: Sums
    """The functions logged these with `log_metric`. Each is a total and a count, weighted by completions."""
    extras: list[dict[str, Any]]
    """The functions logged these for each completion with `log_extra`."""


class ScoredCompletion(NamedTuple):
    """Training needs only this of a completion. The advantage says how far its reward exceeded its group's."""

    tokens: list[int]
    log_probs: list[float]
    advantage: float
    mask: list[int] | None = None


class Group(NamedTuple):
    """A group is ready for training once it has its prompt's tokens and the completions that give a gradient."""

    prompt: list[int]
    completions: list[ScoredCompletion]
    pictures: Sequence[Picture] = ()
