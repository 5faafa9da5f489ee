"""The keys of the objectives that sample answers, by TRL's names: GRPO and distillation."""

from typing import Any

from horizonlm_base.errors import UserError
from tools.importing.common import carry_template_arguments
from tools.importing.ledger import OTHERWISE, PRECISION, SAME, UNNEEDED, Ledger
from tools.importing.objectives import choose, refuse_following_reference

GKD_KEYS = "lmbda seq_kd max_new_tokens"
"""Of `GKDConfig`, which has other defaults than `DistillationConfig`."""
BARE_PROMPTS = "If your prompts are text, the original gave them no template: data.collator.chat_template=none."
_SAME_IN_GRPO = """num_generations num_generations_eval temperature top_p beta epsilon epsilon_high scale_rewards
    num_iterations mask_truncated_completions importance_sampling_level reward_weights"""
_GRPO_LOSSES = ("dapo", "grpo", "dr_grpo")
_BUILT_IN_REWARDS = {
    "accuracy_reward": "math",
    "think_format_reward": {"name": "regex", "pattern": r"(?s)\A<think>(?!.*<think>).*</think>"},
}


def carry_grpo(ledger: Ledger) -> None:
    choose(ledger, "grpo")
    for key in _SAME_IN_GRPO.split():
        ledger.carry(key, f"trainer.{key}")
    if ledger.get("loss_type") in _GRPO_LOSSES:
        ledger.carry("loss_type", "trainer.loss_type")
    ledger.must_be("loss_type", f"the losses are {', '.join(_GRPO_LOSSES)}")
    ledger.carry("log_completions", "trainer.log_rollouts")
    _count_prompts(ledger)
    _rewards(ledger)
    _prompts_alone(ledger)
    _sampling(ledger, "max_completion_length", 512)
    refuse_following_reference(ledger)
    ledger.must_equal("top_entropy_quantile", "all tokens of an answer are trained on", 1)
    ledger.must_be("multi_objective_aggregation", "the rewards are summed first", "sum_then_normalize")
    if ledger.number("beta", 0) and not ledger.switch("use_bias_correction_kl", True):
        ledger.lack("use_bias_correction_kl", "the KL term is always weighed by the ratio to the sampling model")
    ledger.mark("use_bias_correction_kl", SAME, "the KL term is the same here")
    for loss in ("sapo", "vespo"):
        ledger.belong_to(f"{loss}_*", f"the loss {loss}", ledger.get("loss_type") == loss)
    ledger.belong_to("entropy_coef_* entropy_target", "use_adaptive_entropy", ledger.switch("use_adaptive_entropy"))


def carry_distillation(ledger: Ledger) -> None:
    choose(ledger, "distill")
    ledger.set_place("trainer.teacher", ledger.get(key := "teacher_model_name_or_path"), key, "the teacher")
    ledger.must_be("teacher_model_revision", "a teacher has no revision; download it, and give its folder", "main")
    with ledger.within("teacher_model_init_kwargs"):
        ledger.mark("*dtype", OTHERWISE, PRECISION)
        ledger.mark("attn_implementation device_map", UNNEEDED, "the teacher is loaded as the student is")
    ledger.must_equal("top_p", "the student samples from its whole distribution", 1)
    if ledger.has(GKD_KEYS):
        return _gkd(ledger)
    ledger.set("trainer.on_policy", 1)
    ledger.carry("beta", "trainer.beta", 1.0)
    ledger.carry("temperature", "trainer.temperature")
    _prompts_alone(ledger)
    _sampling(ledger, "max_completion_length", 512)


def _gkd(ledger: Ledger) -> None:
    ledger.carry("beta", "trainer.beta", 0.5)
    ledger.set("trainer.on_policy", share := ledger.number("lmbda", 0.5), "lmbda")
    ledger.must_be("seq_kd", "the teacher samples no answers")
    ledger.must_be("dataset_text_field loss_type truncation_mode", "it is SFT's", "text", "nll", "keep_start")
    if not share:
        return ledger.belong_to("temperature max_new_tokens", "sampling", ledger.switch("seq_kd"))
    if ledger.number("temperature", 0.9) != 1:
        ledger.lack(
            "temperature", "GKD's, by default 0.9, is for sampling alone; trainer.temperature is the loss's too"
        )
    ledger.mark("temperature", SAME, "it is 1")
    _sampling(ledger, "max_new_tokens", 128)


def _count_prompts(ledger: Ledger) -> None:
    answers, group = ledger.recipe["trainer.global_batch_size"], ledger.count("num_generations", 8)
    if answers % group:
        raise UserError(
            f"An update of {answers} answers ({ledger.comments['trainer.global_batch_size']}) holds no whole number "
            f"of groups of {group}. Check --devices, which does not count those of a vLLM server."
        )
    ledger.set(
        "trainer.global_batch_size", answers // group, comment=f"prompts: {answers} answers in groups of {group}"
    )
    same = {"generation_batch_size": answers, "steps_per_generation": ledger.count("gradient_accumulation_steps", 1)}
    for key, value in same.items():
        ledger.must_be(key, f"each update samples its own answers, {answers} with these --devices", value)


def _rewards(ledger: Ledger) -> None:
    """`withhold_code` takes out again whatever names code."""
    keys = "reward_model_name_or_path reward_funcs"
    models = [ledger.get("reward_model_name_or_path")] if ledger.get("reward_model_name_or_path") else []
    rewards = {name: _reward(name) for name in ledger.words("reward_funcs")}
    if lacking := [name for name, entry in rewards.items() if entry is None]:
        ledger.lack("reward_funcs", f"there is no reward like {', '.join(lacking)}")
    if lacking or not (models or rewards):
        ledger.leave_open("trainer.rewards", "the rewards, such as [math] or [FILE.py:function]", keys)
    else:
        ledger.set("trainer.rewards", [*({"model": model} for model in models), *rewards.values()], keys)


def _reward(name: str) -> Any:
    module, _, function = name.rpartition(".")
    if "/" in name:
        return name
    return f"{module.replace('.', '/')}.py:{function}" if module else _BUILT_IN_REWARDS.get(name)


def _prompts_alone(ledger: Ledger) -> None:
    ledger.set("data.last_batch", "drop", "", "the original samples only whole batches")
    if not ledger.switch("shuffle_dataset", True):
        ledger.set("data.shuffle", False, "shuffle_dataset")


def _sampling(ledger: Ledger, length_key: str, default_length: int) -> None:
    ledger.set("data.collator.max_completion_length", answer := ledger.count(length_key, default_length), length_key)
    if ledger.get("max_prompt_length"):
        room = ledger.count("max_prompt_length")
        ledger.set("data.collator.max_length", room + answer, "max_prompt_length", f"{room} for the prompt")
        ledger.notes.append(
            f"A prompt of over {room:,} tokens is dropped here; data.collator.max_length gives it room."
        )
    carry_template_arguments(ledger)
    ledger.must_be("top_k min_p", "sampling has only a temperature and top_p", -1)
    ledger.must_equal("generation_kwargs", "sampling has only a temperature and top_p", {})
    ledger.must_equal("repetition_penalty", "sampling has only a temperature and top_p", 1)
    ledger.must_be("*vllm_*_regex", "answers are not held to a pattern")
    ledger.mark(
        "vllm_importance_sampling_*", SAME, "sampling and training share their weights, so nothing is corrected"
    )
    ledger.mark("cast_lm_head_to_fp32", OTHERWISE, PRECISION)
    ledger.mark(
        """use_vllm *vllm_* ds3_gather_for_generation cache_implementation use_transformers_* use_liger_loss
        transformers_continuous_batching_config num_completions_to_print""",
        UNNEEDED,
        "answers are sampled from the very weights that are trained",
    )
