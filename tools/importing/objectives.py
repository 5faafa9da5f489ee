"""Translates the keys of each objective, under TRL's names. The table at the end has what is particular to each."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, get_args

from horizonlm_base.errors import UserError
from configs import registry
from tools.importing import data
from tools.importing.foreign import (
    CARRIED,
    DIFFERENT,
    IGNORED,
    OFF,
    PRECISION,
    SAME,
    UNNEEDED,
    UNSUPPORTED,
    ForeignConfig,
)
from trainers.dpo_trainer import LossType

GKD_KEYS = "lmbda seq_kd max_new_tokens"
"""These keys show that a file is a `GKDConfig`, which has other defaults than `DistillationConfig`."""
TEXT_PROMPTS_NOTE = "If your prompts are text, the original gave them no template: data.collator.chat_template=none."
_OFF_BY_DEFAULT_IN_DPO = """label_smoothing rpo_alpha use_weighting reference_free precompute_ref_log_probs
    sync_ref_model"""
_SAME_IN_GRPO = """num_generations num_generations_eval temperature top_p beta epsilon epsilon_high scale_rewards
    num_iterations mask_truncated_completions importance_sampling_level reward_weights"""
_GRPO_LOSSES = ("dapo", "grpo", "dr_grpo", "cispo")
_TAGS = (r"<think>\n", r"\n</think>\n", r"\n<answer>\n", r"\n</answer>")
_BUILT_IN_REWARDS: dict[str, list[Any]] = {
    "accuracy_reward": ["math"],
    "think_format_reward": [{"name": "regex", "pattern": r"(?s)\A<think>(?!.*<think>).*</think>"}],
    "accuracy": ["math"],
    "format": [{"name": "regex", "pattern": r"(?sm)\A<think>\n.*?\n</think>\n<answer>\n.*?\n</answer>$"}],
    "tag_count": [{"name": "regex", "pattern": rf"(?s)\A(?!(?:.*?{tag}){{2}}).*?{tag}"} for tag in _TAGS],
}
"""Each of TRL's and open-r1's rewards is the mean of these of ours."""


@dataclass(frozen=True)
class Objective:
    """How one objective's keys are translated, and how TRL's trainer for it behaves."""

    carry_keys: Callable[[ForeignConfig], None] = lambda config: None
    signs: str = ""
    """Any of these keys shows that a file of TRL's is for this objective, and so does any of `loss_types`."""
    loss_types: tuple[str, ...] = ()
    learning_rate: float = 1e-6
    defaults: dict[str, Any] = field(default_factory=dict)
    """These are TRL's defaults where they differ from those of `TrainingArguments`."""
    disables_dropout: bool = False
    samples_answers: bool = False
    splits_pairs: bool = False
    """TRL makes two rows of each preference pair."""


def carry_objective(config: ForeignConfig, name: str, keys: str = "") -> None:
    """Select the objective, which `keys` chose, and carry its own keys."""
    emit_target(config, name, keys)
    if OBJECTIVES[name].disables_dropout:
        config.defaults[f"{config.prefix}disable_dropout"] = True
    OBJECTIVES[name].carry_keys(config)


def emit_target(config: ForeignConfig, name: str, keys: str = "") -> None:
    config.emit("trainer._target_", next(each for each in registry.OBJECTIVES if f".{name}_trainer." in each), keys)


def _carry_sft(config: ForeignConfig) -> None:
    if config.number("label_smoothing_factor", 0):
        config.carry("label_smoothing_factor", "trainer.label_smoothing")


def _carry_dpo(config: ForeignConfig) -> None:
    carry_dpo_loss(config)
    config.require_off("f_divergence_type loss_weights", "there is one loss, on plain log-ratios", "reverse_kl", [1.0])
    is_alpha = config.get("f_divergence_type") == "alpha_divergence"
    config.mark_feature("f_alpha_divergence_coef", "that divergence", is_alpha)


def carry_dpo_loss(config: ForeignConfig) -> None:
    """Carry the keys of DPO's loss and reference model, which TRL and EasyDeL spell alike."""
    config.carry("beta", "trainer.beta", 0.1)
    if (loss := config.single("loss_type", "sigmoid")) in get_args(LossType):
        config.emit("trainer.loss_type", loss, "loss_type")
    config.mark("loss_type", UNSUPPORTED, "only one loss of a single pair can be used")
    for key in ("max_prompt_length", "max_completion_length"):
        config.carry(key, f"data.collator.{key}")
    for key in _OFF_BY_DEFAULT_IN_DPO.split():
        if config.get(key) and config.prefix + key not in config.statuses:
            config.carry(key, f"trainer.{key}")
        config.mark(key, SAME, OFF)
    needs = {"discopop_tau": loss == "discopop"}
    needs |= dict.fromkeys(("ref_model_mixup_alpha", "ref_model_sync_steps"), config.flag("sync_ref_model"))
    for key, is_read in needs.items():
        if is_read and config.prefix + key not in config.statuses:
            config.carry(key, f"trainer.{key}")
        config.mark(key, *((SAME, OFF) if is_read else (IGNORED, "what it belongs to is off")))


def _carry_kto(config: ForeignConfig) -> None:
    _carry_beta_and_lengths(config)
    for key in ("loss_type", "desirable_weight", "undesirable_weight"):
        config.carry(key, f"trainer.{key}")
    config.mark("precompute_ref_log_probs", UNNEEDED, "the reference scores each update as it comes")
    _reject_synced_reference(config)


def _carry_simpo(config: ForeignConfig) -> None:
    _carry_beta_and_lengths(config)
    config.carry("simpo_gamma", "trainer.simpo_gamma", 0.5)


def carry_cpo(config: ForeignConfig) -> str:
    """Carry what CPO adds to DPO, which is to drop the reference, or to SimPO. Return the objective's name."""
    if config.get("loss_type") == "simpo":
        config.mark("loss_type", CARRIED, "trainer._target_")
        require_no_nll(config)
        return "simpo"
    config.emit("trainer.reference_free", True)
    config.emit("trainer.rpo_alpha", config.number("cpo_alpha", 1) or None, "cpo_alpha")
    config.mark("simpo_gamma", IGNORED, "it belongs to the loss simpo")
    return "dpo"


def require_no_nll(config: ForeignConfig) -> None:
    if config.number("cpo_alpha", 1):
        config.reject("cpo_alpha", "SimPO has no NLL term here, and the original's has one unless this is 0")


def _carry_reward(config: ForeignConfig) -> None:
    config.carry("center_rewards_coefficient", "trainer.center_rewards_coefficient")


def _reject_synced_reference(config: ForeignConfig) -> None:
    config.require_off("sync_ref_model", "only DPO's reference can follow the model")
    config.mark_feature("ref_model_mixup_alpha ref_model_sync_steps", "sync_ref_model", config.flag("sync_ref_model"))


def _carry_beta_and_lengths(config: ForeignConfig) -> None:
    config.carry("beta", "trainer.beta", 0.1)
    for key in ("max_prompt_length", "max_completion_length"):
        config.carry(key, f"data.collator.{key}")


def _carry_grpo(config: ForeignConfig) -> None:
    for key in _SAME_IN_GRPO.split():
        config.carry(key, f"trainer.{key}")
    if config.get("loss_type") in _GRPO_LOSSES:
        config.carry("loss_type", "trainer.loss_type")
    config.require_off("loss_type", f"the losses are {', '.join(_GRPO_LOSSES)}")
    if config.get("loss_type") == "cispo":
        config.recipe.pop("trainer.epsilon", None)
        config.mark("epsilon", UNNEEDED, "cispo has no lower bound")
    if config.get(key := "max_tool_calling_iterations") is not None:
        config.emit("trainer.max_turns", config.number(key, 0) + 1, key)  # The last turn's calls are not run.
    config.carry("log_completions", "trainer.log_rollouts")
    _count_prompts(config)
    _carry_rewards(config)
    _carry_prompt_order(config)
    _carry_sampling(config, "max_completion_length", 512)
    _reject_synced_reference(config)
    config.require_equal("top_entropy_quantile", "all tokens of an answer are trained on", 1)
    config.require_off("multi_objective_aggregation", "the rewards are summed first", "sum_then_normalize")
    if config.number("beta", 0) and not config.flag("use_bias_correction_kl", True):
        config.reject("use_bias_correction_kl", "the KL term is always weighed by the ratio to the sampling model")
    config.mark("use_bias_correction_kl", SAME, "the KL term is the same here")
    for loss in ("sapo", "vespo"):
        config.mark_feature(f"{loss}_*", f"the loss {loss}", config.get("loss_type") == loss)
    config.mark_feature("entropy_coef_* entropy_target", "use_adaptive_entropy", config.flag("use_adaptive_entropy"))


def _carry_distillation(config: ForeignConfig) -> None:
    config.emit_path("trainer.teacher", config.get(key := "teacher_model_name_or_path"), key, "the teacher")
    config.require_off("teacher_model_revision", "a teacher has no revision; download it, and give its folder", "main")
    with config.within("teacher_model_init_kwargs"):
        config.mark("*dtype", DIFFERENT, PRECISION)
        config.mark("attn_implementation device_map", UNNEEDED, "the teacher is loaded as the student is")
    config.require_equal("top_p", "the student samples from its whole distribution", 1)
    if config.has(GKD_KEYS):
        return _carry_gkd(config)
    config.emit("trainer.on_policy", 1)
    config.carry("beta", "trainer.beta", 1.0)
    config.carry("temperature", "trainer.temperature")
    _carry_prompt_order(config)
    _carry_sampling(config, "max_completion_length", 512)


def _carry_gkd(config: ForeignConfig) -> None:
    config.defaults[f"{config.prefix}disable_dropout"] = True
    config.carry("beta", "trainer.beta", 0.5)
    config.emit("trainer.on_policy", share := config.number("lmbda", 0.5), "lmbda")
    config.require_off("seq_kd", "the teacher samples no answers")
    config.require_off("dataset_text_field loss_type truncation_mode", "it is SFT's", "text", "nll", "keep_start")
    if not share:
        return config.mark_feature("temperature max_new_tokens", "sampling", config.flag("seq_kd"))
    if config.number("temperature", 0.9) != 1:
        config.reject(
            "temperature", "GKD's, by default 0.9, is for sampling alone; trainer.temperature is the loss's too"
        )
    config.mark("temperature", SAME, "it is 1")
    _carry_sampling(config, "max_new_tokens", 128)


def _count_prompts(config: ForeignConfig) -> None:
    """Convert the batch size from answers, which TRL counts, to prompts."""
    answers, group = config.recipe["trainer.global_batch_size"], config.count("num_generations", 8)
    if answers % group:
        raise UserError(
            f"An update of {answers} answers ({config.comments['trainer.global_batch_size']}) holds no whole number "
            f"of groups of {group}. Check --devices, which does not count those of a vLLM server."
        )
    config.emit(
        "trainer.global_batch_size", answers // group, comment=f"prompts: {answers} answers in groups of {group}"
    )
    same = {"generation_batch_size": answers, "steps_per_generation": config.count("gradient_accumulation_steps", 1)}
    for key, value in same.items():
        config.require_off(key, f"each update samples its own answers, {answers} with these --devices", value)


def _carry_rewards(config: ForeignConfig) -> None:
    """Carry the reward models and functions. `withhold_code` later takes out those that name code."""
    keys = "reward_model_name_or_path reward_funcs"
    models = [config.get("reward_model_name_or_path")] if config.get("reward_model_name_or_path") else []
    rewards = {name: _translate_reward(name) for name in config.words("reward_funcs")}
    if lacking := [name for name, entries in rewards.items() if not entries]:
        config.reject("reward_funcs", f"there is no reward like {', '.join(lacking)}")
    if lacking or not (models or rewards):
        config.leave_open("trainer.rewards", "the rewards, such as [math] or [FILE.py:function]", keys)
        return
    parts = [*([{"model": model}] for model in models), *rewards.values()]
    config.emit("trainer.rewards", [entry for entries in parts for entry in entries], keys)
    if any(len(entries) > 1 for entries in parts):
        weights = config.get("reward_weights", [1] * len(parts))
        if not isinstance(weights, list) or [type(each) in (int, float) for each in weights] != [True] * len(parts):
            raise UserError(f"reward_weights should be {len(parts)} numbers, one for each reward. Correct the file.")
        shares = [weight / len(entries) for weight, entries in zip(weights, parts, strict=True) for _ in entries]
        config.emit("trainer.reward_weights", shares)


def _translate_reward(name: str) -> list[Any]:
    module, _, function = name.rpartition(".")
    if "/" in name:
        return [name]
    return [f"{module.replace('.', '/')}.py:{function}"] if module else _BUILT_IN_REWARDS.get(name, [])


def _carry_prompt_order(config: ForeignConfig) -> None:
    config.emit("data.last_batch", "drop", "", "the original samples only whole batches")
    if not config.flag("shuffle_dataset", True):
        config.emit("data.shuffle", False, "shuffle_dataset")


def _carry_sampling(config: ForeignConfig, length_key: str, default_length: int) -> None:
    config.emit("data.collator.max_completion_length", answer := config.count(length_key, default_length), length_key)
    if config.get("max_prompt_length"):
        room = config.count("max_prompt_length")
        config.emit("data.collator.max_length", room + answer, "max_prompt_length", f"{room} for the prompt")
        config.notes.append(
            f"A prompt of over {room:,} tokens is dropped here; data.collator.max_length gives it room."
        )
    data.carry_template_arguments(config)
    if config.get("top_k") not in (None, 0, -1):
        config.emit("trainer.top_k", config.count("top_k"), "top_k")
    if config.get("min_p"):
        config.emit("trainer.min_p", config.number("min_p"), "min_p")
    config.require_off("top_k min_p", "it is no filter that sampling has", -1)
    config.require_equal("generation_kwargs", "sampling has only a temperature, top_k, top_p, min_p and stop", {})
    config.require_equal("repetition_penalty", "sampling has no penalties", 1)
    config.require_off("*vllm_*_regex", "answers are not held to a pattern")
    config.mark(
        "vllm_importance_sampling_*", SAME, "sampling and training share their weights, so nothing is corrected"
    )
    config.mark("cast_lm_head_to_fp32", DIFFERENT, PRECISION)
    config.mark(
        """use_vllm *vllm_* ds3_gather_for_generation cache_implementation use_transformers_* use_liger_loss
        transformers_continuous_batching_config num_completions_to_print""",
        UNNEEDED,
        "answers are sampled from the very weights that are trained",
    )


OBJECTIVES = {
    "distill": Objective(_carry_distillation, signs="teacher_model_* lmbda seq_kd", samples_answers=True),
    "grpo": Objective(
        _carry_grpo,
        signs="num_generations reward_funcs reward_model_name_or_path scale_rewards num_iterations epsilon use_vllm",
        loss_types=(*_GRPO_LOSSES, "bnpo", "sapo"),
        samples_answers=True,
    ),
    "kto": Objective(
        _carry_kto,
        signs="desirable_weight undesirable_weight",
        loss_types=("kto", "apo_zero_unpaired"),
        defaults={"train_sampling_strategy": "sequential"},
        disables_dropout=True,
        splits_pairs=True,
    ),
    "reward": Objective(_carry_reward, signs="center_rewards_coefficient", learning_rate=1e-4, disables_dropout=True),
    "dpo": Objective(_carry_dpo, loss_types=get_args(LossType), disables_dropout=True),
    "orpo": Objective(_carry_beta_and_lengths, disables_dropout=True),
    "simpo": Objective(_carry_simpo, disables_dropout=True),
    "sft": Objective(_carry_sft, learning_rate=2e-5),
    "pretrain": Objective(),
}
"""If a file has the signs of several objectives, the first one wins."""
