"""Suite `accelerator`: Llama-3.2-1B's shape with random weights, beside a PyTorch loop. It downloads nothing."""

import argparse
import json
import zlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from configs.schema import RopeConfig
from models.architecture import Architecture
from models.hf.config import architecture_from_hf, architecture_to_hf, read_json
from models.hf.writer import entries_of, safetensors_files
from models.weights import Index
from tools.benchmarks.contenders.job import Episode
from tools.benchmarks.episodes import random_episodes, random_pairs
from tools.benchmarks.race import OURS, Contender, Race
from trainers.storage.location import Location, locate

LLAMA_3_2_1B = Architecture(
    vocab_size=128256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=64,
    max_position_embeddings=131072,
    rope=RopeConfig(theta=500000.0, factor=32.0),
    rms_norm_eps=1e-5,
    tie_word_embeddings=True,
)
_TORCH_CHOICES: dict[str, list[Any]] = {
    "attention": ["varlen", "flex_attention", "sdpa"],
    "row_tokens": [4096, 8192, 16384],
    "compiled": [True, False],
}


class _RandomWeights:
    def __init__(self, architecture: Architecture) -> None:
        self.outer_axes: dict[str, int] = {}
        self.types = {
            path: jax.ShapeDtypeStruct(shape, jnp.bfloat16) for path, shape in architecture.parameter_shapes().items()
        }

    def read(self, path: str, index: Index) -> np.ndarray:
        shape = [len(range(size)[part]) for size, part in zip(self.types[path].shape, index, strict=True)]
        chance = np.random.default_rng(zlib.crc32(f"{path}{index}".encode()))
        return 0.02 * chance.standard_normal(shape, np.float32) + path.endswith("/scale")


def write_random_model(architecture: Architecture, folder: Location) -> None:
    (folder / "config.json").write(json.dumps(architecture_to_hf(architecture)).encode())
    for name, content in safetensors_files(
        entries_of(_RandomWeights(architecture), architecture, jnp.bfloat16)
    ).items():
        (folder / name).write_stream(content)


def run(options: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    architecture, chance = LLAMA_3_2_1B, np.random.default_rng(0)
    if options.model:
        architecture = architecture_from_hf(read_json(Path(options.model, "config.json")), options.model)
    write_random_model(architecture, locate(scratch))

    def update() -> list[Episode]:
        if options.task == "dpo":
            return random_pairs(1, options.episodes, 1.0, architecture.vocab_size, chance)
        return random_episodes(options.episodes, architecture.vocab_size, chance)

    updates = [update() for _ in range(1 + options.updates)]
    contenders = {
        OURS: Contender("ours"),
        "transformers": Contender("torch_loop", _TORCH_CHOICES),
    }
    return Race(scratch, updates, options, scratch, options.task).run(contenders) | {"task": options.task}
