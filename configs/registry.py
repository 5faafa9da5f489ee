"""The registry of the shipped objectives and model families."""

import importlib
from typing import Any

OBJECTIVES = (
    "trainers.horizon_lm_trainer.HorizonLMTrainer",
    "trainers.sft_trainer.SFTTrainer",
    "trainers.pretrain_trainer.PretrainTrainer",
    "trainers.dpo_trainer.DPOTrainer",
    "trainers.grpo_trainer.GRPOTrainer",
    "trainers.distill_trainer.DistillTrainer",
    "trainers.reward_trainer.RewardTrainer",
    "trainers.kto_trainer.KTOTrainer",
    "trainers.simpo_trainer.SimPOTrainer",
    "trainers.orpo_trainer.ORPOTrainer",
)
"""These are the values of `trainer._target_`. The first is the default."""

FAMILIES = (
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "qwen3_5_text",
    "gemma3_text",
    "gemma4_text",
    "gemma4_unified_text",
    "ministral3",
    "granite",
    "granitemoehybrid",
    "smollm3",
    "olmo2",
    "olmo3",
    "phi3",
    "mixtral",
    "qwen3_moe",
    "qwen3_5_moe_text",
    "qwen3_next",
    "gpt_oss",
)
"""These are the values of `model.model_type`, each with a file in `models/families`. The first is the default."""

DECODER = "models.llama.LlamaForCausalLM"


def target_of(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def objective_class(target: str) -> Any:
    """Import a shipped trainer class. No other is imported, since a `_target_` may come from a downloaded file."""
    module, _, name = OBJECTIVES[OBJECTIVES.index(target)].rpartition(".")
    return getattr(importlib.import_module(module), name)


def shipped_ancestor(trainer: type) -> str | None:
    """Return the `_target_` of the shipped trainer that this class is or derives from, if there is one."""
    return next((target for target in map(target_of, trainer.__mro__) if target in OBJECTIVES), None)
