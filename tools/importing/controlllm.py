"""Translates ControlLLM's saved config. That trainer ignores several keys, and counts intervals in micro-batches."""

from tools.importing import objectives, training_arguments
from tools.importing.foreign import DIFFERENT, GROUP, IGNORED, PRECISION, UNNEEDED, UNSUPPORTED, ForeignConfig

_DATA_SETS = {"OpenCoderSFTStage2": {"path": "OpenCoder-LLM/opc-sft-stage2", "name": "educational_instruct"}}
_UNFROZEN = {"interweave": "interleaved"}
_LORA = {"rank": 8, "alpha": 32, "modules": ["q_proj", "v_proj"], "dropout": 0.05}
_NOT_CARRIED = {
    (DIFFERENT, PRECISION): "fp16 use_fp16 mixed_precision enable_mixed_precision pure_bf16",
    (DIFFERENT, "a row over context_length is cut"): "handle_long_sequences long_sequence_threshold",
    (IGNORED, "the key of transformers' name is the live one"): "lr batch_size_training num_epochs val_batch_size",
    (IGNORED, "the trainer does not read it"): "gradient_clipping gradient_clipping_threshold",
    (UNNEEDED, "HorizonLM shards, packs and fits memory by itself"): """enable_fsdp enable_deepspeed fsdp_* low_cpu_fsdp
        sharding_* replica_group_size hsdp one_gpu no_cuda ddp_timeout gradient_checkpointing* use_fast_kernels
        num_workers_dataloader""",
    (UNNEEDED, "it concerns only the original's saving and logging"): """checkpoint_type dist_checkpoint_folder resume_*
        overwrite_output_dir save_* eval* max_eval_step logging_steps per_device_eval_batch_size debug enable_memory_*
        flop_counter* use_profiler hf_hub_metrics_cache_dir""",
}


def translate(config: ForeignConfig) -> None:
    if config.flag("hsdp"):
        shards = config.number("sharding_group_size")
        config.devices = config.devices or shards * config.number("replica_group_size", 1)
        config.emit("mesh.data_axis_size", -1, "hsdp replica_group_size sharding_strategy")
        config.emit("mesh.fsdp_axis_size", shards, "sharding_group_size")
    config.carry("seed", "seed")
    config.emit_model("model_name")
    if config.flag("mixed_precision") or config.flag("pure_bf16"):
        config.emit("model.compute_dtype", "bfloat16", "mixed_precision enable_mixed_precision pure_bf16")
    _carry_data(config)
    objectives.emit_target(config, "sft")
    _carry_optimization(config)
    _carry_trained_parameters(config)
    _carry_outputs(config)
    config.notes.append(
        "The original averaged the means of its micro-batches. Here every token of an update weighs the same."
    )
    config.require_off("batching_strategy", "there a batch counts packed rows; here it counts examples", "padding")
    config.require_off(
        "max_step max_train_step max_tokens_per_batch memory_per_token", "set trainer.max_steps yourself", -1
    )
    config.require_off("trainer", "only the native trainer's keys are known", "native")
    config.require_off("precompute_batches", "an update has a fixed number of rows")
    config.mark_feature("curriculum_phases", "curriculum_learning", config.flag("curriculum_learning"))
    config.mark_feature("gamma step_size", "the schedule in steps", not config.flag("lr_scheduler_per_iter", True))
    config.mark_each(_NOT_CARRIED)


def _carry_data(config: ForeignConfig) -> None:
    if known := _DATA_SETS.get(str(config.single("dataset"))):
        for key, value in known.items():
            config.emit(f"data.dataset.{key}", value, "dataset")
    else:
        config.leave_open("data.dataset.path", f"the data, which was {config.get('dataset')}", "dataset")
    if tokenizer := config.get("tokenizer_name"):
        config.emit_path("data.collator.tokenizer_url", tokenizer, "tokenizer_name", "the tokenizer")
    config.carry("context_length", "data.collator.max_length", 8192)
    config.emit("data.last_batch", "drop" if config.flag("drop_last", True) else "short", "drop_last")


def _carry_optimization(config: ForeignConfig) -> None:
    config.emit_batch("per_device_train_batch_size", 1)
    training_arguments.carry_epochs(config, "num_train_epochs", 3)
    clipping = config.number("max_grad_norm", 0 if config.has("max_grad_norm") else 1)
    config.emit("trainer.max_grad_norm", clipping if clipping > 0 else None, "max_grad_norm")
    rate, warmup = config.number("learning_rate"), config.number("warmup_steps", 0)
    config.emit(f"{GROUP}._target_", "optax.adamw", "optimizer" if config.get("optimizer") == "AdamW" else "")
    for name, value in {"lr": rate, "b1": 0.9, "b2": 0.999, "eps": 1e-8}.items():
        config.emit(f"{GROUP}.{name}", value, "learning_rate")
    if ratio := config.number("weight_decay_ratio", 0):
        decay = float(f"{ratio * rate:.12g}")
        config.emit(f"{GROUP}.weight_decay", decay, "weight_decay_ratio", "the ratio times the peak rate")
        config.mark("weight_decay", IGNORED, "weight_decay_ratio overrides it")
    else:
        config.carry("weight_decay", f"{GROUP}.weight_decay", 0.0)
    config.emit(f"{GROUP}.schedule", "cosine", "lr_scheduler_per_iter" if config.flag("lr_scheduler_per_iter") else "")
    config.mark("lr_scheduler_per_iter", UNSUPPORTED, "the rate then falls in steps, by gamma")
    config.emit(f"{GROUP}.warmup_steps", warmup, "warmup_steps")
    for name in ("initial_lr", "final_lr"):
        config.carry("eta_min", f"{GROUP}.{name}", 0.0)
    config.emit(f"{GROUP}.floor_steps", warmup, comment="the cosine ends as early as the warm-up is long")


def _carry_trained_parameters(config: ForeignConfig) -> None:
    if config.flag("use_peft"):
        config.mark("freeze_layers num_freeze_layers num_unfrozen_layers unfrozen_strategy", IGNORED, "use_peft is on")
    elif not config.flag("freeze_layers"):
        config.mark("num_freeze_layers num_unfrozen_layers unfrozen_strategy", IGNORED, "freeze_layers is off")
    elif which := _UNFROZEN.get(config.get("unfrozen_strategy")):
        layers = {"which": which, "count": config.number("num_unfrozen_layers")}
        config.emit("trainer.trained_layers", layers, "freeze_layers num_unfrozen_layers unfrozen_strategy")
        config.mark("num_freeze_layers", IGNORED, "unfrozen_strategy decides")
    if not config.flag("use_peft"):
        config.mark("peft_method", IGNORED, "use_peft is off")
    elif config.get("peft_method") == "lora":
        for key, value in _LORA.items():
            config.emit(
                f"model.lora.{key}", value, "use_peft peft_method", "the original's default, as the file has none"
            )


def _carry_outputs(config: ForeignConfig) -> None:
    def in_updates(key: str, target: str) -> None:
        updates = max(1, config.number(key, 1000) // config.number("gradient_accumulation_steps", 1))
        config.emit(target, updates, key, "the original counts micro-batches")

    in_updates("save_steps", "trainer.checkpoint.interval")
    config.carry("save_optimizer", "trainer.checkpoint.save_optimizer")
    if config.flag("run_validation") and (batches := config.number("max_eval_step", 0)) > 0:
        rows = batches * config.number("per_device_eval_batch_size", 1) * (config.devices or 1)
        config.emit("data.held_out", rows, "run_validation max_eval_step per_device_eval_batch_size")
        in_updates("eval_steps", "trainer.eval_interval")
    config.mark("run_validation", UNNEEDED, "data.held_out turns evaluation on")
    config.carry("enable_tensorboard", "trainer.tensorboard")
    config.carry("use_wandb", "trainer.wandb.enabled")
