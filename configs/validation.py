"""Validates a config against the schema, and turns each mistake into a message that names the key to set."""

import difflib
import operator
import re
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from horizonlm_base.errors import UserError
from configs.keys import all_keys, flatten, generic_key, keys_of
from configs.registry import OBJECTIVES, objective_class
from configs.schema import RunConfig

# These tables map keys of TRL, PEFT, Axolotl and LLaMA-Factory, several to an entry, to what their users should do.
_GROUP = "trainer.groups.slow"
_OUR_KEYS = {
    "learning_rate lr": f"{_GROUP}.lr",
    "lr_scheduler_type lr_scheduler scheduler": f"{_GROUP}.schedule",
    "warmup_steps warmup_ratio warmup": f"{_GROUP}.warmup_steps, which takes a number of updates or a share of the run",
    "weight_decay": f"{_GROUP}.weight_decay",
    "adam_beta1": f"{_GROUP}.b1",
    "adam_beta2": f"{_GROUP}.b2",
    "adam_epsilon": f"{_GROUP}.eps",
    "optim optimizer": f"{_GROUP}._target_, which names an Optax optimizer",
    "per_device_train_batch_size micro_batch_size batch_size train_batch_size": "trainer.global_batch_size, the rows "
    "of a whole update on all devices",
    "num_train_epochs num_epochs": "trainer.epochs",
    "output_dir": "trainer.run_dir",
    "run_name wandb_name": "name",
    "logging_steps": "trainer.log_interval",
    "eval_steps eval_strategy evaluation_strategy": "trainer.eval_interval",
    "save_steps save_strategy": "trainer.checkpoint.interval",
    "save_total_limit": "trainer.checkpoint.keep_last",
    "load_best_model_at_end": "trainer.checkpoint.keep_best",
    "report_to": "trainer.wandb.enabled or trainer.tensorboard",
    "wandb_project": "trainer.wandb.project",
    "push_to_hub": "trainer.huggingface.enabled",
    "hub_model_id": "trainer.huggingface.repo_id",
    "bf16 fp16 dtype torch_dtype": "model.compute_dtype",
    "attn_implementation flash_attention flash_attn": "model.attention_backend",
    "deepspeed fsdp fsdp_config": "mesh.fsdp_axis_size, with model.sharding",
    "label_smoothing_factor": "trainer.label_smoothing",
    "dpo_beta rl_beta pref_beta": "trainer.beta",
    "reward_funcs reward_model_name_or_path": "trainer.rewards",
    "teacher_model teacher_model_name_or_path": "trainer.teacher",
    "lmbda": "trainer.on_policy",
    "max_new_tokens": "data.collator.max_completion_length",
    "log_completions": "trainer.log_rollouts",
    "model_name_or_path base_model model_name": "initialization",
    "model_revision": "initialization_revision",
    "tokenizer_name tokenizer_name_or_path": "data.collator.tokenizer_url",
    "dataset_name datasets train_file train_dataset": "data.dataset.path",
    "dataset_config": "data.dataset.name",
    "dataset_train_split": "data.dataset.split",
    "dataset_text_field": "data.dataset.columns.text",
    "val_set_size val_size test_size": "data.held_out",
    "max_seq_length max_seq_len sequence_len cutoff_len block_size": "data.collator.max_length",
    "truncation_mode": "data.collator.overlong",
    "assistant_only_loss completion_only_loss train_on_inputs train_on_prompt": "data.collator.loss_on",
    "chat_template_path template": "data.collator.chat_template",
    "eos_token": "data.collator.end_of_turn",
    "dataloader_num_workers dataset_num_proc": "data.workers",
    "r lora_r lora_rank": "model.lora.rank",
    "use_peft peft_config adapter finetuning_type": "model.lora.rank: setting any key of model.lora turns LoRA on",
    "lora_alpha": "model.lora.alpha",
    "lora_dropout dropout": "model.lora.dropout",
    "load_in_4bit load_in_8bit quantization_bit": "model.quantize, which is nf4 or int8",
    "target_modules lora_target_modules lora_target lora_target_linear": "model.lora.modules, by default all of them",
    "modules_to_save lora_modules_to_save": "model.lora.also_train",
    "use_dora peft_use_dora": "model.lora.dora",
    "rank_pattern": "model.lora.ranks",
    "alpha_pattern": "model.lora.alphas",
}
_NOT_NEEDED = {
    "gradient_accumulation_steps": "trainer.global_batch_size is the rows of a whole update, which is cut into "
    "micro-batches that fit",
    "per_device_eval_batch_size eval_batch_size": "evaluation packs its rows as training does",
    "packing sample_packing padding_free group_by_length pad_to_sequence_len": "examples are always packed, each "
    "attending only to itself",
    "resume_from_checkpoint": "the same command goes on from the last save",
    "task_type": "the recipe decides whether a language model or a reward model is trained",
    "use_vllm vllm_mode vllm_gpu_memory_utilization": "answers are sampled from the very weights that are trained",
    "generation_batch_size steps_per_generation": "an update samples its own trainer.global_batch_size prompts",
    "use_liger_kernel torch_compile": "the step is always compiled, and holds only a chunk of logits at a time",
}
_NOT_OFFERED = {
    "use_rslora": "multiply model.lora.alpha by the root of the rank",
    "neftune_noise_alpha": "no noise is added to the embeddings here",
}
_ADVICE = {
    name: sentence.format(text)
    for table, sentence in (
        (_OUR_KEYS, " Here that is {}."),
        (_NOT_NEEDED, " None is needed: {}."),
        (_NOT_OFFERED, " Leave it out: {}."),
    )
    for names, text in table.items()
    for name in names.split()
}
_MIN_SIMILARITY = 0.75


def parse_config(values: dict[str, Any], trainer: Any = None) -> RunConfig:
    """Validate resolved values. `trainer` is the user's own class, if it has keys of its own."""
    try:
        return RunConfig.model_validate(values, context={"trainer": trainer})
    except ValidationError as error:
        # Pydantic reports a key with a union type once for each member.
        by_key: dict[str, list[ErrorDetails]] = {}
        for detail in error.errors():
            by_key.setdefault(_key_of(detail), []).append(detail)
        raise UserError("\n".join(_describe(key, details) for key, details in by_key.items())) from error


def _key_of(detail: ErrorDetails) -> str:
    """Return an error's dotted key, without the names of union members that pydantic puts among its parts."""
    parts: list[str] = []
    for part in map(str, detail["loc"]):
        if part == "[key]":  # The name of a map's entry is wrong, not its value.
            return ".".join(parts[:-1])
        generic = generic_key(".".join([*parts, part]))
        if generic in all_keys() or generic.endswith("*"):
            parts.append(part)
    is_unknown = detail["type"] == "extra_forbidden" and tuple(parts[-2:]) != detail["loc"][-2:]
    return ".".join([*parts, str(detail["loc"][-1])] if is_unknown else parts)


def _describe(key: str, details: list[ErrorDetails]) -> str:
    first = details[0]
    if first["type"] == "extra_forbidden":
        owners = (each for each in map(objective_class, OBJECTIVES) if key in keys_of(each))
        if names := " and ".join(each.__name__ for each in owners):
            return f"{key} has no effect outside {names}; leave it out."
        full_key = next(iter(flatten({key: first["input"]})))
        return f"Unknown key {full_key}.{advise_on_key(full_key) or ' --cfg job lists the keys.'}"
    if first["type"] == "missing":
        return f"{key} is not set: add {key}=…."
    reason = ", or ".join(dict.fromkeys(_reason(detail) for detail in details))
    if isinstance(first["input"], dict):
        return f"{key}: {reason}." if key else f"{reason}."
    return f"{key} cannot be {first['input']!r}: {reason}."


def _reason(detail: ErrorDetails) -> str:
    if detail["type"] == "model_type":
        return "it is a section, so set the keys under it"
    return detail["msg"].removeprefix("Value error, ").replace("Input should", "it should")


def foreign_advice(name: str) -> str:
    """Return a sentence about another trainer's key, or an empty string if `name` is none that we know."""
    return _ADVICE.get(name, "")


def advise_on_key(key: str) -> str:
    """Return a sentence that suggests what to use for an unknown key, or an empty string if no key is near it."""
    # `max` takes the first of equal scores, so the order of the guesses matters.
    guesses = [*_respelt(key), *_foreign_names(key), *_in_any_section(key)]
    score, advice = max(guesses, key=operator.itemgetter(0))
    return advice if score >= _MIN_SIMILARITY else ""


def _respelt(key: str) -> Iterator[tuple[float, str]]:
    """Correct a key part by part. The names that the user chooses, such as a group's, stay as they are."""
    parts, score = list[str](), 0.0
    for part in key.split("."):
        generic = generic_key(".".join([*parts, part]))
        if not generic.endswith("*"):
            section = generic.rpartition(".")[0]
            known = (each.rpartition(".") for each in (*all_keys(), "recipe"))
            names = [name for parent, _, name in known if parent == section]
            score, part = max(((_similarity(part, name), name) for name in names), default=(0.0, ""))
        if score < _MIN_SIMILARITY:
            return
        parts.append(part)
    yield score, f" Did you mean {'.'.join(parts)}?"


def _foreign_names(key: str) -> Iterator[tuple[float, str]]:
    parts = generic_key(key).split(".")
    for typed in (parts[-1], _first_unknown(parts)):
        for name, advice in _ADVICE.items():
            yield _similarity(typed, name), advice if typed == name else f" Did you mean {name}?{advice}"


def _in_any_section(key: str) -> Iterator[tuple[float, str]]:
    """A name may be in the wrong section, or be joined to its own, as in `checkpoint_interval`."""
    typed = key.rpartition(".")[2]
    for known in sorted(all_keys(), key=lambda known: -_similarity(key, known)):
        endings = (".".join(known.split(".")[-count:]) for count in (1, 2))
        spelt = known.replace("trainer.groups.*", _GROUP)
        yield max(_similarity(typed, ending) for ending in endings), f" Did you mean {spelt}?"


def _similarity(typed: str, known: str) -> float:
    """Compare two names, whatever their case and the marks between their words."""
    first, second = (re.sub(r"[._-]", "", name.lower()) for name in (typed, known))
    return difflib.SequenceMatcher(None, first, second).ratio()


def _first_unknown(parts: list[str]) -> str:
    prefixes = (".".join(parts[: end + 1]) for end in range(len(parts)))
    return next((p.rpartition(".")[2] for p in prefixes if p not in all_keys() and not p.endswith("*")), parts[-1])
