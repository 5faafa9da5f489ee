"""How a run's `model.lora` and `model.quantize` relate to the model that it starts from."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, get_args

from horizonlm_base.errors import UserError
from configs.schema import LoraConfig
from configs.schema.model import Projection
from models.architecture import Adapter, Architecture
from models.hf.peft_reader import MERGE_IN_PEFT
from models.quantized_weights import QuantizedWeights
from trainers.storage.stored_model import StoredModel

BEGAN_ADAPTED = "began_with_an_adapter"
"""In the metadata of a run that went on training a PEFT adapter."""


def with_adapters_of(origin: StoredModel | None, architecture: Architecture, lora: LoraConfig | None) -> Architecture:
    """With the adapters that a LoRA run takes over from `origin`, if it takes any."""
    if not (origin and origin.is_adapter and lora):
        return architecture
    if foreign := [each.module for each in origin.adapters if each.module not in get_args(Projection)]:
        raise UserError(f"{origin.label} adapts {foreign[0]}, which model.lora cannot train. {MERGE_IN_PEFT}")
    ranks = {each.module: each.rank for each in origin.adapters}
    alphas = {each.module: each.alpha for each in origin.adapters}
    agrees = {
        "rank": lora.rank in ranks.values(),
        "alpha": lora.alpha in alphas.values(),
        "modules": set(lora.modules) == ranks.keys(),
        "ranks": lora.ranks.items() <= ranks.items(),
        "alphas": lora.alphas.items() <= alphas.items(),
    }
    for key in (key for key in agrees if not agrees[key] and getattr(lora, key) != getattr(LoraConfig(), key)):
        raise UserError(
            f"model.lora.{key} is {getattr(lora, key)}, and the run would go on training {origin.label}, which has "
            f"{describe_adapters(origin.adapters)}. Leave the key out; 'model.lora={{}}' turns LoRA on. For new "
            "adapters, start from the merge that tools.export writes."
        )
    return dataclasses.replace(architecture, adapters=origin.adapters)


def lora_keys(adapters: Sequence[Adapter]) -> dict[str, Any]:
    """Those of a `LoraConfig` that gives `adapters`."""
    _, rank, alpha = adapters[0]
    return {
        "rank": rank,
        "alpha": alpha,
        "modules": [each.module for each in adapters],
        "ranks": {each.module: each.rank for each in adapters if each.rank != rank},
        "alphas": {each.module: each.alpha for each in adapters if each.alpha != alpha},
    }


def describe_adapters(adapters: Sequence[Adapter]) -> str:
    groups: dict[tuple[int, float], list[str]] = {}
    for module, rank, alpha in adapters:
        groups.setdefault((rank, alpha), []).append(module)
    return "; ".join(f"rank {rank} and alpha {alpha:g} on {', '.join(own)}" for (rank, alpha), own in groups.items())


def keeps_adapters_apart(metadata: dict[str, Any]) -> bool:
    """Whether a run went on with the adapters of its `initialization`. If not, their merge was its base."""
    return metadata.get(BEGAN_ADAPTED, False) or metadata["config"]["trainer"]["checkpoint"]["load_state"]


def as_the_run_held(origin: StoredModel, metadata: dict[str, Any]) -> StoredModel:
    """What a run began with, quantised if the run did that."""
    if not (codec := metadata["config"].get("model", {}).get("quantize")):
        return origin
    is_apart = keeps_adapters_apart(metadata)
    held = dataclasses.replace(origin.architecture, adapters=origin.adapters if is_apart else (), quantization=codec)
    parts = functools.cache(lambda: QuantizedWeights(origin.parts() if is_apart else origin.weights(), held))
    return origin.holding(held, parts, metadata["compute_dtype"])
