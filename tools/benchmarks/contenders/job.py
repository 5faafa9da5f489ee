"""The work that every contender does. A peer's own Python imports this, so it needs only NumPy."""

import json
import sys
import time
from pathlib import Path
from typing import Any, Literal, NamedTuple

from collators.packing import assign_rows

UPDATE_MARK, FACTS_MARK = "UPDATE ", "FACTS "
LR, B1, B2, EPS, MAX_GRAD_NORM = 3e-5, 0.9, 0.95, 1e-6, 1.0
"""AdamW without weight decay, on float32 masters."""
RL_LR = 1e-6
"""So small that the answers stay those of the first model."""
LORA_RANK, LORA_ALPHA, BETA = 16, 32, 0.1
Task = Literal["horizon", "sft", "lora", "dpo", "generate", "grpo", "choices", "passes"]
"""`horizon` freezes the embedding and the head, `lora` adapts all projections, and the others train everything.
`passes` adds up the gradients of `sft`, with no optimizer."""


class Episode(NamedTuple):
    tokens: list[int]
    is_target: list[bool]
    rejected_start: int | None = None
    """In a preference pair, which is the prompt, the chosen answer and the rejected one."""

    def pair_parts(self) -> tuple[list[int], list[int], list[int]]:
        chosen, rejected = self.is_target.index(True), self.rejected_start
        return self.tokens[:chosen], self.tokens[chosen:rejected], self.tokens[rejected:]

    def sequences(self) -> list["Episode"]:
        """For a peer that cannot share a prompt, a pair is two."""
        if self.rejected_start is None:
            return [self]
        prompt, *answers = self.pair_parts()
        return [Episode(prompt + answer, [False] * len(prompt) + [True] * len(answer)) for answer in answers]


class Job(NamedTuple):
    model: str
    """A Hugging Face folder."""
    updates: list[list[Episode]]
    setting: dict[str, Any]
    task: Task

    @classmethod
    def from_command_line(cls) -> "Job":
        model, updates, setting, task = json.loads(Path(sys.argv[1]).read_text())
        return cls(model, [[Episode(*episode) for episode in update] for update in updates], setting, task)

    def model_config(self) -> dict[str, Any]:
        return json.loads(Path(self.model, "config.json").read_text())


def reward(answers: list[list[int]]) -> list[float]:
    """It takes no time, and differs within every group, so that no answer can be left out of the update."""
    return [sum(tokens) % 1009 / 1009 for tokens in answers]


def report_update(loss: float, **facts: Any) -> None:
    """Call this once an update's weights are computed, not when they are merely dispatched."""
    print(f"\n{UPDATE_MARK}{json.dumps({'loss': loss, 'time': time.time(), **facts})}", flush=True)


def report_facts(**facts: Any) -> None:
    print(f"\n{FACTS_MARK}{json.dumps(facts)}", flush=True)


def packed_rows(update: list[Episode], row_tokens: int) -> list[dict[str, list[int]]]:
    """For peers that take packed rows: our own packer's, padded with segment 0."""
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
