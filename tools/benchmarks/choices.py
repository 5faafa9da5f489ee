"""Suite `choices`: a multiple-choice task through lm-eval-harness on this CPU, beside its own `hf` back end."""

import argparse
import json
import random
import statistics
from pathlib import Path
from typing import Any

import numpy as np

from collators.chat.tokenizer import load_tokenizer
from tools.benchmarks.contenders.job import Episode
from tools.benchmarks.cpu import PRECISIONS, peers_folder
from tools.benchmarks.race import ALLOCATORS, OURS, Contender, Lap, Race, markdown_table, speed_and_range

_WORDS = "the of a which water energy plant light most likely is in from cell heat earth animal change best air"
_CHOICES = 4
_TOLERANCE = 0.02  # of a log-probability, which leaves room for bfloat16


def run(options: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    folder = peers_folder(options.model).tokenizer_folder()
    tokenizer, updates = load_tokenizer(folder, options.model), []
    for number in range(1 + options.updates):
        rows = _write_task(scratch / f"choices_{number}.yaml", options, random.Random(number))
        texts = (tokenizer.encode(f"{row['question']} {choice}") for row in rows for choice in row["choices"])
        updates.append([Episode(tokens, [False] * len(tokens)) for tokens in texts])
    shared = {"tasks": [str(scratch)], "precision": PRECISIONS}
    contenders = {
        OURS: Contender("our_choices", shared | {"allocator": ["huge pages"]}),
        "hf": Contender("lm_eval_hf", shared | {"batch": [16, 4, 64], "allocator": list(ALLOCATORS)}),
    }
    return ChoiceRace(folder, updates, options, scratch, "choices").run(contenders)


def _write_task(file: Path, options: argparse.Namespace, chance: random.Random) -> list[dict[str, Any]]:
    """Every task has other words, and the same lengths: from half to one and a half times the mean."""
    lengths = random.Random(0)

    def text(mean: int) -> str:
        return " ".join(chance.choices(_WORDS.split(), k=lengths.randint(mean - mean // 2, mean + mean // 2)))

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


class ChoiceRace(Race):
    """Tokens are those of every question with each of its choices, however few a contender computes."""

    def _summarise(self, best: dict[str, tuple], laps: dict[str, list[Lap]]) -> tuple[dict[str, Any], str]:
        ours, questions = laps[OURS][0].updates[-1]["log_probs"], self.options.questions * self.options.updates
        rows = {
            name: self._row(best[name], own)
            | {
                "questions_per_second": questions / statistics.median(lap.seconds for lap in own),
                "largest_difference": np.abs(np.divide(own[0].updates[-1]["log_probs"], ours) - 1).max(),
            }
            for name, own in laps.items()
        }
        ratios = {name: rows[OURS]["tokens_per_second"] / row["tokens_per_second"] for name, row in rows.items()}
        del ratios[OURS]
        astray = ", ".join(name for name, row in rows.items() if not row["largest_difference"] <= _TOLERANCE)
        failure = f"The log-probabilities of {astray} are not ours, so the work differs." if astray else None
        cells = [
            {
                "Contender": name,
                "Questions/s": f"{row['questions_per_second']:,.2f}",
                "Tokens/s (range)": speed_and_range(row),
                "Our speed over it": f"{ratios[name]:.2f}x" if name in ratios else "",
                "Peak memory": f"{row['peak_memory_gb']:.2f} GB",
            }
            for name, row in rows.items()
        ]
        return {"contenders": rows, "ratios": ratios, "failure": failure}, f"\n{markdown_table(cells)}"
