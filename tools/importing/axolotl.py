"""Translates Axolotl's config, which passes most keys on to transformers and TRL under other names and defaults."""

import math
import re
from pathlib import PurePath

from horizonlm_base.errors import UserError
from collators.chat import reasoning
from tools.importing import data, lora, model, objectives, rate_groups, training_arguments
from tools.importing.foreign import CARRIED, DIFFERENT, GROUP, IGNORED, OFF, PRECISION, SAME, UNNEEDED, ForeignConfig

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
    "ensure_weight_tying": "peft_ensure_weight_tying",
    "layers_to_transform": "peft_layers_to_transform",
}
_DEFAULTS = {"num_train_epochs": 1, "lr_scheduler_type": "cosine", "save_total_limit": 4, "lora_r": None}
_RL_METHODS = ("dpo", "ipo", "kto", "orpo", "simpo", "grpo")
_HARMLESS_PLUGINS = re.compile(
    r"axolotl\.integrations\.(liger|cut_cross_entropy|kernels|expert_parallel|context_parallel|swanlab|lm_eval)\..+"
)
_LACKING = {
    "only settings for text are imported": "processor_type processor_kwargs",
    "there is no training on integer weights, but for LoRA on a base that is quantised here": """qat gptq*
        nvfp4_* dsv4_fp4_* use_onebitllms model_quantization_config* peft.loftq_config""",
    "rows are not filtered; do that to the data": "dataset_exact_deduplication min_sample_len",
    "there is no diffusion objective": "diffusion diffusion_*",
    "a trained weight is never held at 0": "llmcompressor",
    "HorizonLM lacks ReLoRA": "relora relora_*",
    "a warm-up is linear": "lr_quadratic_warmup",
    "Axolotl itself no longer takes it; use sample_packing": "max_packed_sequence_len",
}
_LACKING_METHODS = {
    "DFT": ("use_dft", ""),
    "EAFT": ("use_eaft", "eaft_*"),
    "LISA": ("lisa_n_layers", "lisa_*"),
    "a schedule with restarts": ("jagged_restart_steps", "jagged_restart_*"),
}
_NOT_CARRIED = {
    (DIFFERENT, PRECISION): "embeddings_skip_upcast fp32_norm* optim_args.bf16_stochastic_round",
    (IGNORED, "Axolotl has no such key"): "eta_min adam_eps test_value",
    (DIFFERENT, "a run stops only if its loss is not finite"): "loss_watchdog_*",
    (SAME, "the model's own config and tokenizer say what they are"): """model_type type_of_model tokenizer_type
        is_*_derived_model cls_model_config""",
    (SAME, "only the text model is trained"): "freeze_mm_modules",
    (SAME, "a row's form is told by its columns"): "skip_prepare_dataset",
    (UNNEEDED, "HorizonLM shards, packs and fits memory by itself"): """flash_attention flash_attn_* flex_attention
        sdp_attention xformers_attention eager_attention lora_*_kernel unsloth_* cut_cross_entropy gc_steps ddp vllm
        chunked_cross_entropy* sample_packing_* multipack_real_batches device_map gpu_memory_limit low_cpu_mem_usage
        lora_on_cpu dp_replicate_size dp_shard_size heads_k_stride ring_attn_func dpo_padding_free
        dpo_use_logits_to_keep special_tokens.pad_token flex_attn_* flash_optimum sdpa_varlen fused_attn_kernel
        large_head_attention gemma4_hybrid_attn_impl fa_varlen_* batch_flattening tiled_mlp* selective_checkpointing
        layer_offloading ple_cpu_offload deepcompile max_memory gc_collect_steps experimental_skip_move_to_device
        qlora_sharded_model_loading base_model_ignore_patterns use_kernels use_*_kernels dpo_use_liger_kernel autotune_*
        use_scattermoe use_sonicmoe experts_implementation expert_backend expert_parallel_* moe_grouped_backend
        moe_dequant_chunk_size moe_bnb_fast llama4_linearized_experts context_parallel use_ray ray_*
        resources_per_worker""",
    (UNNEEDED, "the data pipeline is our own"): """dataset_prepared_path dataset_processes hf_use_auth_token
        tokenizer_use_fast dataset_keep_in_memory num_dataset_shards_to_save push_dataset_to_hub
        tokenizer_save_jinja_files *_multipack_buffer_size""",
    (UNNEEDED, "it concerns only logging or evaluation"): """wandb_* use_wandb mlflow_* use_mlflow hf_mlflow_* comet_*
        use_comet evals_per_epoch strict use_swanlab swanlab_* use_trackio use_otel_metrics otel_* *profiler_*
        lm_eval_* gradio_* generate_samples num_generation_samples generation_*""",
    (UNNEEDED, "the same command resumes, from the folder that follows the name"): "auto_resume_from_checkpoints",
}
# Each data set has a `type`, which names the code that turns its rows into text.
_IN_THE_CHAT_TEMPLATE = re.compile(
    r"chat_template(\.default|\.argilla|\.argilla_chat)?|(bradley_terry|orpo)\.chat_template"
)
_IN_ITS_OWN_TEMPLATE = re.compile(
    r"alpaca(:\w+)?|sharegpt|(chatml|llama3)\.(intel|icr|ultra|prompt_pairs|argilla|argilla_chat)"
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
    if str(config.get("optim")).startswith("muon"):
        config.reject("optim", training_arguments.OTHER_MUON)
    training_arguments.carry_optimization(config, default_rate=None)
    _carry_schedule(config)
    _carry_early_floor(config)
    _carry_adapter(config)
    _carry_outputs(config)
    model.carry_unfrozen(config, "unfrozen_parameters")
    rate_groups.carry_rate_groups(config)
    model.carry_fresh_weights(config, "reinit_weights")
    _carry_router_loss(config)
    if all(map(_HARMLESS_PLUGINS.fullmatch, config.words("plugins"))):
        config.mark("plugins", UNNEEDED, "these only bring faster kernels, sharding or reports")
    for reason, keys in _LACKING.items():
        config.require_off(keys, reason)
    config.require_methods_off(_LACKING_METHODS)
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
    if config.get("bf16", "auto") == "auto" and not config.flag("bfloat16"):
        config.emit("model.compute_dtype", "auto", "bf16 fp16")
    elif config.flag("bfloat16") or config.flag("float16"):
        config.emit("model.compute_dtype", "bfloat16", "bf16 fp16")
    else:
        training_arguments.carry_precision(config)
    config.mark("bfloat16 float16", CARRIED, "model.compute_dtype")
    training_arguments.carry_float8(config)


def _carry_router_loss(config: ForeignConfig) -> None:
    for section in ("model_config", "overrides_of_model_config"):
        if config.flag(switch := f"{section}.output_router_logits"):
            config.leave_open("trainer.router_aux_loss_weight", "router_aux_loss_coef of the model's config", switch)
            config.carry(f"{section}.router_aux_loss_coef", "trainer.router_aux_loss_weight")


def _carry_batch(config: ForeignConfig) -> None:
    rows = config.count("micro_batch_size", 1)
    if config.get("batch_size") and not config.get("gradient_accumulation_steps"):
        config.defaults["gradient_accumulation_steps"] = config.count("batch_size") // rows
        config.mark("batch_size", CARRIED, "trainer.global_batch_size")
    config.require_off("batch_size", "micro_batch_size and gradient_accumulation_steps give the batch")
    training_arguments.count_data_parallel_devices(
        config, "tensor_parallel_size context_parallel_size context_parallel.size sequence_parallel_degree"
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
    if kind == "simpo":
        objectives.require_no_nll(config)
    if kind == "grpo":
        config.notes.append(objectives.TEXT_PROMPTS_NOTE)
    else:
        config.notes.append("A row over sequence_len is cut here, and the original dropped it.")


def _carry_schedule(config: ForeignConfig) -> None:
    if config.recipe.get(f"{GROUP}.schedule") == "cosine":
        config.carry("cosine_min_lr_ratio", f"{GROUP}.min_lr_ratio")
    if (target := f"{GROUP}.warmup_steps") not in config.recipe:
        return
    in_epochs = _updates_in_epochs(config)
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


def _carry_early_floor(config: ForeignConfig) -> None:
    """End the cosine after a share of the run. The warm-up must be set, since that share includes it."""
    key, target = "cosine_constant_lr_ratio", f"{GROUP}.decay_steps"
    if not (config.recipe.get(f"{GROUP}.schedule") == "cosine" and config.get("cosine_min_lr_ratio")):
        return config.mark(key, IGNORED, "it needs a cosine with cosine_min_lr_ratio")
    if not (share := config.number(key, 0)):
        return
    total = config.recipe.get("trainer.max_steps", _updates_in_epochs(config))
    warmup = config.recipe[f"{GROUP}.warmup_steps"]
    if not (isinstance(total, int) and total):
        config.leave_open(target, f"the updates in {share} of the run, less the warm-up; --rows works them out", key)
    elif int(share * total) > warmup:
        config.emit(target, int(share * total) - warmup, key)
    config.require_off(key, "the cosine would end within the warm-up")


def _updates_in_epochs(config: ForeignConfig) -> int:
    return math.ceil(round((config.updates_in_an_epoch or 0) * config.number("num_train_epochs"), 9))


def _carry_adapter(config: ForeignConfig) -> None:
    if not config.get("adapter"):
        config.mark("adapter", SAME, OFF)
        return config.mark("lora_* peft_*", IGNORED, "there is no adapter")
    config.choice("adapter", ("lora", "qlora"), "lora")
    config.number("lora_alpha")  # This only checks that it is set, since Axolotl has no default.
    if config.flag("lora_target_linear"):
        if {"embed_tokens", "lm_head"} & set(targets := config.words("lora_target_modules")):
            config.reject("lora_target_modules", "the embedding and the head take no adapter")
        lora.carry_lora(config, "adapter", targets, "lora_target_linear")
    else:
        default = "" if config.get("lora_target_parameters") else "q_proj v_proj"
        lora.carry_lora(config, "adapter", lora.read_targets(config, default))
    config.mark("lora_fan_in_fan_out", SAME, "PEFT corrects it to fit each layer")
    if "model.quantize" in config.recipe:
        config.mark("quantize_moe_experts", SAME, "experts are quantised with the other projections")
        config.require_off("bnb_config_kwargs.bnb_4bit_quant_type", "4 bits are NF4 here", "nf4")
        config.mark("bnb_config_kwargs nf4_backend", DIFFERENT, PRECISION)
    config.require_off("lora_model_dir", "give that adapter as initialization, and leave its shape out of model.lora")


def _carry_outputs(config: ForeignConfig) -> None:
    config.defaults |= {f"{name}_strategy": "steps" for name in ("save", "eval") if config.get(f"{name}_steps")}
    config.defaults.setdefault("save_strategy", "epoch")
    save, evaluate = config.number("save_steps", 0), config.number("eval_steps", 0)
    if save and evaluate and save % evaluate == 0:  # Axolotl then loads the best weights unasked.
        config.defaults["load_best_model_at_end"] = True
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
    if not (entries := data.expand_entries(config, key)):
        raise UserError("datasets is empty, so there is nothing to train on. Correct the file.")
    sections = data.sections_for([PurePath(str(config.get(f"{entry}.path"))).stem for entry in entries])
    for entry, section in zip(entries, sections, strict=True):
        _carry_source(config, entry, section)
        if key == "pretraining_dataset" or config.flag("streaming"):
            config.emit(f"{section}.streaming", True, "streaming")
    for entry in (held_out := data.expand_entries(config, "test_datasets"))[:1]:
        _carry_source(config, entry, "data.eval_dataset")
    config.require_off(" ".join(held_out[1:]), "there is one source of held-out rows")
    data.carry_held_out(config, "val_set_size")
    data.weigh_by_rows(config, sections)
    _carry_template(config)
    _carry_dropped_system(config, [*entries, *held_out[:1]])
    _carry_tokens(config)
    if key == "pretraining_dataset":
        objectives.carry_objective(config, "pretrain")
        config.recipe.pop("data.collator.loss_on", None)
        for size in ("pretrain_multipack_buffer_size", "streaming_multipack_buffer_size"):
            config.carry(size, "data.shuffle_window")
    elif not (config.get("rl") or config.get("reward_model")):
        _carry_overlong(config, any(config.get(f"{entry}.type") == "completion" for entry in entries))
    if (key == "pretraining_dataset" or config.flag("streaming")) and config.get("shuffle_merged_datasets") is False:
        config.emit("data.shuffle", False, "shuffle_merged_datasets")  # Nothing else shuffles a stream there.
    if config.flag("curriculum_sampling") and config.get("shuffle_merged_datasets") is False:
        config.emit("data.shuffle", False, "curriculum_sampling shuffle_merged_datasets")
    elif config.flag("curriculum_sampling"):
        config.mark("curriculum_sampling", DIFFERENT, "the rows are shuffled in every epoch, and there only once")
    config.mark("shuffle_merged_datasets", SAME, "every epoch is shuffled, there as here")


def _carry_source(config: ForeignConfig, entry: str, section: str) -> None:
    method = str(config.get("rl", "sft"))
    with config.within(entry):
        data.carry_files(config, section)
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
        "field_thinking template_thinking_key": reasoning.FIELDS,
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
    data.carry_template_text(config, "chat_template_jinja")
    config.require_off("chat_template_jinja", "it is neither a chat template nor a .jinja file")
    if config.flag("tokenizer_use_mistral_common"):
        data.note_own_template(config, "that of mistral-common", "tokenizer_use_mistral_common")
    if (name := str(config.get("chat_template", "tokenizer_default"))) not in ("tokenizer_default", "jinja"):
        data.note_own_template(config, name, "chat_template")
    if config.template:
        config.mark("chat_template", CARRIED, "data.collator.chat_template")
    config.mark("chat_template", SAME, "the model's own chat template is used")


def _carry_dropped_system(config: ForeignConfig, entries: list[str]) -> None:
    dropping = []
    for entry in entries:
        key, kind = f"{entry}.drop_system_message", config.get(f"{entry}.type")
        if config.get("rl") or kind not in ("chat_template", "bradley_terry.chat_template"):
            config.require_off(key, "it is carried over only for the type chat_template, and without rl")
        elif config.flag(key):
            dropping.append(key)
    if dropping and all(
        config.get(f"{entry}.type") == "completion" or f"{entry}.drop_system_message" in dropping for entry in entries
    ):
        data.drop_system_messages(config, dropping)
    config.require_off("*.drop_system_message", "all data sets get one chat template, so all must drop it or none")


def _carry_tokens(config: ForeignConfig) -> None:
    if isinstance(token := config.single("eot_tokens"), str):
        config.emit("data.collator.end_of_turn", token, "eot_tokens")
        if config.get("special_tokens.eos_token") == token:
            config.mark("special_tokens.eos_token", CARRIED, "data.collator.end_of_turn")
    else:
        config.carry("special_tokens.eos_token", "data.collator.end_of_turn")
    for name, usual in {"bos_token": "<s>", "unk_token": "<unk>", "eos_token": None}.items():
        given = (key := f"special_tokens.{name}") not in config.statuses and config.get(key)
        if given and given == getattr(model.read_tokenizer(config), name, usual):
            config.mark(key, SAME, "it is the tokenizer's own")
    config.require_off("special_tokens.eos_token", "the token that ends an answer also ends a sequence")
    model.check_added_tokens(config, "tokens special_tokens.additional_special_tokens")
    config.require_off("special_tokens.[!p]* eot_tokens added_tokens_overrides", model.NEW_TOKENS)
    model.carry_padded_vocabulary(config, "resize_token_embeddings_to_32x", 32)


def _carry_overlong(config: ForeignConfig, has_texts: bool) -> None:
    strategy = str(config.get("excess_length_strategy", "drop"))
    if ours := {"drop": "drop", "truncate": "keep_start"}.get(strategy):
        comment = "the original splits a text, too" * has_texts
        config.emit("data.collator.overlong", "auto" if has_texts else ours, "excess_length_strategy", comment)
    config.require_off("excess_length_strategy", "an over-long row is dropped, cut or split")
