"""Suite `choices`: scoring a multiple-choice task of lm-eval on this CPU, compared with lm-eval's `hf` back end."""

import argparse
import json
import random
import statistics
from pathlib import Path
from typing import Any

import numpy as np

from collators.chat.tokenizer import load_tokenizer
from tools.benchmarks.cpu import PRECISIONS, open_for_peers
from tools.benchmarks.harness import ALLOCATORS, OURS, Comparison, Measurement, System, results_table, speed_ratios
from tools.benchmarks.systems.job import Episode

_WORDS = "the of a which water energy plant light most likely is in from cell heat earth animal change best air"
_CHOICES = 4
_TOLERANCE = 0.02  # Log-probabilities may differ by this share, which leaves room for bfloat16.


def run(options: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    folder = open_for_peers(options.model).tokenizer_folder()
    tokenizer, updates = load_tokenizer(folder, options.model), []
    for number in range(1 + options.updates):
        rows = _write_task(scratch / f"choices_{number}.yaml", options, random.Random(number))
        texts = (tokenizer.encode(f"{row['question']} {choice}") for row in rows for choice in row["choices"])
        updates.append([Episode(tokens, [False] * len(tokens)) for tokens in texts])
    shared = {"tasks": [str(scratch)], "precision": PRECISIONS}
    systems = {
        OURS: System("our_inference", shared | {"allocator": ["huge pages"]}),
        "hf": System("torch_inference", shared | {"batch": [16, 4, 64], "allocator": list(ALLOCATORS)}),
    }
    return _ChoiceComparison(folder, updates, options, scratch, "choices").run(systems)


def _write_task(file: Path, options: argparse.Namespace, rng: random.Random) -> list[dict[str, Any]]:
    """Write a task. Each has other words but the same lengths, from half to one and a half times the mean."""
    lengths = random.Random(0)

    def text(mean: int) -> str:
        return " ".join(rng.choices(_WORDS.split(), k=lengths.randint(mean - mean // 2, mean + mean // 2)))

    rows = [
        {"question": text(options.prompt_words), "choices": [text(options.choice_words) for _ in range(_CHOICES)]}
        for _ in range(options.questions)
    ]
    (data := file.with_suffix(".jsonl")).write_text("".join(json.dumps(row) + "\n" for row in rows))
    task = {
        "task": file.stem,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(file.parent / "datasets")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    file.write_text(json.dumps(task))
    return rows


class _ChoiceComparison(Comparison):
    """Speeds count each question's tokens once for each choice, however few a system really computes."""

    def _summarise(self, best: dict[str, tuple], runs: dict[str, list[Measurement]]) -> tuple[dict[str, Any], str]:
        ours, questions = runs[OURS][0].updates[-1]["log_probs"], self.options.questions * self.options.updates
        rows = {
            name: self._row(best[name], own)
            | {
                "questions_per_second": questions / statistics.median(run.seconds for run in own),
                "largest_difference": np.abs(np.divide(own[0].updates[-1]["log_probs"], ours) - 1).max(),
            }
            for name, own in runs.items()
        }
        differing = ", ".join(name for name, row in rows.items() if not row["largest_difference"] <= _TOLERANCE)
        failure = f"The log-probabilities of {differing} are not ours, so the work differs." if differing else None
        results = {"contenders": rows, "ratios": speed_ratios(rows), "failure": failure}
        return results, results_table(results, "Tokens/s", {"Questions/s": "{questions_per_second:,.2f}"})
