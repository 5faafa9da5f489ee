"""Telling a file's format by its keys."""

from collections.abc import Callable
from typing import NamedTuple

from horizonlm_base.errors import UserError
from configs.keys import keys_of
from configs.registry import OBJECTIVES, objective_class
from tools.importing import axolotl, controlllm, easydel, horizon, llama_factory, pandallm, trl_arguments, trl_run
from tools.importing.ledger import CARRIED, DEAD, SAME, UNKNOWN, UNNEEDED, Ledger


class _Format(NamedTuple):
    name: str
    signs: str
    """Any one of these keys tells it."""
    translate: Callable[[Ledger], None] | None = None
    needs: tuple[str, ...] = ()
    """A key of each, since other trainers may have borrowed a sign."""


# The most specific first: most of them also have keys of `TrainingArguments`, and mean another run by the rest.
_FORMATS = (
    _Format("a checkpoint's metadata", "config.trainer.global_batch_size", horizon.translate),
    _Format("a TRL run's summary", "trainer_args.learning_rate", trl_run.translate),
    _Format("ControlLLM", "batch_size_training batching_strategy", controlllm.translate),
    _Format("PandaLLM", "read_tensor._target_ collator.max_seq_length", pandallm.translate),
    _Format("EasyDeL", "total_batch_size trainer_config_class", easydel.translate),
    _Format("ms-swift", "train_type tuner_type sft_type rlhf_type"),
    _Format("torchtune", "model._component_"),
    _Format(
        "Axolotl",
        "base_model sequence_len micro_batch_size lora_target_linear sample_packing",
        axolotl.translate,
        ("base_model", "datasets pretraining_dataset"),
    ),
    _Format(
        "LLaMA-Factory",
        "finetuning_type cutoff_len stage lora_target dataset_dir template",
        llama_factory.translate,
        ("model_name_or_path", "dataset"),
    ),
    _Format("TRL's PPO, RLOO or online DPO", "num_ppo_epochs rloo_k reward_clip_range missing_eos_penalty"),
    _Format("TRL's CPO or SimPO", "cpo_alpha simpo_gamma"),
    _Format("TRL or TrainingArguments", trl_arguments.SIGNS, trl_arguments.translate),
)
_BY_HAND = "No recipe was written. Start from name=sft: given one of this file's keys, the command names ours for it."


def translate(ledger: Ledger) -> None:
    if (found := next((each for each in _FORMATS if ledger.source.keys() & each.signs.split()), None)) is None:
        names = "; ".join(each.name for each in _FORMATS if each.translate)
        raise UserError(f"The file's keys are of no known format. The formats are: {names}.")
    signs = ", ".join(sorted(ledger.source.keys() & found.signs.split()))
    if found.translate is None:
        raise UserError(f"By {signs}, this is a config of {found.name}, which cannot be imported. {_BY_HAND}")
    if absent := [" or ".join(keys.split()) for keys in found.needs if not ledger.has(keys)]:
        raise UserError(f"By {signs}, this is a config of {found.name}, but it lacks {'; '.join(absent)}. {_BY_HAND}")
    ledger.format_name = found.name
    if ledger.objective and found.translate not in (trl_arguments.translate, trl_run.translate):
        raise UserError(f"--objective is for TRL's arguments, and this file is read as {found.name}. Leave it out.")
    if ledger.dataset_info and found.translate is not llama_factory.translate:
        raise UserError(f"--dataset-info is for LLaMA-Factory, and this file is read as {found.name}. Leave it out.")
    found.translate(ledger)
    ledger.prefix = ""
    ledger.must_be("*", UNKNOWN)
    _follow_references(ledger)
    _spell_out_the_originals_ways(ledger)


def _follow_references(ledger: Ledger) -> None:
    """A key that the trainer never reads still counts if another takes its value by `${…}`."""
    for user, keys in ledger.references.items():
        fate, reason = ledger.fates.get(user, (DEAD, ""))
        weaker = (DEAD, UNNEEDED, SAME) if fate == CARRIED else () if fate == DEAD else (DEAD,)
        ledger.fates |= {key: (fate, reason) for key in keys if key in ledger.fates and ledger.fates[key][0] in weaker}


def _spell_out_the_originals_ways(ledger: Ledger) -> None:
    """Every other trainer warms up from 0, and makes one example of a conversation."""
    for key, updates in list(ledger.recipe.items()):
        if key.startswith("trainer.groups.") and key.endswith(".warmup_steps") and updates:
            ledger.recipe.setdefault(key.removesuffix("warmup_steps") + "initial_lr", 0.0)
    target, per_turn = ledger.recipe.get("trainer._target_"), "data.collator.example_per_turn"
    has_only_prompts = ledger.recipe.get("trainer.on_policy") == 1
    if target in OBJECTIVES and per_turn in keys_of(objective_class(target)) and not has_only_prompts:
        ledger.recipe.setdefault(per_turn, False)
