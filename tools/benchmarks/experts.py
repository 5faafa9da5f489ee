"""Suite `experts`: whether a mixture of experts costs by the experts chosen or by all of them, on this CPU."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from horizonlm_base.errors import log
from horizonlm_base.location import locate
from configs.schema import ArchitectureConfig
from models.architecture import resolve_architecture
from tools.benchmarks.cpu import PRECISIONS
from tools.benchmarks.harness import ALLOCATORS, OURS, Comparison, System
from tools.benchmarks.synthetic import write_random_model
from tools.benchmarks.systems.job import Episode

_VOCABULARY, _LENGTH = 1024, 256  # At these sizes, the head and attention take little time.


def run(options: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    shape = 1 + options.updates, max(1, options.tokens // _LENGTH), _LENGTH
    texts = np.random.default_rng(0).integers(0, _VOCABULARY, shape).tolist()
    updates = [[Episode(tokens, [False] + [True] * (_LENGTH - 1)) for tokens in update] for update in texts]
    theirs: dict[str, list] = {
        "experts": ["grouped_mm", "eager"],
        "sequences": [16, 32, 8],
        "allocator": list(ALLOCATORS),
    }
    systems = {
        OURS: System("ours", {"allocator": ["huge pages"]}),
        "transformers": System("torch_loop", theirs | {"precision": PRECISIONS}),
    }
    results = {}
    for count in options.experts:
        log.info(f"With {options.chosen} of {count} experts:")
        (folder := scratch / f"{count}-experts").mkdir()
        write_random_model(resolve_architecture(_shape(options, count)), locate(folder))
        results[count] = Comparison(folder, updates, options, scratch, "passes").run(systems)
    few, many = (results[count]["contenders"] for count in options.experts)
    slowdowns = {name: few[name]["tokens_per_second"] / many[name]["tokens_per_second"] for name in few.keys() & many}
    for name, slowdown in slowdowns.items():
        log.info(f"With the many experts, {name} takes {slowdown:.2f} times as long.")
    failure = next((result["failure"] for result in results.values() if result["failure"]), None)
    return {"by_experts": results, "slowdowns": slowdowns, "failure": failure}


def _shape(options: argparse.Namespace, experts: int) -> ArchitectureConfig:
    """Describe a model of two layers in the proportions of Qwen3-30B-A3B."""
    width = options.width
    return ArchitectureConfig(
        model_type="qwen3_moe",
        vocab_size=_VOCABULARY,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=2,
        num_attention_heads=width // 32,
        num_key_value_heads=max(1, width // 256),
        head_dim=64,
        options={
            "num_experts": experts,
            "num_experts_per_tok": options.chosen,
            "moe_intermediate_size": 3 * width // 8,
            "norm_topk_prob": True,
        },
    )
