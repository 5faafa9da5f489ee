"""The one place that names the objectives and the model families, and the defaults that released configs hold."""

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
"""The first is that of a config without `trainer._target_`."""

FAMILIES = (
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "qwen3_5_text",
    "gemma3_text",
    "gemma4_text",
    "smollm3",
    "olmo2",
    "olmo3",
    "phi3",
    "mixtral",
    "qwen3_moe",
    "qwen3_5_moe_text",
)
"""Each has a file in `models/families`. The first is that of a config without `model_type`."""

DECODER = "models.llama.LlamaForCausalLM"

FIRST_RELEASES_KEYS = {
    "trainer.aux_loss_weight": 0.0,
    "trainer.beta": 0.1,
    "trainer.loss_type": "sigmoid",
    "trainer.discopop_tau": 0.05,
    "trainer.rpo_alpha": None,
    "trainer.use_weighting": False,
    "trainer.reference_free": False,
    "trainer.ref_model": None,
    "trainer.sync_ref_model": False,
    "trainer.ref_model_mixup_alpha": 0.6,
    "trainer.ref_model_sync_steps": 512,
    "trainer.precompute_ref_log_probs": False,
    "trainer.ref_cache_dir": None,
    "data.collator.max_prompt_length": None,
    "data.collator.max_completion_length": None,
    "data.collator.overlong": "auto",
    "data.collator.loss_on": "auto",
    "data.collator.cluster_length": 1,
}
"""In the first release every config had the keys of all objectives, and those of the others at these values."""


def target_of(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def objective_class(target: str) -> Any:
    """Only a shipped one, since a `_target_` may come from a downloaded file."""
    module, _, name = OBJECTIVES[OBJECTIVES.index(target)].rpartition(".")
    return getattr(importlib.import_module(module), name)


def shipped_ancestor(trainer: type) -> str | None:
    return next((target for target in map(target_of, trainer.__mro__) if target in OBJECTIVES), None)
