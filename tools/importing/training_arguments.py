"""transformers' `TrainingArguments`, on which TRL, Axolotl and LLaMA-Factory build. A missing key has its default."""

import re

from tools.importing.common import push_final_model, set_epochs
from tools.importing.ledger import DEAD, GROUP, OFF, OTHERWISE, PRECISION, SAME, UNNEEDED, UNSUPPORTED, Ledger
from tools.importing.reading import read_settings

_ADAMW = re.compile(r"(paged_|ao_)?adamw(_torch\w*|_hf|_apex_fused|_bnb_8bit|_32bit|_[48]bit)")
_SCHEDULES = {"linear": "linear", "constant": "constant", "constant_with_warmup": "constant"} | dict.fromkeys(
    ("cosine", "cosine_with_min_lr"), "cosine"
)
_SHIPPED_DEEPSPEED = re.compile(r"(.*/)?(deepspeed_configs/zero[123]\w*|examples/deepspeed/ds_z[023]\w*)\.json")
"""Axolotl's and LLaMA-Factory's own files, which leave the schedule to the trainer."""
_PASSED_OVER = {
    (OTHERWISE, PRECISION): "tf32 bf16 fp16 half_precision_backend fp16_backend fp16_opt_level",
    (OTHERWISE, "the random order of the rows is our own, and follows seed"): "data_seed",
    (OTHERWISE, "the model is computed by our own code"): "trust_remote_code model_init_kwargs.trust_remote_code",
    (SAME, "the families have no dropout but LoRA's"): "disable_dropout",
    (SAME, "every epoch is shuffled, there as here"): "shuffle_dataset",
    (SAME, "the objective chooses the head"): "lora_task_type",
    (SAME, "a row's form is told by its columns"): """dataset_kwargs.skip_prepare_dataset remove_unused_columns
        label_names""",
    (UNNEEDED, "HorizonLM shards, packs and fits memory by itself"): """fsdp* deepspeed ddp_* accelerator_config
        parallelism_config local_rank n_gpu _n_gpu gradient_checkpointing* activation_* torch_* torchdynamo use_liger*
        liger_* use_cache jit_mode_eval padding_free pad_* mp_parameters no_cuda use_cpu use_mps_device use_ipex tpu_*
        attn_implementation precompute_ref_batch_size padding_value label_pad_token_id use_logits_to_keep
        ignore_bias_buffers past_index model_init_kwargs.attn_implementation model_init_kwargs.device_map
        model_init_kwargs.low_cpu_mem_usage model_init_kwargs.use_cache""",
    (UNNEEDED, "the data pipeline is our own"): "dataloader_* dataset_num_proc length_column_name",
    (UNNEEDED, "it concerns only logging or evaluation"): """log_* logging_* disable_tqdm debug skip_memory_metrics
        include_* trackio_* eval_* evaluation_strategy do_* prediction_loss_only batch_eval_metrics ray_scope project
        use_legacy_prediction_loop metric_for_best_model greater_is_better generate_during_eval dataset_test_split
        per_*_eval_batch_size *16_full_eval run_name""",
    (UNNEEDED, "the same command resumes, from the folder that follows the name"): """output_dir overwrite_output_dir
        save_* resume_from_checkpoint restore_callback_states_from_checkpoint enable_jit_checkpoint ignore_data_skip""",
    (UNNEEDED, "it concerns only uploads, whose token comes from your login"): "hub_* push_to_hub*",
}
_DTYPES = "dtype torch_dtype model_init_kwargs.dtype model_init_kwargs.torch_dtype"


def carry_precision(ledger: Ledger) -> None:
    if ledger.switch("bf16") or ledger.switch("fp16"):
        ledger.set("model.compute_dtype", "bfloat16", "bf16 fp16", "in place of float16" * ledger.switch("fp16"))
    elif any(str(ledger.get(key)).endswith("float16") for key in _DTYPES.split()):
        ledger.set("model.compute_dtype", "bfloat16", _DTYPES, "the type that the original loaded the model in")
    elif ledger.get("bf16") is False:
        ledger.set("model.compute_dtype", "float32", "bf16 fp16")


def carry_order(ledger: Ledger) -> None:
    ledger.carry("seed", "seed")
    if ledger.switch("dataloader_drop_last"):
        ledger.set("data.last_batch", "drop", "dataloader_drop_last")
    ledger.mark("dataloader_drop_last", SAME, OFF)
    if ledger.get("train_sampling_strategy") == "sequential":
        ledger.set("data.shuffle", ledger.switch("shuffle_dataset"), "train_sampling_strategy shuffle_dataset")


def carry_optimization(ledger: Ledger, default_rate: float | None) -> None:
    """After the batch, by which a part of an epoch is counted."""
    if ledger.number("max_steps", -1) > 0:
        ledger.carry("max_steps", "trainer.max_steps")
        ledger.mark("num_train_epochs", DEAD, "max_steps comes first")
    else:
        ledger.mark("max_steps", SAME, "the epochs decide")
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
    ledger.must_equal("lr_scheduler_kwargs", "a schedule takes only its final rate", {}, "")
    key = "warmup_steps" if ledger.number("warmup_steps", 0) else "warmup_ratio"
    if kind != "constant":
        ledger.set(f"{GROUP}.warmup_steps", ledger.number(key, 0), key)
        ledger.mark("warmup_steps", SAME, OFF)
    ledger.mark("warmup_steps warmup_ratio", DEAD, "warmup_steps decides, or the schedule has no warm-up")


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
    ledger.must_be(
        "auto_find_batch_size accelerator_config.gradient_accumulation_kwargs.num_steps",
        "it changes the batch; write the one in force as per_device_train_batch_size and gradient_accumulation_steps",
    )
    if isinstance(ledger.get("accelerator_config"), str):
        ledger.lack("accelerator_config", "that file is not read, and may change the batch; write its keys here")
    if ledger.switch("full_determinism"):
        ledger.set("trainer.deterministic", True, "full_determinism")
    if not ledger.switch("average_tokens_across_devices", True) and ledger.devices != 1:
        ledger.mark("average_tokens_across_devices", OTHERWISE, "every token of an update weighs the same")
    ledger.mark("average_tokens_across_devices", SAME, "every token of an update weighs the same")
    _check_deepspeed(ledger)
    ledger.mark(_DTYPES, OTHERWISE, PRECISION)
    ledger.mark_each(_PASSED_OVER)
    ledger.must_equal("model_init_kwargs.*", "the model is taken as its config.json has it", {})


def _check_deepspeed(ledger: Ledger) -> None:
    """Its own optimizer and schedule replace the trainer's."""
    if isinstance(name := ledger.get("deepspeed"), str):
        if file := ledger.find_file(name):
            values = read_settings(file).values
            ledger.source |= {f"{ledger.prefix}deepspeed.{key}": value for key, value in values.items()}
        elif not _SHIPPED_DEEPSPEED.fullmatch(name):
            ledger.lack("deepspeed", "its file is not here, and may set another optimizer or schedule; put it here")
    reason = "the optimizer and schedule are read from the trainer's own arguments"
    ledger.must_be("deepspeed.optimizer.type deepspeed.scheduler.type", reason, "auto", "AdamW")
    ledger.must_equal("deepspeed.gradient_clipping", reason, "auto", ledger.number("max_grad_norm", 1))
