"""Suites `horizon`, `sft`, `lora` and `dpo`: training a real model on this CPU, compared with TRL and others."""

import argparse
import itertools
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from horizonlm_base.errors import UserError, log
from collators.chat.tokenizer import load_tokenizer
from collators.horizon import HorizonCollator
from collators.sources.opening import open_source
from configs.schema import DatasetConfig
from horizonlm_store.stored_model import StoredModel, open_model
from sharding.platforms import cpu_multiplies_bfloat16
from tools.benchmarks.harness import ALLOCATORS, OURS, Comparison, System
from tools.benchmarks.synthetic import MAX_LENGTH, random_pairs, write_conversations
from tools.benchmarks.systems.job import Episode

_TRL_BATCHING = [(1, False), (2, False), (4, False), (8, False), (2, True), (4, True)]
# Where the CPU only emulates bfloat16, a PyTorch update in it takes an hour.
PRECISIONS = ["bfloat16", "float32"] if cpu_multiplies_bfloat16() else ["float32"]


def open_for_peers(name: str) -> StoredModel:
    """Open a Hugging Face model, and download its weights so that the peers can read them."""
    model = open_model(name)
    if model.checkpoint:
        raise UserError("The peers read only Hugging Face folders. Export the checkpoint first.")
    model.weights()
    return model


def run(options: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    model = open_for_peers(options.model)
    folder, count = model.tokenizer_folder(), 1 + options.updates
    if options.suite == "dpo":
        episodes = random_pairs(count, options.episodes, options.prompt_share, model.architecture.vocab_size)
    else:
        tokenizer = load_tokenizer(folder, options.model)
        data = options.data or str(write_conversations(scratch / "rows.jsonl", tokenizer, count, options.episodes))
        episodes = _read_episodes(data, tokenizer, count * options.episodes)
    updates = [episodes[first : first + options.episodes] for first in range(0, len(episodes), options.episodes)]
    return Comparison(folder, updates, options, scratch, options.suite).run(_systems(options))


def _systems(options: argparse.Namespace) -> dict[str, System]:
    allocators = list(ALLOCATORS)
    batching = [each for each in _TRL_BATCHING if options.suite != "dpo" or not each[1]]  # TRL's DPO cannot pack.
    systems = {
        OURS: System("ours", {"allocator": ["huge pages"]}),
        "trl": System("trl_trainers", {"allocator": allocators, "batching": batching, "precision": PRECISIONS}),
    }
    if options.suite != "horizon":
        return systems
    return systems | {
        "padded": System("ours", {"allocator": ["huge pages"], "padded": [True]}),
        "tunix": System("tunix_peft", {"allocator": allocators, "precision": PRECISIONS}, options.tunix_python),
    }


def _read_episodes(path: str, tokenizer: Any, count: int) -> list[Episode]:
    collator, notices = HorizonCollator(HorizonCollator.Keys(max_length=MAX_LENGTH), tokenizer, 0.0), Counter[str]()
    episodes = []
    for record in itertools.islice(open_source(DatasetConfig(path=path)), count):
        (example,) = collator([record], notices)
        is_target = np.isin(np.arange(len(example.tokens)), example.targets.sources + 1)
        episodes.append(Episode(example.tokens.tolist(), is_target.tolist()))
    if len(episodes) < count:
        raise UserError(f"{path} has {len(episodes)} rows, and the benchmark needs {count}. Lower --episodes.")
    for notice, times in notices.items():
        log.warning(f"{times} {notice}.")
    return episodes
