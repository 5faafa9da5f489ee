"""Suites `generate` and `grpo`: sampling groups of answers on this CPU, compared with `transformers` and TRL."""

import argparse
import itertools
import json
import os
import re
import shutil
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from collators.chat.tokenizer import load_tokenizer
from collators.sources.builtin import generate_sums
from models.hf.config import read_json
from tools.benchmarks.cpu import PRECISIONS, open_for_peers
from tools.benchmarks.harness import ALLOCATORS, OURS, Comparison, Measurement, System, results_table, speed_ratios
from tools.benchmarks.systems.job import Episode

_GENERATION_CONFIG = "generation_config.json"
_COMMON_SHARE, _STOP_EVERY = 50, 12
"""With `wide` answers, every twelfth token ends one, except in the fiftieth of the vocabulary that is most common."""
_WORKED = "There are {first} at first, and {second} are added. {first} + {second} = {total}, so the answer is {total}."


def run(options: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    folder, is_wide = open_for_peers(options.model).tokenizer_folder(), options.answers == "wide"
    prompts = _prompts(load_tokenizer(folder, options.model), options.prompt_tokens, options.answers)
    count, limit = options.prompts or (32 if is_wide else 4), options.max_tokens or (256 if is_wide else 96)
    updates = [list(itertools.islice(prompts, count)) for _ in range(1 + options.updates)]
    if is_wide:
        linked = scratch / "model"
        shutil.copytree(folder, linked, copy_function=os.symlink, ignore=lambda *_: [_GENERATION_CONFIG])
        vocabulary = read_json(folder / "config.json")["vocab_size"]
        add_stop_tokens(folder := linked, range(vocabulary // _COMMON_SHARE, vocabulary, _STOP_EVERY))
    sizes: dict[str, list[Any]] = {"group": [options.group], "max_tokens": [limit]}
    peer = sizes | {"engine": ["generate", "continuous", "static cache"], "precision": PRECISIONS}
    if options.suite == "grpo":
        peer["batch"] = [4, 1, 2, 8]
    elif is_wide:
        peer["prompts_at_once"] = [8, 2, 4, 16, 32]
    systems = {
        OURS: System("our_inference", sizes | {"allocator": ["huge pages"]}),
        "trl" if options.suite == "grpo" else "transformers": System(
            "torch_inference", peer | {"allocator": list(ALLOCATORS)}
        ),
    }
    return SamplingComparison(folder, updates, options, scratch, options.suite).run(systems)


def add_stop_tokens(folder: Path, tokens: Iterable[int]) -> None:
    """Let many tokens end an answer. Lengths are then spread about geometrically, alike for every system."""
    stops = [load_tokenizer(folder, str(folder)).eos_token_id, *tokens]
    (folder / _GENERATION_CONFIG).write_text(json.dumps({"eos_token_id": stops}))


def _prompts(tokenizer: Any, length: int, answers: str) -> Iterator[Episode]:
    """Yield few-shot prompts of addition problems, each with enough solved examples to be about `length` tokens."""
    rows = (record.load() for record in itertools.cycle(generate_sums("train")))

    def with_example(messages: list[dict[str, str]], solved: dict[str, str]) -> list[dict[str, str]]:
        if answers == "capped":  # This prompt shows no end of a turn, so the model seldom writes one.
            text = f"{solved['prompt']} The answer is {solved['answer']}.\n{messages[0]['content']}"
            return [{"role": "user", "content": text}]
        first, second = re.findall(r"\d+", solved["prompt"])
        worked = _WORKED.format(first=first, second=second, total=solved["answer"])
        return [question(solved), {"role": "assistant", "content": worked}, *messages]

    def question(row: dict[str, str]) -> dict[str, str]:
        return {"role": "user", "content": f"{row['prompt']} Explain your answer."}

    def encode(messages: list[dict[str, str]]) -> list[int]:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)

    while answers == "wide":  # An open task, which the model would go on with for long.
        story = f"Write a long story in which someone asks: {next(rows)['prompt']}"
        yield Episode(tokens := encode([{"role": "user", "content": story}]), [False] * len(tokens))
    while True:
        messages = [question(next(rows))]
        while len(encode(longer := with_example(messages, next(rows)))) <= length:
            messages = longer
        yield Episode(tokens := encode(messages), [False] * len(tokens))


class SamplingComparison(Comparison):
    """Each system samples its own answers from the same distribution, so speeds count the tokens sampled."""

    def _tokens_in(self, updates: list[dict[str, Any]]) -> int:
        return sum(update["tokens"] for update in updates[1:])

    def _summarise(self, best: dict[str, tuple], runs: dict[str, list[Measurement]]) -> tuple[dict[str, Any], str]:
        # Our first run compiles each batch size as it comes, even in timed updates. Later runs use the cache.
        runs = runs | {OURS: runs[OURS][1:] or runs[OURS]}
        answers = sum(map(len, self.updates[1:])) * best[OURS][0]["group"]
        rows = {
            name: self._row(best[name], own)
            | {
                "seconds": statistics.median(run.seconds for run in own) / self.options.updates,
                "mean_answer_tokens": statistics.mean(run.tokens for run in own) / answers,
            }
            for name, own in runs.items()
        }
        prompts = [len(episode.tokens) for update in self.updates[1:] for episode in update]
        prompt_tokens = {name: sum(each["prompt_tokens"] for each in own[0].updates[1:]) for name, own in runs.items()}
        differing = ", ".join(name for name, tokens in prompt_tokens.items() if tokens != sum(prompts))
        results = {
            "mean_prompt_tokens": statistics.mean(prompts),
            "contenders": rows,
            "ratios": speed_ratios(rows),
            "our_parts": runs[OURS][-1].updates[-1]["parts"],
            "failure": f"{differing} had other prompts, so the work differs." if differing else None,
        }
        columns = {"Seconds a batch": "{seconds:.1f}", "Tokens an answer": "{mean_answer_tokens:.0f}"}
        return results, results_table(results, "Sampled tokens/s", columns, decimals=1)
