"""`TrainingArguments` alone, or TRL's configs with its scripts' arguments. A missing key has TRL 1.20's default."""

import re
from typing import get_args

from horizonlm_base.errors import UserError
from tools.importing import objectives, rollouts, sources, training_arguments
from tools.importing.adapters import carry_lora
from tools.importing.common import count_examples_in_packed_batch, count_sharing_devices_once, single
from tools.importing.ledger import DEAD, OFF, OTHERWISE, SAME, Ledger
from trainers.dpo_trainer import LossType

_OWN_SIGNS = "per_device_train_batch_size num_train_epochs model_name_or_path"
SIGNS = f"learning_rate output_dir {_OWN_SIGNS}"
_OBJECTIVE_SIGNS = {
    "distill": "teacher_model_* lmbda seq_kd",
    "grpo": "num_generations reward_funcs reward_model_name_or_path scale_rewards num_iterations epsilon use_vllm",
    "kto": "desirable_weight undesirable_weight",
    "reward": "center_rewards_coefficient",
}
_LOSSES = {
    "grpo": ("grpo", "dapo", "dr_grpo", "bnpo", "cispo", "sapo"),
    "kto": ("kto", "apo_zero_unpaired"),
    "dpo": get_args(LossType),
}
_DPO_KEYS = "beta max_prompt_length precompute_ref_log_probs sync_ref_model reference_free"
_SFT_ONLY_KEYS = "packing dataset_text_field completion_only_loss assistant_only_loss"
_DEFAULT_RATES = {"sft": 2e-5, "reward": 1e-4}
_DECIDES_THE_RUN = re.compile(
    r"batch|epoch|(^|[._])lr($|_)|learning_rate|len(gth)?$|block_size|lora|adapter|peft"
    r"|^(model|model_name|dataset|optimizer|scheduler|method|algorithm)(\.|$)"
)


def translate(ledger: Ledger) -> None:
    objective = ledger.objective or _tell_objective(ledger)
    if objective == "kto":
        ledger.defaults["train_sampling_strategy"] = "sequential"
    ledger.set_name("run_name" if ledger.get("run_name") else "output_dir")
    _model_and_data(ledger)
    training_arguments.carry_precision(ledger)
    training_arguments.carry_order(ledger)
    count_sharing_devices_once(
        ledger, "parallelism_config.tp_size parallelism_config.cp_size parallelism_config.sp_size"
    )
    ledger.set_batch("per_device_train_batch_size", 8)
    if objective == "kto":
        _count_pairs(ledger)
    samples = objective in ("grpo", "distill") and not ledger.has(rollouts.GKD_KEYS)
    if "data.collator.max_length" not in ledger.recipe and (not samples or ledger.has("max_length max_seq_length")):
        if limit := length_limit(ledger):
            ledger.set("data.collator.max_length", limit, "max_length max_seq_length")
        ledger.mark("max_length max_seq_length", SAME, "there is no limit, so the length follows the data")
    _READERS[objective](ledger)
    if samples:
        _bare_prompts(ledger)
    _packing(ledger)
    _balancing(ledger)
    training_arguments.carry_optimization(ledger, _default_rate(ledger, objective))
    if ledger.switch("use_peft"):
        ledger.defaults["lora_dropout"] = 0.05
        carry_lora(ledger, "use_peft", ledger.words("lora_target_modules", "q_proj v_proj"))
    else:
        ledger.mark("use_peft", SAME, OFF)
        ledger.mark("lora_* use_rslora use_dora", DEAD, "use_peft is off")
    _held_out(ledger)
    training_arguments.carry_outputs(ledger)
    training_arguments.settle_the_rest(ledger)
    if ledger.has("per_device_train_batch_size"):
        ledger.mark("train_batch_size", DEAD, "transformers works it out from the other keys")
    if not ledger.prefix:
        _refuse_another_dialect(ledger, objective)


def length_limit(ledger: Ledger) -> int | None:
    key = "max_seq_length" if ledger.get("max_seq_length") else "max_length"
    return None if ledger.has(key) and not ledger.get(key) else ledger.count(key, 1024)


def _count_pairs(ledger: Ledger) -> None:
    """TRL's KTO makes two rows of a pair."""
    row, answers = sources.first_row(ledger), ledger.recipe["trainer.global_batch_size"]
    if row is None:
        ledger.notes.append("If your rows are pairs, TRL made two rows of each: halve trainer.global_batch_size.")
    elif {"chosen", "rejected"} <= row.keys():
        ledger.set("trainer.global_batch_size", -(-answers // 2), comment=f"pairs: {answers} answers")


def _bare_prompts(ledger: Ledger) -> None:
    """TRL gives a prompt the chat template only if it is a list of messages."""
    if (row := sources.first_row(ledger)) is None:
        ledger.notes.append(rollouts.BARE_PROMPTS)
    elif isinstance(row.get("prompt"), str):
        ledger.set("data.collator.chat_template", "none", comment="TRL takes a prompt that is text as it is")


def _packing(ledger: Ledger) -> None:
    if not ledger.switch("packing"):
        ledger.mark("packing_strategy", DEAD, "packing is off")
    elif ledger.get("packing_strategy") == "bfd_split":
        ledger.set("data.collator.overlong", "split", "packing_strategy")
    ledger.must_equal("packing_strategy", "an example that fits is never cut to fill a row", "bfd", "ffd")
    if ledger.switch("packing") and ledger.example_tokens:
        count_examples_in_packed_batch(ledger, "packing")
    ledger.must_be("packing", "there a batch counts packed rows, and here examples; --example-tokens converts it")


def _balancing(ledger: Ledger) -> None:
    if ledger.get("router_aux_loss_coef") is None:
        reason = "a model with experts has no balancing loss unless you set trainer.router_aux_loss_weight"
        ledger.mark("router_aux_loss_coef", OTHERWISE, reason)
    ledger.carry("router_aux_loss_coef", "trainer.router_aux_loss_weight")


def _tell_objective(ledger: Ledger) -> str:
    loss = single(ledger.get("loss_type"))
    told = [name for name, keys in _OBJECTIVE_SIGNS.items() if ledger.has(keys)]
    told += [name for name, losses in _LOSSES.items() if loss in losses]
    told += ["reward"] * (ledger.get("lora_task_type") == "SEQ_CLS")
    if told:
        return told[0]
    guess = "dpo" if ledger.has(_DPO_KEYS) else "sft"
    if not ledger.has(_SFT_ONLY_KEYS):
        ledger.notes.append(f"No key says which trainer this is for. It is read as {guess}; --objective gives another.")
    return guess


def _default_rate(ledger: Ledger, objective: str) -> float:
    if objective == "sft" and not (ledger.objective or ledger.has(f"{_SFT_ONLY_KEYS} dataset_name max_length")):
        return 5e-5  # plain `TrainingArguments`
    return _DEFAULT_RATES.get("sft" if ledger.has(rollouts.GKD_KEYS) else objective, 1e-6)


def _refuse_another_dialect(ledger: Ledger, objective: str) -> None:
    """Many trainers extend `TrainingArguments`. With their own keys left out, TRL's defaults would stand in."""
    unknown = [key for key, value in ledger.source.items() if key not in ledger.fates and value]
    if strange := list(filter(_DECIDES_THE_RUN.search, unknown)) if ledger.has(_OWN_SIGNS) else unknown:
        raise UserError(
            f"The file is of no known format. It has keys of TrainingArguments, but also {', '.join(strange)}, which "
            f"TRL lacks for {objective}. No recipe was written. If it is for TRL after all, write those settings in "
            "TRL's keys, or remove them."
        )


def _model_and_data(ledger: Ledger) -> None:
    if "initialization" not in ledger.recipe:
        ledger.set_model("model_name_or_path")
        ledger.set_place("data.dataset.path", ledger.get("dataset_name"), "dataset_name", "the data")
    if ledger.get("model_revision", "main") != "main" and "initialization_revision" not in ledger.recipe:
        ledger.carry("model_revision", "initialization_revision")
    ledger.mark("model_revision", SAME, "it is the default, or the cache's path has the commit")
    for key, target in {"config": "name", "train_split": "split", "streaming": "streaming"}.items():
        ledger.carry(f"dataset_{key}", f"data.dataset.{target}")
    ledger.carry("chat_template_path", "data.collator.chat_template")
    if ledger.get("eos_token") == "<EOS_TOKEN>":
        ledger.mark("eos_token", OTHERWISE, "transformers hid the value, so the template's own token ends an answer")
    else:
        ledger.carry("eos_token", "data.collator.end_of_turn")


def _held_out(ledger: Ledger) -> None:
    if training_arguments.evaluates(ledger) and ledger.get("dataset_name"):
        for key in ("path", "name"):
            if value := ledger.recipe.get(f"data.dataset.{key}"):
                ledger.set(f"data.eval_dataset.{key}", value)
        ledger.carry("dataset_test_split", "data.eval_dataset.split", "test")
    elif training_arguments.evaluates(ledger):
        ledger.leave_open("data.eval_dataset.path", "the held-out data")


def _supervised(ledger: Ledger) -> None:
    objectives.carry_sft(ledger)
    keys = "assistant_only_loss completion_only_loss"
    if ledger.switch("assistant_only_loss"):
        ledger.set("data.collator.loss_on", "assistant", keys)
    elif ledger.get("completion_only_loss") is not None:
        ledger.set("data.collator.loss_on", "completion" if ledger.switch("completion_only_loss") else "all", keys)
    elif (row := sources.first_row(ledger)) is not None:
        is_a_chat = row.keys() & {"messages", "conversations"} and not row.keys() & {"prompt", "input_ids"}
        ledger.set("data.collator.loss_on", "all" if is_a_chat else "auto", keys, "as TRL has it for these rows")
    else:
        ledger.set("data.collator.loss_on", "auto", keys)
        ledger.notes.append(
            "If your rows are `messages`, the original trained on all their tokens: data.collator.loss_on=all."
        )
    if "data.collator.overlong" not in ledger.recipe:
        ledger.carry("truncation_mode", "data.collator.overlong", "keep_start")
    if ledger.get("dataset_text_field", "text") != "text":
        ledger.carry("dataset_text_field", "data.dataset.columns.text")
    ledger.must_be("dataset_text_field loss_type", "the loss is the NLL", "text", "nll", "chunked_nll")


_READERS = {
    "sft": _supervised,
    "dpo": objectives.carry_dpo,
    "kto": objectives.carry_kto,
    "reward": objectives.carry_reward,
    "grpo": rollouts.carry_grpo,
    "distill": rollouts.carry_distillation,
}
