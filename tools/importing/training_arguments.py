"""transformers' `TrainingArguments`, on which TRL, Axolotl and LLaMA-Factory build. A missing key has its default."""

import re

from tools.importing.common import push_final_model, set_epochs
from tools.importing.ledger import DEAD, GROUP, UNNEEDED, UNSUPPORTED, Ledger

_ADAMW = re.compile(r"(paged_|ao_)?adamw(_torch\w*|_hf|_apex_fused|_bnb_8bit|_32bit|_[48]bit)")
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
        model_init_kwargs.low_cpu_mem_usage use_logits_to_keep disable_dropout lora_task_type torch_dtype
        ignore_bias_buffers pad_token""",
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


def carry_precision(ledger: Ledger) -> None:
    if ledger.switch("bf16") or ledger.switch("fp16"):
        ledger.set("model.compute_dtype", "bfloat16", "bf16 fp16", "in place of float16" * ledger.switch("fp16"))
    elif ledger.get("bf16") is False:
        ledger.set("model.compute_dtype", "float32", "bf16 fp16")


def carry_order(ledger: Ledger) -> None:
    ledger.carry("seed", "seed")
    if ledger.switch("dataloader_drop_last"):
        ledger.set("data.last_batch", "drop", "dataloader_drop_last")
    if ledger.get("train_sampling_strategy") == "sequential":
        ledger.set("data.shuffle", False, "train_sampling_strategy")


def carry_optimization(ledger: Ledger, default_rate: float | None) -> None:
    """After the batch, by which a part of an epoch is counted."""
    if ledger.number("max_steps", -1) > 0:
        ledger.carry("max_steps", "trainer.max_steps")
        ledger.mark("num_train_epochs", DEAD, "max_steps comes first")
    else:
        ledger.mark("max_steps", DEAD, "the epochs decide")
        set_epochs(ledger, "num_train_epochs", 3)
    ledger.set("trainer.max_grad_norm", ledger.number("max_grad_norm", 1) or None, "max_grad_norm")
    optimizer = str(ledger.get("optim", "adamw_torch"))
    ledger.set(f"{GROUP}._target_", "optax.adamw", "optim" if _ADAMW.fullmatch(optimizer) else "")
    if _ADAMW.fullmatch(optimizer) and optimizer.endswith(("4bit", "8bit")):
        ledger.notes.append(f"AdamW's state is float32 here, so it takes more memory than that of {optimizer}.")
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
    ledger.must_be("lr_scheduler_kwargs", "a schedule takes only its final rate")
    key = "warmup_steps" if ledger.number("warmup_steps", 0) else "warmup_ratio"
    if kind != "constant":
        ledger.set(f"{GROUP}.warmup_steps", ledger.number(key, 0), key)
    ledger.mark("warmup_steps warmup_ratio", DEAD, "the other of the two decides, or the schedule has no warm-up")


def evaluates(ledger: Ledger) -> bool:
    return ledger.get("eval_strategy", ledger.get("evaluation_strategy", "no")) not in ("no", False)


def carry_outputs(ledger: Ledger) -> None:
    """After the data, since only a run with held-out rows evaluates."""
    held_out = ledger.recipe.keys() & {"data.eval_dataset.path", "data.held_out"}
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


def settle_the_rest(ledger: Ledger) -> None:
    """Last, since its patterns also match keys that are carried over."""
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
