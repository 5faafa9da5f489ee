"""Seeded episodes with the lengths of real horizons: 366 tokens on average; 162, 348 and 592 at 10%, 50% and 90%."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from tools.benchmarks.contenders.job import Episode

MAX_LENGTH = 1024
ASSISTANT_SHARE = 0.55
_QUANTILES = {0.0: 40, 0.1: 162, 0.3: 248, 0.5: 348, 0.9: 592, 0.95: 640, 0.99: 800, 1.0: MAX_LENGTH}
_WORDS = "the of and to in is that for it with as was on be by at this from or have an they which one you had".split()  # noqa: SIM905


def episode_lengths(count: int, chance: np.random.Generator) -> list[int]:
    """One from each of `count` equal slices of the distribution, so that even a small update is typical."""
    shares = (chance.permutation(count) + 0.5) / count
    return np.interp(shares, list(_QUANTILES), list(_QUANTILES.values())).round().astype(int).tolist()


def random_episodes(count: int, vocabulary: int, chance: np.random.Generator) -> list[Episode]:
    def episode(length: int) -> Episode:
        is_target = np.arange(length) >= length * (1 - ASSISTANT_SHARE)
        return Episode(chance.integers(0, vocabulary, length).tolist(), is_target.tolist())

    return list(map(episode, episode_lengths(count, chance)))


def write_conversations(file: Path, tokenizer: Any, updates: int, episodes: int) -> Path:
    """Two exchanges each, in words that are one token long in any English vocabulary."""
    chance = np.random.default_rng(0)

    def conversation(words: int) -> list[dict[str, str]]:
        shares = [("user", (1 - ASSISTANT_SHARE) / 2), ("assistant", ASSISTANT_SHARE / 2)] * 2
        counts = np.diff(np.round(np.cumsum([0, *(share for _, share in shares)]) * words)).astype(int)
        return [
            {"role": role, "content": " ".join(chance.choice(_WORDS, n))}
            for (role, _), n in zip(shares, counts, strict=True)
        ]

    frame = len(tokenizer.apply_chat_template(conversation(0), return_dict=False))
    with file.open("w") as stream:
        for _ in range(updates):
            for length in episode_lengths(episodes, chance):
                print(json.dumps({"messages": conversation(max(4, length - frame))}), file=stream)
    return file


def random_pairs(
    updates: int, pairs: int, prompt_share: float, vocabulary: int, chance: np.random.Generator | None = None
) -> list[Episode]:
    """An answer is as long as an episode's assistant tokens, and a prompt on average `prompt_share` of that."""
    chance, episodes = chance or np.random.default_rng(0), []
    for _ in range(updates):
        parts = [np.multiply(episode_lengths(pairs, chance), ASSISTANT_SHARE * share) for share in (prompt_share, 1, 1)]
        for prompt, chosen, rejected in np.ceil(parts).astype(int).T.tolist():
            tokens = chance.integers(0, vocabulary, prompt + chosen + rejected).tolist()
            episodes.append(Episode(tokens, [False] * prompt + [True] * (chosen + rejected), prompt + chosen))
    return episodes
