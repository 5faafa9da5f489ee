"""Translates LLaMA-Factory's config: `TrainingArguments`, with its own keys for the method and the data."""

from pathlib import Path

from horizonlm_base.errors import UserError, suggest
from tools.importing import data, lora, model, objectives, training_arguments
from tools.importing.foreign import CARRIED, DIFFERENT, IGNORED, OFF, PRECISION, SAME, UNNEEDED, ForeignConfig
from tools.importing.parsing import parse_file

_ALIASES = {
    "lora_r": "lora_rank",
    "lora_target_modules": "lora_target",
    "lora_modules_to_save": "additional_target",
    "beta": "pref_beta",
    "label_smoothing": "dpo_label_smoothing",
    "rpo_alpha": "pref_ftx",
    "desirable_weight": "kto_chosen_weight",
    "undesirable_weight": "kto_rejected_weight",
    "early_stopping_patience": "early_stopping_steps",
}
_PREF_LOSSES = ("sigmoid", "hinge", "ipo", "orpo", "simpo")
_OUTSIDE_THE_LAYERS = ("embed_tokens", "lm_head", "norm")
_NOT_CARRIED = {
    (DIFFERENT, PRECISION): "pure_bf16 upcast_*",
    (SAME, "it concerns images and sound, and the rows are text"): """image_* video_* audio_* media_dir
        freeze_vision_tower freeze_multi_modal_*""",
    (SAME, "the recipe trains"): "do_train",
    (UNNEEDED, "HorizonLM shards, packs and fits memory by itself"): """flash_attn enable_liger_kernel use_unsloth*
        disable_gradient_checkpointing use_reentrant_gc low_cpu_mem_usage offload_folder ray_* resources_per_worker
        placement_strategy master_addr master_port use_v1_kernels use_kt kt_weight_path use_mca *_fusion overlap_*
        use_distributed_optimizer sequence_parallel expert_model_parallel_size moe_grouped_gemm recompute_*
        moe_token_dispatcher_type""",
    (UNNEEDED, "the data pipeline is our own"): """overwrite_cache preprocessing_* cache_dir data_shared_file_system
        use_fast_tokenizer tokenized_path""",
    (UNNEEDED, "it concerns only logging or evaluation"): """plot_loss compute_accuracy predict_with_generate
        print_param_status use_swanlab swanlab_* enable_torch_profiler profiler_*""",
    (UNNEEDED, "it concerns only uploads, whose token comes from your login"): "*_hub_token",
}
_LACKING_METHODS = {
    "GaLore": ("use_galore", "galore_*"),
    "APOLLO": ("use_apollo", "apollo_*"),
    "BAdam": ("use_badam", "badam_*"),
    "Adam-mini": ("use_adam_mini", ""),
    "PiSSA": ("pissa_init", "pissa_iter"),
    "DFT": ("use_dft_loss", ""),
    "ASFT": ("use_asft_loss", "asft_*"),
    "EAFT": ("use_eaft_loss", "eaft_*"),
    "Mixture-of-Depths": ("mixture_of_depths", ""),
}
# A config only names its data sets. This file says where each one is, and what its columns are.
_DATASET_INFO = "dataset_info.json"
_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output", "kto_tag": "label"} | {
    name: name for name in ("history", "messages", "system", "tools", "chosen", "rejected")
}
_COLUMNS_READ_BY_DEFAULT = ("history", "system", "tools", "context")
_USUAL_TAGS = {
    "role_tag": ("from", "role"),
    "content_tag": ("value", "content"),
    "user_tag": ("human", "user"),
    "assistant_tag": ("gpt", "assistant", "model"),
    "system_tag": ("system",),
    "observation_tag": ("observation", "tool", "function"),
    "function_tag": ("function_call",),
}


def translate(config: ForeignConfig) -> None:
    if not config.flag("do_train", not config.has("do_eval do_predict")):
        raise UserError("Without do_train this config trains nothing. No recipe was written; see horizonlm evaluate.")
    config.aliases, config.defaults = dict(_ALIASES), {"bf16": config.flag("pure_bf16")}
    stage = config.choice("stage", ("pt", "sft", "rm", "dpo", "kto"), "sft")
    config.emit_name("run_name" if config.get("run_name") else "output_dir")
    config.emit_model("model_name_or_path")
    if config.get("model_revision", "main") != "main":
        config.carry("model_revision", "initialization_revision")
    config.mark("model_revision", SAME, "it is the default")
    training_arguments.carry_precision(config)
    training_arguments.carry_float8(config)
    training_arguments.carry_order(config)
    config.emit("data.collator.max_length", config.count("cutoff_len", 2048), "cutoff_len")
    training_arguments.count_data_parallel_devices(
        config, "tensor_model_parallel_size pipeline_model_parallel_size context_parallel_size"
    )
    config.emit_batch("per_device_train_batch_size", 8)
    if stage in ("pt", "sft") and (config.flag("packing", stage == "pt") or config.flag("neat_packing")):
        data.count_examples_in_packed_batch(config, "packing neat_packing")
    _carry_objective(config, stage)
    _carry_data(config, stage)
    training_arguments.carry_optimization(config, default_rate=5e-5)
    _carry_method(config)
    training_arguments.carry_outputs(config)
    config.carry("moe_aux_loss_coef", "trainer.router_aux_loss_weight")
    model.check_added_tokens(config, "add_tokens add_special_tokens")
    model.carry_padded_vocabulary(config, "resize_vocab", 1)
    model.carry_fresh_weights(config, "train_from_scratch")
    config.require_equal("ignore_pad_token_for_loss", "padding is never trained on", True)
    config.require_methods_off(_LACKING_METHODS)
    config.require_off("pissa_convert", "HorizonLM lacks PiSSA")
    config.require_off("use_muon", training_arguments.OTHER_MUON)
    config.mark_each(_NOT_CARRIED)
    training_arguments.mark_remaining_keys(config)


def _carry_objective(config: ForeignConfig, stage: str) -> None:
    config.mark("stage", CARRIED, "trainer._target_")
    if stage == "pt":
        objectives.carry_objective(config, "pretrain")
        config.emit("data.collator.overlong", "split" if config.flag("packing", True) else "keep_start")
        config.mark("template", DIFFERENT, "a text ends with the tokenizer's own end token, whichever the template has")
    elif stage == "sft":
        objectives.carry_objective(config, "sft")
        targets = "all" if config.flag("train_on_prompt") else "last_turn" if config.flag("mask_history") else "auto"
        config.emit("data.collator.loss_on", targets, "train_on_prompt mask_history")
    elif stage == "rm":
        objectives.carry_objective(config, "reward")
        config.defaults["disable_dropout"] = False  # Its trainer for this stage is not TRL's.
        config.notes.append("A pair over cutoff_len is dropped here, and the original cut it.")
    else:
        _carry_preferences(config, stage)
    if config.get("template") and stage != "pt":
        data.note_own_template(config, str(config.get("template")), "template")
    if not config.flag("enable_thinking", True) and stage != "pt":
        config.emit("data.collator.template_arguments.enable_thinking", False, "enable_thinking")
    config.mark("enable_thinking", SAME, OFF)
    if config.get("default_system") and stage != "pt":
        data.carry_system_prompt(config, "default_system", str(config.get("default_system")))
    others = "pref_* dpo_label_smoothing kto_chosen_weight kto_rejected_weight simpo_gamma ppo_*"
    config.mark(others, IGNORED, "it belongs to another stage or loss")


def _carry_preferences(config: ForeignConfig, stage: str) -> None:
    loss = config.choice("pref_loss", _PREF_LOSSES, "sigmoid") if stage == "dpo" else None
    if loss in ("orpo", "simpo"):
        config.mark("pref_loss", CARRIED, "trainer._target_")
        objectives.carry_objective(config, loss)
    else:
        config.aliases |= {"loss_type": "pref_loss"} if stage == "dpo" else {}
        objectives.carry_objective(config, stage)
        config.carry("ref_model", "trainer.ref_model")
    config.require_off("pref_ftx pref_bco_weight", "this loss takes no further term")


def _carry_method(config: ForeignConfig) -> None:
    method = config.choice("finetuning_type", ("lora", "freeze", "full"), "lora")
    config.require_off(
        "adapter_name_or_path", "give that adapter as initialization, and leave its shape out of model.lora"
    )
    if method == "lora":
        config.defaults |= {"lora_r": 8, "lora_alpha": 2 * config.count("lora_rank", 8)}
        is_all = (targets := config.words("lora_target", "all")) == ["all"]
        lora.carry_lora(config, "finetuning_type create_new_adapter", [] if is_all else targets, "lora_target" * is_all)
    elif method == "freeze":
        _carry_freeze(config)
    config.mark("finetuning_type", SAME, "all parameters are trained by default")
    others = "freeze_trainable_* freeze_extra_modules" + " lora_* use_dora additional_target" * (method != "lora")
    config.mark(others, IGNORED, "it belongs to another finetuning_type")


def _carry_freeze(config: ForeignConfig) -> None:
    layers = config.number("freeze_trainable_layers", 2)
    which = "interleaved" if config.flag("use_llama_pro") else "last" if layers > 0 else "first"
    keys = "finetuning_type freeze_trainable_layers use_llama_pro"
    config.emit("trainer.trained_layers", {"which": which, "count": abs(layers)}, keys)
    extra = config.words("freeze_extra_modules")
    if frozen := [module for module in _OUTSIDE_THE_LAYERS if module not in extra]:
        config.emit("trainer.frozen", [f"^({'|'.join(frozen)})/"])
    if set(extra) <= set(_OUTSIDE_THE_LAYERS):
        config.mark("freeze_extra_modules", CARRIED, "trainer.frozen")
    config.require_off("freeze_trainable_modules freeze_extra_modules", "write it as patterns in trainer.frozen", "all")


def _carry_data(config: ForeignConfig, stage: str) -> None:
    if not (names := _dataset_names(config, "dataset")):
        raise UserError("dataset is empty, so there is nothing to train on. Correct the file.")
    sections, held_out = data.sections_for(names), _dataset_names(config, "eval_dataset")
    wanted = dict(zip(sections, names, strict=True)) | ({"data.eval_dataset": held_out[0]} if held_out else {})
    file = _find_dataset_info(config)
    if file:
        _add_dataset_entries(config, file, list(wanted.values()))
    for section, name in wanted.items():
        key = "eval_dataset" if section == "data.eval_dataset" else "dataset dataset_dir"
        config.mark(key, CARRIED, section if section.count(".") == 1 else "data.mixture")
        if file:
            with config.within(f"dataset_info.{name}"):
                _carry_location(config, section, file.parent)
                _carry_columns(config, section, stage)
        elif config.get("dataset_dir") == "ONLINE":
            data.emit_data_path(config, section, name, "")
        else:
            config.leave_open(f"{section}.path", f"the data set {name}; --dataset-info gives its place and columns")
        _carry_streaming_and_slice(config, section)
    if len(held_out) > 1:
        config.reject("eval_dataset", "there is one source of held-out rows")
    data.carry_held_out(config, "val_size")
    _carry_mixture(config, sections)


def _dataset_names(config: ForeignConfig, key: str) -> list[str]:
    value = config.get(key, "")
    return [
        name for each in (value if isinstance(value, list) else str(value).split(",")) if (name := str(each).strip())
    ]


def _find_dataset_info(config: ForeignConfig) -> Path | None:
    beside = config.folder.absolute() / _DATASET_INFO
    file = config.dataset_info or config.find_file(f"{config.get('dataset_dir', 'data')}/{_DATASET_INFO}")
    file = file or (beside if beside.is_file() else None)
    config.notes += [f"The data sets are those of {file}."] * bool(file)
    return file


def _add_dataset_entries(config: ForeignConfig, file: Path, names: list[str]) -> None:
    """Copy the named entries of `dataset_info.json` into the config, so that their keys get a status too."""
    info = parse_file(file).values
    for name in names:
        if not (entry := {f"dataset_info.{key}": value for key, value in info.items() if key.startswith(f"{name}.")}):
            nearest = suggest(name, {key.partition(".")[0] for key in info})
            raise UserError(f"{file} has no data set {name}.{nearest} Add it, or give another with --dataset-info.")
        config.source |= entry


def _carry_location(config: ForeignConfig, section: str, folder: Path) -> None:
    if config.get("hf_hub_url"):
        data.emit_data_path(config, section, config.get("hf_hub_url"), "hf_hub_url")
        config.carry("subset", f"{section}.name")
        config.mark("ms_hub_url om_hub_url script_url file_name", SAME, "the copy on the Hub is read")
    elif config.get("file_name") and not config.get("script_url"):
        data.emit_data_path(config, section, str((folder / str(config.get("file_name"))).absolute()), "file_name")
    else:
        data.emit_data_path(config, section, config.get("cloud_file_name"), "cloud_file_name ms_hub_url om_hub_url")
    config.carry("split", f"{section}.split")
    config.require_off("script_url", "it names code, which is never run here")
    config.require_off("num_samples", "rows are not drawn by chance; slice the split, as in train[:1000]")
    config.require_off("folder", "name the files in data_files")


def _carry_columns(config: ForeignConfig, section: str, stage: str) -> None:
    config.choice("formatting", ("alpaca", "sharegpt", "openai"), "alpaca")
    config.mark("formatting ranking", SAME, data.RECOGNISED)
    if stage == "pt":
        return config.carry("columns.prompt", f"{section}.columns.text", "instruction")
    for theirs, ours in _COLUMNS.items():
        config.carry(f"columns.{theirs}", f"{section}.columns.{ours}")
    named = [config.get(f"columns.{theirs}") for theirs in _COLUMNS]
    unread = [*_COLUMNS_READ_BY_DEFAULT, *["input"] * config.has("columns.*")]
    comment = "the original reads only the columns that it is given"
    config.emit(f"{section}.ignore_columns", [column for column in unread if column not in named], comment=comment)
    config.require_off("columns.images columns.videos columns.audios", "only settings for text are imported")
    for tag, usual in _USUAL_TAGS.items():
        data.mark_if_usual(config, f"tags.{tag}", usual)
    config.require_off("tags", "messages and roles have their usual names")


def _carry_streaming_and_slice(config: ForeignConfig, section: str) -> None:
    split = str(config.recipe.get(f"{section}.split", "train"))
    if config.flag("streaming"):
        config.emit(f"{section}.streaming", True, "streaming")
        config.carry("buffer_size", "data.shuffle_window", 16384)
    if config.get("max_samples") and "[" in split:
        config.reject("max_samples", "a split takes one slice")
    elif config.get("max_samples"):
        config.emit(f"{section}.split", f"{split}[:{config.count('max_samples')}]", "max_samples")


def _carry_mixture(config: ForeignConfig, sections: list[str]) -> None:
    if config.flag("disable_shuffling"):
        config.emit("data.shuffle", False, "disable_shuffling")
    if len(sections) == 1 or config.get("mix_strategy", "concat") == "concat":
        config.mark("mix_strategy interleave_probs buffer_size", SAME, "each row is read once an epoch")
        return data.weigh_by_rows(config, sections)
    if len(shares := config.words("interleave_probs") or ["1"] * len(sections)) != len(sections):
        raise UserError(f"interleave_probs has {len(shares)} values for {len(sections)} data sets. Correct the file.")
    for section, share in zip(sections, shares, strict=True):
        config.emit(
            f"{section}.weight", float(share) if share.replace(".", "", 1).isdecimal() else share, "interleave_probs"
        )
    if config.get("mix_strategy") != "interleave_over":
        config.reject("mix_strategy", "an epoch lasts until every source has been read through")
    config.mark("mix_strategy", CARRIED, "data.mixture")
