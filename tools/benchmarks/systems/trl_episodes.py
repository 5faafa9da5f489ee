"""TRL's `GRPOTrainer` on the environment of the suite `episodes`."""

import time
from pathlib import Path
from typing import Any

import datasets
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer
from trl.chat_template_utils import qwen3_template


def time_rollouts(
    model: Path, rows: list[Any], environment: type, updates: int, out: Path, *, group: int, calls: int, max_tokens: int
) -> list[float]:
    """Return the seconds that each update spent on sampling and on calls."""
    seconds = []

    class Timed(GRPOTrainer):
        def _generate(self, prompts: list[Any]) -> Any:
            started, result = time.monotonic(), super()._generate(prompts)
            seconds.append(time.monotonic() - started)
            return result

    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.response_template = qwen3_template
    settings = GRPOConfig(
        str(out),
        num_generations=group,
        per_device_train_batch_size=len(rows) * group,
        max_completion_length=max_tokens,
        max_tool_calling_iterations=calls,
        max_steps=updates,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        bf16=False,
    )
    data = datasets.Dataset.from_list(rows)
    Timed(
        str(model), args=settings, train_dataset=data, processing_class=tokenizer, environment_factory=environment
    ).train()
    return seconds
