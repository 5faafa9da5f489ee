"""Suite `accelerator`: training a real model's shape with random weights, compared with a PyTorch loop or with TRL."""

import argparse
import string
from pathlib import Path
from typing import Any

import numpy as np

from horizonlm_base.errors import UserError
from horizonlm_base.location import locate
from models.architecture import Architecture
from models.hf.config import architecture_from_hf, read_json
from tools.benchmarks.byte_tokenizer import byte_tokenizer
from tools.benchmarks.harness import OURS, Comparison, System
from tools.benchmarks.synthetic import (
    LLAMA_3_2_1B,
    QWEN3_30B_IN_PART,
    random_documents,
    random_episodes,
    random_pairs,
    write_random_model,
)
from tools.benchmarks.systems.job import Episode, Task

_EPISODES, _DOCUMENTS, _DOCUMENT_TOKENS = 1024, 16, 32768
_PROMPTS, _GROUP, _PROMPT_LETTERS, _ANSWER_TOKENS = 32, 8, 180, 2048


def run(options: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    if options.document_tokens and options.task != "long":
        raise UserError(f"--task {options.task} has no documents. Remove --document-tokens, or give --task long.")
    if options.max_tokens and options.task != "grpo":
        raise UserError(f"--task {options.task} samples no answers. Remove --max-tokens, or give --task grpo.")
    architecture, rng = _architecture(options), np.random.default_rng(0)
    longest, vocabulary = options.document_tokens or _DOCUMENT_TOKENS, architecture.vocab_size
    if options.task == "long" and not 2 <= longest <= architecture.context_length:
        raise UserError(f"Set --document-tokens between 2 and the model's context of {architecture.context_length}.")
    write_random_model(architecture, locate(scratch))
    if options.task == "grpo":
        return _run_grpo(options, scratch, vocabulary, rng) | {"task": options.task}

    def update() -> list[Episode]:
        if options.task == "long":
            return random_documents(options.episodes or _DOCUMENTS, longest, vocabulary, rng)
        if options.task == "dpo":
            return random_pairs(1, options.episodes or _EPISODES, 1.0, vocabulary, rng)
        return random_episodes(options.episodes or _EPISODES, vocabulary, rng)

    updates = [update() for _ in range(1 + options.updates)]
    systems = {OURS: System("ours"), "transformers": System("torch_loop", _torch_choices(options.task, longest))}
    trained: Task = "sft" if options.task in ("long", "experts") else options.task
    return Comparison(scratch, updates, options, scratch, trained).run(systems) | {"task": options.task}


def _run_grpo(options: argparse.Namespace, scratch: Path, vocabulary: int, rng: np.random.Generator) -> dict[str, Any]:
    """A random model draws all tokens about equally often. The mean answer is a quarter of the limit."""
    from tools.benchmarks.rollouts import SamplingComparison, add_stop_tokens  # The other tasks need no data libraries.

    limit, tokenizer = options.max_tokens or _ANSWER_TOKENS, byte_tokenizer()
    tokenizer.save_pretrained(scratch)
    add_stop_tokens(scratch, range(0, vocabulary, max(2, limit // 4)))

    def prompt() -> Episode:
        chat = [{"role": "user", "content": "".join(rng.choice(list(string.ascii_lowercase), _PROMPT_LETTERS))}]
        tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        return Episode(tokens, [False] * len(tokens))

    updates = [[prompt() for _ in range(options.episodes or _PROMPTS)] for _ in range(1 + options.updates)]
    sizes: dict[str, list[Any]] = {"group": [_GROUP], "max_tokens": [limit]}
    engines = ["generate", "continuous", "static cache", "vllm"]
    peer = System("torch_inference", sizes | {"engine": engines, "precision": ["bfloat16"], "batch": [4, 8, 16]})
    systems = {OURS: System("our_inference", sizes), "trl": peer}
    return SamplingComparison(scratch, updates, options, scratch, "grpo").run(systems)


def _architecture(options: argparse.Namespace) -> Architecture:
    if not options.model:
        return QWEN3_30B_IN_PART if options.task == "experts" else LLAMA_3_2_1B
    architecture = architecture_from_hf(read_json(Path(options.model, "config.json")), options.model)
    if options.task == "experts" and architecture.experts is None:
        raise UserError(f"{options.model} has no experts. Give --task experts a mixture, or leave out --model.")
    return architecture


def _torch_choices(task: str, document_tokens: int) -> dict[str, list[Any]]:
    """List the peer's settings in the order of the search. The first values are those that surely fit."""
    attention, compiled = ["varlen", "flex_attention", "sdpa"], [True, False]
    if task == "long":
        return {
            "attention": [*attention, "sdpa_by_sequence"],
            "logit_chunk": [4096, 8192, None],
            "checkpoint_every": [1, 2, 4, None],
            "row_tokens": [document_tokens, 2 * document_tokens],
            "compiled": compiled,
        }
    if task == "experts":
        # `deepgemm` has no backward pass, and `batched_mm` copies an expert's weights for each token.
        return {
            "attention": attention,
            "experts": ["grouped_mm", "sonicmoe", "eager"],
            "row_tokens": [16384, 8192, 32768, 65536],
            "checkpoint_every": [None, 1],
            "compiled": compiled,
        }
    return {"attention": attention, "row_tokens": [4096, 8192, 16384], "compiled": compiled}
