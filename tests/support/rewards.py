"""Rewards on given answers, without a model."""

from collections import Counter
from contextlib import closing
from types import SimpleNamespace

from collators.prompts import PromptKeys
from collators.sources.base import Record, source_of
from configs.schema.rewards import RewardConfig
from tools.benchmarks.byte_tokenizer import byte_tokenizer
from trainers.rollouts import collator as rewarded
from trainers.rollouts.rewards import RewardSet, with_functions
from trainers.rollouts.scoring import RolloutScorer
from trainers.rollouts.types import Completion

TOKENIZER = byte_tokenizer()
PATIENCE = 60  # Only a test that fails waits this long.
ASKED = [{"role": "user", "content": "Add 5 and 4."}]
VERL = {
    "data_source": "school/sums",
    "prompt": ASKED,
    "ability": "math",
    "reward_model": {"style": "rule", "ground_truth": "9"},
    "extra_info": {"index": 3},
}


def source(rows):
    return source_of([Record(f"a, line {n}", lambda row=row: row) for n, row in enumerate(rows, 1)], "")


def prepared(entries, *sources, functions=()):
    entries = with_functions(list(map(RewardConfig.model_validate, entries)), functions)
    rewards = RewardSet(entries, functions, None, PATIENCE)
    collator = rewarded.RewardedPromptCollator(PromptKeys(), TOKENIZER, entries, rewards.signatures, len(sources))
    for rows in sources:
        collator.inspect(source(rows), "a")
    return rewards.load(None, None, None), collator.prompts(list(source(sources[0])), Counter())


def score(entries=(), rows=(VERL,), texts=("9", "18"), functions=(), timeout=PATIENCE):
    """Every row gets the `texts` as its answers. One that ends with a space counts as truncated."""
    rewards, prompts = prepared(entries, rows, functions=functions)
    answers = [
        Completion(each, list(text.encode()), [], text, text.endswith(" ")) for each in prompts for text in texts
    ]
    state = SimpleNamespace(global_step=7, max_steps=9)
    size = len(texts)
    with closing(RolloutScorer(rewards, range(len(prompts)), size, state, timeout, lambda: None)) as scorer:
        for group in range(len(prompts)):
            scorer.add_group(group, answers[group * size : (group + 1) * size])
        return scorer.finish(answers, 1e100)
