"""Translates Axolotl's config, which passes most keys on to transformers and TRL under other names and defaults."""

import math
import re
from pathlib import PurePath

from horizonlm_base.errors import UserError
from configs.schema import LoraConfig
from tools.importing import data, objectives, training_arguments
from tools.importing.foreign import CARRIED, DIFFERENT, GROUP, IGNORED, OFF, PRECISION, SAME, UNNEEDED, ForeignConfig
from tools.importing.parsing import flatten_entry

_ALIASES = {
    "per_device_train_batch_size": "micro_batch_size",
    "num_train_epochs": "num_epochs",
    "optim": "optimizer",
    "lr_scheduler_type": "lr_scheduler",
    "max_prompt_length": "max_prompt_len",
    "label_smoothing": "dpo_label_smoothing",
    "use_weighting": "dpo_use_weighting",
    "loss_type": "dpo_loss_type",
    "desirable_weight": "kto_desirable_weight",
    "undesirable_weight": "kto_undesirable_weight",
    "use_rslora": "peft_use_rslora",
    "use_dora": "peft_use_dora",
}
_DEFAULTS = {"num_train_epochs": 1, "lr_scheduler_type": "cosine", "save_total_limit": 4, "lora_r": None}
_RL_METHODS = ("dpo", "ipo", "kto", "orpo", "simpo", "grpo")
_KERNEL_PLUGINS = ("axolotl.integrations.liger.", "axolotl.integrations.cut_cross_entropy.")
_NOT_CARRIED = {
    (DIFFERENT, PRECISION): "embeddings_skip_upcast",
    (DIFFERENT, "a run stops only if its loss is not finite"): "loss_watchdog_*",
    (SAME, "the model's own config and tokenizer say what they are"): """model_type type_of_model tokenizer_type
        is_*_derived_model""",
    (SAME, "a row's form is told by its columns"): "skip_prepare_dataset",
    (UNNEEDED, "HorizonLM shards, packs and fits memory by itself"): """flash_attention flash_attn_* flex_attention
        sdp_attention xformers_attention eager_attention lora_*_kernel unsloth_* cut_cross_entropy gc_steps ddp vllm
        chunked_cross_entropy* sample_packing_* multipack_real_batches device_map gpu_memory_limit low_cpu_mem_usage
        lora_on_cpu dp_replicate_size dp_shard_size heads_k_stride ring_attn_func dpo_padding_free
        dpo_use_logits_to_keep special_tokens.pad_token""",
    (UNNEEDED, "the data pipeline is our own"): """dataset_prepared_path dataset_processes hf_use_auth_token
        tokenizer_use_fast""",
    (UNNEEDED, "it concerns only logging or evaluation"): """wandb_* use_wandb mlflow_* use_mlflow hf_mlflow_* comet_*
        use_comet evals_per_epoch strict""",
    (UNNEEDED, "the same command resumes, from the folder that follows the name"): "auto_resume_from_checkpoints",
}
# Each data set has a `type`, which names the code that turns its rows into text.
_IN_THE_CHAT_TEMPLATE = re.compile(
    r"chat_template(\.default|\.argilla|\.argilla_chat)?|(bradley_terry|orpo)\.chat_template"
)
_IN_ITS_OWN_TEMPLATE = re.compile(
    r"alpaca|sharegpt|(chatml|llama3)\.(intel|icr|ultra|prompt_pairs|argilla|argilla_chat)"
)
_COLUMNS = {
    "field": "text",
    "text_column": "text",
    "field_messages": "messages",
    "field_tools": "tools",
    **{f"field_{name}": name for name in ("system", "chosen", "rejected")},
    **{f"type.field_{name}": name for name in ("prompt", "chosen", "rejected", "completion", "label")},
}
_COLUMNS_OF_TYPES = {
    ("dpo", "argilla"): {"chosen": "chosen_response", "rejected": "rejected_response"},
    ("kto", "argilla"): {"prompt": "instruction"},
    ("kto", "intel"): {"prompt": "question"},
}
_ROLES = {"system": {"system"}, "user": {"user", "human"}, "assistant": {"assistant", "gpt", "model"}, "tool": {"tool"}}


def translate(config: ForeignConfig) -> None:
    config.aliases, config.defaults = dict(_ALIASES), dict(_DEFAULTS)
    config.emit_name("wandb_name" if config.get("wandb_name") else "output_dir")
    _carry_model(config)
    training_arguments.carry_order(config)
    config.emit("data.collator.max_length", config.count("sequence_len", 512), "sequence_len")
    _carry_batch(config)
    _carry_objective(config)
    _carry_data(config)
    data.carry_template_arguments(config)
    if config.number("max_steps", 0) > 0 and config.get("warmup_steps") is None:
        config.mark("num_train_epochs", CARRIED, f"{GROUP}.warmup_steps")
    training_arguments.carry_optimization(config, default_rate=None)
    _carry_schedule(config)
    _carry_adapter(config)
    _carry_outputs(config)
    if all(plugin.startswith(_KERNEL_PLUGINS) for plugin in config.words("plugins")):
        config.mark("plugins", UNNEEDED, "these only bring faster kernels")
    config.require_off("plugins trainer_cls trl.rollout_func", "it names code, which is never run here")
    config.require_equal("peft_init_lora_weights", "an adapter starts without effect", True)
    config.require_equal("num_labels", "a reward model has one label", 1)
    config.require_equal("pretrain_multipack_attn", "packed texts never attend to each other", True)
    changes = "overrides_of_model_* model_config model_kwargs tokenizer_legacy"
    config.require_equal(changes, "the model and the tokenizer are taken as their files have them", {})
    config.mark_each(_NOT_CARRIED)
    training_arguments.mark_remaining_keys(config)


def _carry_model(config: ForeignConfig) -> None:
    config.emit_model("base_model")
    config.carry("revision_of_model", "initialization_revision")
    config.require_off("base_model_config", "the model's own config is read", config.get("base_model"))
    config.carry("tokenizer_config", "data.collator.tokenizer_url")
    for key in ("bf16", "fp16"):
        if config.get(key) is None and config.has(longer := {"bf16": "bfloat16", "fp16": "float16"}[key]):
            config.aliases[key] = longer
    if config.get("bf16", "auto") == "auto":
        config.emit("model.compute_dtype", "auto", "bf16 fp16")
    else:
        training_arguments.carry_precision(config)


def _carry_batch(config: ForeignConfig) -> None:
    rows = config.count("micro_batch_size", 1)
    if config.get("batch_size") and not config.get("gradient_accumulation_steps"):
        config.defaults["gradient_accumulation_steps"] = config.count("batch_size") // rows
        config.mark("batch_size", CARRIED, "trainer.global_batch_size")
    config.require_off("batch_size", "micro_batch_size and gradient_accumulation_steps give the batch")
    training_arguments.count_data_parallel_devices(
        config, "tensor_parallel_size context_parallel_size sequence_parallel_degree"
    )
    config.emit_batch("micro_batch_size", 1)
    if config.flag("sample_packing") or _pretrains(config):
        data.count_examples_in_packed_batch(config, "sample_packing")


def _carry_objective(config: ForeignConfig) -> None:
    if config.flag("process_reward_model"):
        raise UserError("A process reward model cannot be trained here. No recipe was written.")
    if config.flag("reward_model"):
        return objectives.carry_objective(config, "reward", "reward_model")
    if not config.get("rl"):
        objectives.carry_objective(config, "sft")
        return config.emit(
            "data.collator.loss_on", "all" if config.flag("train_on_inputs") else "auto", "train_on_inputs"
        )
    kind = config.choice("rl", _RL_METHODS, "dpo")
    config.aliases |= {key.removeprefix("trl."): key for key in config.source if key.startswith("trl.")}
    betas = ("trl.beta", "rl_beta", "dpo_beta", "orpo_alpha")
    config.aliases["beta"] = next((key for key in betas if config.get(key) is not None), "rl_beta")
    config.defaults |= {"loss_type": "ipo"} if kind == "ipo" else {}
    if kind == "grpo":  # A sampled answer comes on top of `sequence_len`.
        config.defaults["max_prompt_length"] = config.recipe["data.collator.max_length"]
    config.mark("rl", CARRIED, "trainer._target_")
    objectives.carry_objective(config, "dpo" if kind == "ipo" else kind)
    for key in betas:
        config.mark(key, *((SAME, OFF) if config.get(key) is None else (IGNORED, "another key gives beta")))
    if kind == "simpo" and config.number("cpo_alpha", 1):
        config.reject("cpo_alpha", "SimPO has no NLL term here, and Axolotl's has one unless this is 0")
    if kind == "grpo":
        config.notes.append(objectives.TEXT_PROMPTS_NOTE)
    else:
        config.notes.append("A row over sequence_len is cut here, and the original dropped it.")


def _carry_schedule(config: ForeignConfig) -> None:
    if config.recipe.get(f"{GROUP}.schedule") == "cosine":
        config.carry("cosine_min_lr_ratio", f"{GROUP}.min_lr_ratio")
    if (target := f"{GROUP}.warmup_steps") not in config.recipe:
        return
    in_epochs = math.ceil(round((config.updates_in_an_epoch or 0) * config.number("num_train_epochs"), 9))
    total, share = config.recipe.get("trainer.max_steps", in_epochs), config.number("warmup_ratio", 0)
    if config.get("warmup_steps") is not None or config.get("warmup_ratio") == 0:
        warmup = config.number("warmup_steps", 0)
    elif isinstance(total, int) and total:
        total = min(total, in_epochs or total)  # Axolotl takes the shorter, although `max_steps` ends the run.
        warmup = int(share * total) if share else min(int(0.03 * total), 100)
    else:
        rule = "rounds this down" if share else "has at most 100 such updates"
        return config.emit(target, share or 0.03, comment=f"Axolotl {rule}; --rows gives its very number")
    config.emit(target, 2 if warmup == 1 else warmup)  # Axolotl turns a warm-up of 1 into 2.


def _carry_adapter(config: ForeignConfig) -> None:
    if not config.get("adapter"):
        config.mark("adapter", SAME, OFF)
        return config.mark("lora_* peft_*", IGNORED, "there is no adapter")
    config.choice("adapter", ("lora", "qlora"), "lora")
    config.number("lora_alpha")  # This only checks that it is set, since Axolotl has no default.
    modules = config.words("lora_target_modules")
    if config.flag("lora_target_linear"):
        modules = list(dict.fromkeys([*LoraConfig().modules, *modules]))
        config.emit("model.lora.modules", modules, "lora_target_linear")
    training_arguments.carry_lora(config, "adapter", modules or ["q_proj", "v_proj"])
    config.require_off("lora_model_dir", "give that adapter as initialization, and leave its shape out of model.lora")


def _carry_outputs(config: ForeignConfig) -> None:
    config.defaults |= {f"{name}_strategy": "steps" for name in ("save", "eval") if config.get(f"{name}_steps")}
    config.defaults.setdefault("save_strategy", "epoch")
    training_arguments.carry_outputs(config)
    targets = {"saves_per_epoch": "trainer.checkpoint.interval"}
    if config.recipe.keys() & {"data.eval_dataset.path", "data.held_out"}:
        targets["evals_per_epoch"] = "trainer.eval_interval"
    for key, target in targets.items():
        if (times := config.number(key, 0)) > 1 and (updates := config.updates_in_an_epoch):
            config.emit(target, math.ceil(updates / times), key)
        elif times:
            config.emit(target, "epoch", key, f"in place of {times} times an epoch; --rows gives that" * (times > 1))
    if config.get("wandb_project") and config.get("wandb_mode") != "disabled":
        config.emit("trainer.wandb.enabled", True)
        config.carry("wandb_project", "trainer.wandb.project")
    config.carry("use_tensorboard", "trainer.tensorboard")
    if config.get("hub_model_id"):
        training_arguments.push_final_model(config, "", private=True)
        config.carry("hub_model_id", "trainer.huggingface.repo_id")


def _pretrains(config: ForeignConfig) -> bool:
    return config.has("pretraining_dataset.*") or bool(config.get("pretraining_dataset"))


def _carry_data(config: ForeignConfig) -> None:
    key = "pretraining_dataset" if _pretrains(config) else "datasets"
    if not (entries := _expand_entries(config, key)):
        raise UserError("datasets is empty, so there is nothing to train on. Correct the file.")
    sections = data.sections_for([PurePath(str(config.get(f"{entry}.path"))).stem for entry in entries])
    for entry, section in zip(entries, sections, strict=True):
        _carry_source(config, entry, section)
        if key == "pretraining_dataset" or config.flag("streaming"):
            config.emit(f"{section}.streaming", True, "streaming")
    for entry in (held_out := _expand_entries(config, "test_datasets"))[:1]:
        _carry_source(config, entry, "data.eval_dataset")
    config.require_off(" ".join(held_out[1:]), "there is one source of held-out rows")
    data.carry_held_out(config, "val_set_size")
    data.weigh_by_rows(config, sections)
    _carry_template(config)
    _carry_end_of_turn(config)
    if key == "pretraining_dataset":
        objectives.carry_objective(config, "pretrain")
        config.recipe.pop("data.collator.loss_on", None)
        config.carry("pretrain_multipack_buffer_size", "data.shuffle_window")
    elif not (config.get("rl") or config.get("reward_model")):
        _carry_overlong(config, any(config.get(f"{entry}.type") == "completion" for entry in entries))
    if (key == "pretraining_dataset" or config.flag("streaming")) and config.get("shuffle_merged_datasets") is False:
        config.emit("data.shuffle", False, "shuffle_merged_datasets")  # Nothing else shuffles a stream there.
    config.mark("shuffle_merged_datasets", SAME, "every epoch is shuffled, there as here")


def _expand_entries(config: ForeignConfig, key: str) -> list[str]:
    """Flatten a list of data sets into keys such as `datasets.0.path`, and return each entry's prefix."""
    if config.has(f"{key}.*"):
        return [key]
    if not (listed := config.get(key)):
        return []
    listed = [{"path": listed}] if isinstance(listed, str) and key == "pretraining_dataset" else listed
    if not isinstance(listed, list) or not all(isinstance(entry, dict) for entry in listed):
        raise UserError(f"{key} should be a list whose entries each have a path and a type. Correct the file.")
    data.check_source_count(len(listed))
    del config.source[key]
    for number, entry in enumerate(listed):
        config.source |= flatten_entry(f"{key}.{number}", entry)
    return [f"{key}.{number}" for number in range(len(listed))]


def _carry_source(config: ForeignConfig, entry: str, section: str) -> None:
    method = str(config.get("rl", "sft"))
    with config.within(entry):
        if config.get("path") in ("json", "csv", "parquet") and isinstance(file := config.single("data_files"), str):
            data.emit_data_path(config, section, file, "path data_files")
        else:
            data.emit_data_path(config, section, config.get("path"), "path")
            config.carry("data_files", f"{section}.data_files")
        for key in ("name", "split", "revision"):
            config.carry(key, f"{section}.{key}")
        config.mark("ds_type trust_remote_code", SAME, "a file's name gives its format, and no code is downloaded")
        kind = str(config.get("type", ""))
        if _IN_ITS_OWN_TEMPLATE.fullmatch(kind):
            data.note_own_template(config, kind, "type conversation")
            for ours, theirs in _COLUMNS_OF_TYPES.get((method, kind.rpartition(".")[2]), {}).items():
                config.emit(f"{section}.columns.{ours}", theirs)
        elif kind in ("completion", "pretrain") or _IN_THE_CHAT_TEMPLATE.fullmatch(kind):
            config.mark("type", SAME, data.RECOGNISED)
        elif kind:
            config.reject("type", "it names code that formats the rows, which is never run here")
        elif config.has("type.*"):
            _carry_custom_format(config, section, is_sft=method == "sft")
        for key, ours in _COLUMNS.items():
            config.carry(key, f"{section}.columns.{ours}")
        _check_messages(config)
        _carry_template(config)


def _carry_custom_format(config: ForeignConfig, section: str, is_sft: bool) -> None:
    config.emit("data.collator.chat_template", "none", comment="the original joins prompt and answer as they are")
    if is_sft:
        config.carry("type.field_instruction", f"{section}.columns.prompt", "instruction")
        config.carry("type.field_output", f"{section}.columns.completion", "output")
    plain = ("{instruction}", "{prompt}", "{chosen}", "{rejected}", "{completion}")
    keys = "type.*format type.system_prompt type.field_system type.field_input"
    config.require_off(keys, "a prompt is one column as it is; put the rest into the rows", *plain)


def _check_messages(config: ForeignConfig) -> None:
    usual = {
        "message_field_role message_property_mappings.role": ("role", "from"),
        "message_field_content message_property_mappings.content": ("content", "value"),
        "message_field_training": ("train",),
        "train_on_eos train_on_eot": ("turn",),
        "roles_to_train": (["assistant"], ["gpt"], ["assistant", "gpt"], ["gpt", "assistant"]),
    }
    for keys, values in usual.items():
        data.mark_if_usual(config, keys, values)
        config.require_equal(keys, "messages have the usual fields, and the loss is on each of the assistant's turns")
    for role, names in _ROLES.items():
        if set(config.words(f"roles.{role}")) <= names:
            config.mark(f"roles.{role}", SAME, data.RECOGNISED)
    config.require_off("roles", "the roles have their usual names")


def _carry_template(config: ForeignConfig) -> None:
    if str(config.get("chat_template_jinja")).endswith(".jinja"):
        config.emit(
            "data.collator.chat_template", config.get("chat_template_jinja"), "chat_template_jinja chat_template"
        )
    config.require_off("chat_template_jinja", "save it as a .jinja file, and give that as data.collator.chat_template")
    if (name := str(config.get("chat_template", "tokenizer_default"))) not in ("tokenizer_default", "jinja"):
        data.note_own_template(config, name, "chat_template")
    config.mark("chat_template", SAME, "the model's own chat template is used")


def _carry_end_of_turn(config: ForeignConfig) -> None:
    if isinstance(token := config.single("eot_tokens"), str):
        config.emit("data.collator.end_of_turn", token, "eot_tokens")
        if config.get("special_tokens.eos_token") == token:
            config.mark("special_tokens.eos_token", CARRIED, "data.collator.end_of_turn")
        config.require_off("special_tokens.eos_token", "the token that ends an answer also ends a sequence")
    else:
        config.carry("special_tokens.eos_token", "data.collator.end_of_turn")
    config.require_off(
        "special_tokens.[!p]* tokens eot_tokens added_tokens_overrides",
        "the tokenizer is not changed; save a changed one, and give it as data.collator.tokenizer_url",
        "<s>",
        "<unk>",
    )


def _carry_overlong(config: ForeignConfig, has_texts: bool) -> None:
    strategy = str(config.get("excess_length_strategy", "drop"))
    if ours := {"drop": "drop", "truncate": "keep_start"}.get(strategy):
        comment = "the original splits a text, too" * has_texts
        config.emit("data.collator.overlong", "auto" if has_texts else ours, "excess_length_strategy", comment)
    config.require_off("excess_length_strategy", "an over-long row is dropped, cut or split")
