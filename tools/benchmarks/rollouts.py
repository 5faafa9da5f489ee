"""Suites `generate` and `grpo`: groups of sampled answers on this CPU, beside `transformers` and TRL."""

import argparse
import itertools
import re
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from collators.chat.tokenizer import load_tokenizer
from collators.sources.sums import generate_sums
from tools.benchmarks.contenders.job import Episode
from tools.benchmarks.cpu import PRECISIONS, peers_folder
from tools.benchmarks.race import ALLOCATORS, OURS, Contender, Lap, Race, markdown_table, speed_and_range

_WORKED = "There are {first} at first, and {second} are added. {first} + {second} = {total}, so the answer is {total}."


def run(options: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    folder = peers_folder(options.model).tokenizer_folder()
    prompts = _prompts(load_tokenizer(folder, options.model), options.prompt_tokens, options.answers)
    updates = [list(itertools.islice(prompts, options.prompts)) for _ in range(1 + options.updates)]
    sizes: dict[str, list[Any]] = {"group": [options.group], "max_tokens": [options.max_tokens]}
    peer = sizes | {"engine": ["generate", "continuous", "static cache"], "precision": PRECISIONS}
    if options.suite == "grpo":
        peer["batch"] = [4, 1, 2, 8]
    contenders = {
        OURS: Contender("our_rollouts", sizes | {"allocator": ["huge pages"]}),
        "trl" if options.suite == "grpo" else "transformers": Contender(
            "torch_rollouts", peer | {"allocator": list(ALLOCATORS)}
        ),
    }
    return SamplingRace(folder, updates, options, scratch, options.suite).run(contenders)


def _prompts(tokenizer: Any, length: int, answers: str) -> Iterator[Episode]:
    """Sums in words. Each follows as many solved ones of its own as bring it to about `length` tokens."""
    rows = (record.load() for record in itertools.cycle(generate_sums("train")))

    def with_example(messages: list[dict[str, str]], solved: dict[str, str]) -> list[dict[str, str]]:
        if answers == "capped":  # it shows no end of a turn, so the model seldom finds one
            text = f"{solved['prompt']} The answer is {solved['answer']}.\n{messages[0]['content']}"
            return [{"role": "user", "content": text}]
        first, second = re.findall(r"\d+", solved["prompt"])
        worked = _WORKED.format(first=first, second=second, total=solved["answer"])
        return [question(solved), {"role": "assistant", "content": worked}, *messages]

    def question(row: dict[str, str]) -> dict[str, str]:
        return {"role": "user", "content": f"{row['prompt']} Explain your answer."}

    def encode(messages: list[dict[str, str]]) -> list[int]:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)

    while True:
        messages = [question(next(rows))]
        while len(encode(longer := with_example(messages, next(rows)))) <= length:
            messages = longer
        yield Episode(tokens := encode(messages), [False] * len(tokens))


class SamplingRace(Race):
    """Each contender draws answers of its own from the same distribution, so speeds are of the tokens drawn."""

    def _tokens_in(self, updates: list[dict[str, Any]]) -> int:
        return sum(update["tokens"] for update in updates[1:])

    def _summarise(self, best: dict[str, tuple], laps: dict[str, list[Lap]]) -> tuple[dict[str, Any], str]:
        # Our first lap compiles each size of batch as it comes, also in the timed updates. Later ones load them.
        laps = laps | {OURS: laps[OURS][1:] or laps[OURS]}
        answers = self.options.prompts * self.options.group * self.options.updates
        rows = {
            name: self._row(best[name], own)
            | {
                "seconds": statistics.median(lap.seconds for lap in own) / self.options.updates,
                "mean_answer_tokens": statistics.mean(lap.tokens for lap in own) / answers,
            }
            for name, own in laps.items()
        }
        ratios = {
            name: rows[OURS]["tokens_per_second"] / row["tokens_per_second"]
            for name, row in rows.items()
            if name != OURS
        }
        prompts = [len(episode.tokens) for update in self.updates[1:] for episode in update]
        astray = [
            name
            for name, own in laps.items()
            if sum(each["prompt_tokens"] for each in own[0].updates[1:]) != sum(prompts)
        ]
        results = {
            "mean_prompt_tokens": statistics.mean(prompts),
            "contenders": rows,
            "ratios": ratios,
            "our_seconds": laps[OURS][-1].updates[-1]["seconds"],
            "failure": f"{', '.join(astray)} had other prompts, so the work differs." if astray else None,
        }
        cells = [
            {
                "Contender": name,
                "Sampled tokens/s (range)": speed_and_range(row, decimals=1),
                "Our speed over it": f"{ratios[name]:.2f}x" if name in ratios else "",
                "Seconds a batch": f"{row['seconds']:.1f}",
                "Tokens an answer": f"{row['mean_answer_tokens']:.0f}",
                "Peak memory": f"{row['peak_memory_gb']:.2f} GB",
            }
            for name, row in rows.items()
        ]
        return results, f"\n{markdown_table(cells)}"
