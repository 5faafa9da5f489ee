"""The job that every system under test reads, and the reports that it prints.

A peer's own Python imports this module, so it may depend on nothing but NumPy.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from collators.packing import assign_rows

UPDATE_PREFIX, FACTS_PREFIX = "UPDATE ", "FACTS "
LR, B1, B2, EPS, MAX_GRAD_NORM = 3e-5, 0.9, 0.95, 1e-6, 1.0
"""All systems use AdamW without weight decay, on float32 master weights."""
RL_LR = 1e-6
"""This rate is so small that the answers stay those of the initial model."""
IMAGE_ROWS, IMAGE_SETTINGS = "rows.jsonl", {"do_image_splitting": False}
LORA_RANK, LORA_ALPHA, BETA = 16, 32, 0.1
Task = Literal["horizon", "sft", "lora", "dpo", "generate", "grpo", "choices", "passes"]
"""`horizon` freezes the embedding and the head, `lora` adapts all projections, and the others train everything.

`passes` accumulates the gradients of `sft`, with no optimizer step.
"""


class Episode(NamedTuple):
    tokens: list[int]
    is_target: list[bool]
    rejected_start: int | None = None
    """In a preference pair, `tokens` has the prompt, the chosen answer and, from here on, the rejected one."""

    def pair_parts(self) -> tuple[list[int], list[int], list[int]]:
        chosen, rejected = self.is_target.index(True), self.rejected_start
        return self.tokens[:chosen], self.tokens[chosen:rejected], self.tokens[rejected:]

    def sequences(self) -> list["Episode"]:
        """Split a pair into two sequences, for a peer that cannot share the prompt."""
        if self.rejected_start is None:
            return [self]
        prompt, *answers = self.pair_parts()
        return [Episode(prompt + answer, [False] * len(prompt) + [True] * len(answer)) for answer in answers]


class Job(NamedTuple):
    model: str
    """This is the path of a Hugging Face folder."""
    updates: list[list[Episode]]
    setting: dict[str, Any]
    task: Task

    @classmethod
    def from_command_line(cls) -> "Job":
        model, updates, setting, task = json.loads(Path(sys.argv[1]).read_text())
        return cls(model, [[Episode(*episode) for episode in update] for update in updates], setting, task)

    def model_config(self) -> dict[str, Any]:
        return json.loads(Path(self.model, "config.json").read_text())


def image_rows() -> Path:
    """Return the file of a job on images, which lies beside the job's own."""
    return Path(sys.argv[1]).with_name(IMAGE_ROWS)


def reward(answers: list[list[int]]) -> list[float]:
    """Return a reward that costs no time and varies within every group, so that no system can skip an answer."""
    return [sum(tokens) % 1009 / 1009 for tokens in answers]


def report_update(loss: float, **facts: Any) -> None:
    """Call this once an update's weights are computed, not when they are merely dispatched."""
    print(f"\n{UPDATE_PREFIX}{json.dumps({'loss': loss, 'time': time.time(), **facts})}", flush=True)


def report_facts(**facts: Any) -> None:
    print(f"\n{FACTS_PREFIX}{json.dumps(facts)}", flush=True)


def packed_rows(update: list[Episode], row_tokens: int) -> list[dict[str, list[int]]]:
    """Pack an update with our own packer, for peers that take packed rows. Padding is segment 0."""
    rows = []
    lengths = [sum(len(each.tokens) for each in episode.sequences()) for episode in update]
    for indices in assign_rows(lengths, row_tokens):
        cells = [
            (token, is_target and position > 0, position, segment)
            for segment, sequence in enumerate((each for index in indices for each in update[index].sequences()), 1)
            for position, (token, is_target) in enumerate(zip(*sequence[:2], strict=True))
        ]
        cells += [(0, False, position, 0) for position in range(row_tokens - len(cells))]
        rows.append(
            dict(
                zip(("tokens", "is_target", "positions", "segments"), map(list, zip(*cells, strict=True)), strict=True)
            )
        )
    return rows


def run_inference(grpo: Callable[[Job, str], None], others: Mapping[str, Callable[[Job], None]]) -> None:
    """Run the job on the command line with the function for its task. GRPO also gets a folder for its run."""
    if (job := Job.from_command_line()).task != "grpo":
        return others[job.task](job)
    with tempfile.TemporaryDirectory() as folder:
        grpo(job, folder)
