"""Suite `accelerator`: training Llama-3.2-1B's shape with random weights, compared with a PyTorch loop."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from horizonlm_base.location import locate
from models.hf.config import architecture_from_hf, read_json
from tools.benchmarks.harness import OURS, Comparison, System
from tools.benchmarks.synthetic import LLAMA_3_2_1B, random_episodes, random_pairs, write_random_model
from tools.benchmarks.systems.job import Episode

_TORCH_CHOICES: dict[str, list[Any]] = {
    "attention": ["varlen", "flex_attention", "sdpa"],
    "row_tokens": [4096, 8192, 16384],
    "compiled": [True, False],
}


def run(options: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    architecture, rng = LLAMA_3_2_1B, np.random.default_rng(0)
    if options.model:
        architecture = architecture_from_hf(read_json(Path(options.model, "config.json")), options.model)
    write_random_model(architecture, locate(scratch))

    def update() -> list[Episode]:
        if options.task == "dpo":
            return random_pairs(1, options.episodes, 1.0, architecture.vocab_size, rng)
        return random_episodes(options.episodes, architecture.vocab_size, rng)

    updates = [update() for _ in range(1 + options.updates)]
    systems = {
        OURS: System("ours"),
        "transformers": System("torch_loop", _TORCH_CHOICES),
    }
    return Comparison(scratch, updates, options, scratch, options.task).run(systems) | {"task": options.task}
