"""`TrainingArguments`, and TRL's `SFTConfig`, `DPOConfig` and script arguments. A missing key has their default."""

from typing import get_args

from tools.importing.common import carry_preference_keys, push_final_model, set_epochs, single
from tools.importing.ledger import CARRIED, DEAD, GROUP, UNNEEDED, UNSUPPORTED, Ledger
from trainers.dpo_trainer import LossType

TELLING_KEYS = ("learning_rate", "per_device_train_batch_size", "num_train_epochs", "model_name_or_path", "output_dir")
_DPO_KEYS = ("beta", "max_prompt_length", "precompute_ref_log_probs", "sync_ref_model", "reference_free")
_SFT_KEYS = (
    "packing",
    "dataset_text_field",
    "completion_only_loss",
    "assistant_only_loss",
    "dataset_name",
    "max_length",
)
_SCHEDULES = {"linear": "linear", "constant": "constant", "constant_with_warmup": "constant"} | dict.fromkeys(
    ("cosine", "cosine_with_min_lr"), "cosine"
)
_UNNEEDED = {
    "HorizonLM shards, packs and fits memory by itself": """fsdp* deepspeed ddp_* accelerator_config parallelism_config
        local_rank n_gpu _n_gpu gradient_checkpointing* activation_* torch_* torchdynamo use_liger* liger_* use_cache
        jit_mode_eval padding_free pad_* packing_strategy eval_packing auto_find_batch_size tf32 half_precision_backend
        fp16_* bf16_full_eval mp_parameters no_cuda use_cpu use_mps_device use_ipex tpu_* attn_implementation dtype
        per_*_eval_batch_size average_tokens_across_devices full_determinism precompute_ref_batch_size padding_value
        model_init_kwargs.attn_implementation model_init_kwargs.device_map model_init_kwargs.*dtype label_pad_token_id
        model_init_kwargs.low_cpu_mem_usage use_logits_to_keep disable_dropout lora_task_type""",
    "no downloaded code is run": "trust_remote_code model_init_kwargs.trust_remote_code",
    "the data pipeline is our own": """dataloader_* dataset_num_proc dataset_kwargs remove_unused_columns
        label_names length_column_name ignore_data_skip shuffle_dataset data_seed past_index""",
    "it concerns only logging or evaluation": """log_* logging_* disable_tqdm debug skip_memory_metrics include_*
        trackio_* eval_* do_* prediction_loss_only batch_eval_metrics use_legacy_prediction_loop ray_scope
        metric_for_best_model greater_is_better project generate_during_eval dataset_test_split""",
    "the same command resumes, from the folder that follows the name": """output_dir overwrite_output_dir save_*
        resume_from_checkpoint restore_callback_states_from_checkpoint enable_jit_checkpoint""",
    "it concerns only uploads, whose token comes from your login": "hub_* push_to_hub*",
}


def translate(ledger: Ledger) -> None:
    def has_any(keys: tuple[str, ...]) -> bool:
        return any(ledger.prefix + key in ledger.source for key in keys)

    is_dpo = has_any(_DPO_KEYS) or single(ledger.get("loss_type")) in get_args(LossType)
    ledger.set_name("run_name" if ledger.get("run_name") else "output_dir")
    ledger.carry("seed", "seed")
    _model_and_data(ledger)
    (_preferences if is_dpo else _supervised)(ledger)
    _optimization(ledger, default_rate=1e-6 if is_dpo else 2e-5 if has_any(_SFT_KEYS) else 5e-5)
    _adapters(ledger)
    _outputs(ledger)
    ledger.must_be("packing", "there a batch counts packed rows; here it counts examples, which are always packed")
    ledger.must_be("group_by_length train_sampling_strategy", "rows are not grouped by length", "random")
    ledger.must_be("load_best_model_at_end", "the final model is the last one; see trainer.checkpoint.keep_best")
    ledger.must_be(
        "accelerator_config.split_batches split_batches", "the batch is taken as each device's; use --devices 1"
    )
    own_optimizer = "deepspeed.optimizer.type deepspeed.scheduler.type deepspeed.gradient_clipping"
    ledger.must_be(own_optimizer, "the optimizer and schedule are read from the trainer's own arguments", "auto")
    for reason, keys in _UNNEEDED.items():
        ledger.mark(keys, UNNEEDED, reason)
    if ledger.get("deepspeed"):
        ledger.notes.append(
            "The DeepSpeed config was not read. Check that it sets no optimizer or schedule of its own."
        )


def _model_and_data(ledger: Ledger) -> None:
    if "initialization" not in ledger.recipe:
        ledger.set_model("model_name_or_path")
        ledger.set_place("data.dataset.path", ledger.get("dataset_name"), "dataset_name", "the data")
    if ledger.get("model_revision", "main") != "main" and "initialization_revision" not in ledger.recipe:
        ledger.carry("model_revision", "initialization_revision")
    ledger.mark("model_revision", UNNEEDED, "it is the default, or the cache's path has the commit")
    for key, target in {"config": "name", "train_split": "split", "streaming": "streaming"}.items():
        ledger.carry(f"dataset_{key}", f"data.dataset.{target}")
    ledger.carry("chat_template_path", "data.collator.chat_template")
    if ledger.get("eos_token") == "<EOS_TOKEN>":
        ledger.mark("eos_token", DEAD, "transformers hides the real value when it saves")
    else:
        ledger.carry("eos_token", "data.collator.end_of_turn")
    if ledger.switch("dataloader_drop_last"):
        ledger.set("data.last_batch", "drop", "dataloader_drop_last")
    if ledger.get("train_sampling_strategy") == "sequential":
        ledger.set("data.shuffle", False, "train_sampling_strategy")
    if ledger.switch("bf16") or ledger.switch("fp16"):
        ledger.set("model.compute_dtype", "bfloat16", "bf16 fp16", "in place of float16" * ledger.switch("fp16"))
    elif ledger.get("bf16") is False:
        ledger.set("model.compute_dtype", "float32", "bf16 fp16")
    if "data.collator.max_length" not in ledger.recipe:
        limit = ledger.get("max_seq_length", ledger.source.get(f"{ledger.prefix}max_length", 1024))
        ledger.set(
            "data.collator.max_length",
            limit or "???",
            "max_length max_seq_length",
            "" if limit else "the original had no limit",
        )


def _supervised(ledger: Ledger) -> None:
    ledger.set("trainer._target_", "trainers.sft_trainer.SFTTrainer")
    keys = "assistant_only_loss completion_only_loss"
    if ledger.switch("assistant_only_loss"):
        ledger.set("data.collator.loss_on", "assistant", keys)
    elif ledger.get("completion_only_loss") is not None:
        ledger.set("data.collator.loss_on", "completion" if ledger.switch("completion_only_loss") else "all", keys)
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
    if ledger.number("label_smoothing_factor", 0):
        ledger.carry("label_smoothing_factor", "trainer.label_smoothing")


def _preferences(ledger: Ledger) -> None:
    ledger.set("trainer._target_", "trainers.dpo_trainer.DPOTrainer")
    carry_preference_keys(ledger)
    ledger.must_be("f_divergence_type loss_weights", "there is one loss, on plain log-ratios", "reverse_kl", [1.0])
    ledger.mark("f_alpha_divergence_coef", DEAD, "it is read only for that divergence")
    ledger.must_be("truncation_mode", "an over-long pair loses the start of its prompt, not its answers", "keep_end")


def _optimization(ledger: Ledger, default_rate: float) -> None:
    ledger.set_batch("per_device_train_batch_size", 8)
    if ledger.number("max_steps", -1) > 0:
        ledger.carry("max_steps", "trainer.max_steps")
        ledger.mark("num_train_epochs", DEAD, "max_steps comes first")
    else:
        ledger.mark("max_steps", DEAD, "the epochs decide")
        set_epochs(ledger, "num_train_epochs", 3)
    ledger.set("trainer.max_grad_norm", ledger.number("max_grad_norm", 1) or None, "max_grad_norm")
    is_adamw = str(ledger.get("optim", "adamw_torch")).startswith(
        ("adamw_torch", "adamw_hf", "adamw_apex", "paged_adamw_32")
    )
    ledger.set(
        f"{GROUP}._target_",
        "optax.adamw",
        "optim" if is_adamw and not str(ledger.get("optim")).endswith(("4bit", "8bit")) else "",
    )
    ledger.mark("optim", UNSUPPORTED, "the recipe has AdamW in float32; trainer.groups takes any Optax optimizer")
    arguments = {"lr": ("learning_rate", default_rate), "b1": ("adam_beta1", 0.9), "b2": ("adam_beta2", 0.999)}
    for name, (key, default) in (
        arguments | {"eps": ("adam_epsilon", 1e-8), "weight_decay": ("weight_decay", 0)}
    ).items():
        ledger.set(f"{GROUP}.{name}", float(ledger.number(key, default)), key)
    ledger.set(f"{GROUP}.no_weight_decay", "/(bias|scale)$")

    kind = str(ledger.get("lr_scheduler_type", "linear")).lower().removeprefix("schedulertype.")
    if kind in _SCHEDULES:
        ledger.set(f"{GROUP}.schedule", _SCHEDULES[kind], "lr_scheduler_type")
    ledger.mark("lr_scheduler_type", UNSUPPORTED, f"the schedules are {', '.join(_SCHEDULES)}")
    if kind == "cosine_with_min_lr":
        ledger.carry("lr_scheduler_kwargs.min_lr", f"{GROUP}.final_lr")
        ledger.carry("lr_scheduler_kwargs.min_lr_rate", f"{GROUP}.min_lr_ratio")
    key = "warmup_steps" if ledger.number("warmup_steps", 0) else "warmup_ratio"
    if kind != "constant":
        ledger.set(f"{GROUP}.warmup_steps", ledger.number(key, 0), key)
    ledger.mark("warmup_steps warmup_ratio", DEAD, "the other of the two decides, or the schedule has no warm-up")


def _adapters(ledger: Ledger) -> None:
    if not ledger.switch("use_peft"):
        return ledger.mark("use_peft lora_* use_rslora use_dora", DEAD, "use_peft is off")
    ledger.set("model.lora.rank", ledger.number("lora_r", 16), "use_peft lora_r")
    ledger.carry("lora_alpha", "model.lora.alpha", 32)
    modules = ledger.get("lora_target_modules", ["q_proj", "v_proj"])
    if single(modules) == "all-linear":
        ledger.mark("lora_target_modules", CARRIED, "model.lora.modules")
    else:
        ledger.set(
            "model.lora.modules", modules.split() if isinstance(modules, str) else modules, "lora_target_modules"
        )
    ledger.must_be("lora_dropout use_rslora use_dora lora_modules_to_save", "LoRA is plain and has no dropout")


def _outputs(ledger: Ledger) -> None:
    held_out = ledger.get("eval_strategy", ledger.get("evaluation_strategy", "no")) not in ("no", False)
    if held_out and ledger.get("dataset_name"):
        for key in ("path", "name"):
            if value := ledger.recipe.get(f"data.dataset.{key}"):
                ledger.set(f"data.eval_dataset.{key}", value)
        ledger.carry("dataset_test_split", "data.eval_dataset.split", "test")
    elif held_out:
        ledger.leave_open("data.eval_dataset.path", "the held-out data")
    targets = {"save": "trainer.checkpoint.interval", "logging": "trainer.log_interval"}
    for name, target in (targets | ({"eval": "trainer.eval_interval"} if held_out else {})).items():
        strategy = ledger.get(f"{name}_strategy", ledger.get("evaluation_strategy") if name == "eval" else "steps")
        keys, every = f"{name}_strategy {name}_steps", ledger.number(f"{name}_steps", 0)
        if strategy == "epoch" or (strategy == "steps" and every >= 1):
            ledger.set(
                target, "epoch" if strategy == "epoch" else every, keys + " evaluation_strategy" * (name == "eval")
            )
        elif strategy == "steps" and every > 0:
            ledger.leave_open(target, f"the updates in {every} of the run", keys)
    ledger.mark("evaluation_strategy", DEAD, "nothing is evaluated")
    ledger.carry("save_total_limit", "trainer.checkpoint.keep_last")
    trackers = str(ledger.get("report_to", ""))
    for name, target in (("wandb", "trainer.wandb.enabled"), ("tensorboard", "trainer.tensorboard")):
        if name in trackers:
            ledger.set(target, True, "report_to")
    ledger.mark("report_to", UNNEEDED, "metrics.jsonl has every update")
    if ledger.switch("push_to_hub"):
        push_final_model(ledger, "push_to_hub", ledger.switch("hub_private_repo"))
        ledger.carry("hub_model_id", "trainer.huggingface.repo_id")
