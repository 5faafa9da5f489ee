"""Suite `experts`: whether a mixture's passes cost by the experts that are chosen, on this CPU."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from horizonlm_base.errors import log
from configs.schema import ArchitectureConfig
from models.resolution import resolve_architecture
from tools.benchmarks.accelerator import write_random_model
from tools.benchmarks.contenders.job import Episode
from tools.benchmarks.cpu import PRECISIONS
from tools.benchmarks.race import ALLOCATORS, OURS, Contender, Race
from trainers.storage.location import locate

_VOCABULARY, _LENGTH = 1024, 256  # the head then takes no time, and attention little


def run(options: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    shape = 1 + options.updates, max(1, options.tokens // _LENGTH), _LENGTH
    texts = np.random.default_rng(0).integers(0, _VOCABULARY, shape).tolist()
    updates = [[Episode(tokens, [False] + [True] * (_LENGTH - 1)) for tokens in update] for update in texts]
    theirs: dict[str, list] = {
        "experts": ["grouped_mm", "eager"],
        "sequences": [16, 32, 8],
        "allocator": list(ALLOCATORS),
    }
    contenders = {
        OURS: Contender("ours", {"allocator": ["huge pages"]}),
        "transformers": Contender("torch_passes", theirs | {"precision": PRECISIONS}),
    }
    races = {}
    for count in options.experts:
        log.info(f"With {options.chosen} of {count} experts:")
        (folder := scratch / f"{count}-experts").mkdir()
        write_random_model(resolve_architecture(_shape(options, count)), locate(folder))
        races[count] = Race(folder, updates, options, scratch, "passes").run(contenders)
    few, many = (races[count]["contenders"] for count in options.experts)
    slowdowns = {name: few[name]["tokens_per_second"] / many[name]["tokens_per_second"] for name in few.keys() & many}
    for name, slowdown in slowdowns.items():
        log.info(f"With the many experts, {name} takes {slowdown:.2f} times as long.")
    failure = next((race["failure"] for race in races.values() if race["failure"]), None)
    return {"by_experts": races, "slowdowns": slowdowns, "failure": failure}


def _shape(options: argparse.Namespace, experts: int) -> ArchitectureConfig:
    """Two layers in the proportions of Qwen3-30B-A3B's."""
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
