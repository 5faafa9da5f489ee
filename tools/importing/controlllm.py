"""ControlLLM's saved config, in which several keys are dead and others mean more than they say."""

from tools.importing.common import set_epochs
from tools.importing.ledger import DEAD, GROUP, OTHERWISE, PRECISION, UNNEEDED, UNSUPPORTED, Ledger

_DATA_SETS = {"OpenCoderSFTStage2": {"path": "OpenCoder-LLM/opc-sft-stage2", "name": "educational_instruct"}}
_UNFROZEN = {"interweave": "interleaved"}
_LORA = {"rank": 8, "alpha": 32, "modules": ["q_proj", "v_proj"], "dropout": 0.05}


def translate(ledger: Ledger) -> None:
    if ledger.switch("hsdp"):
        shards = ledger.number("sharding_group_size")
        ledger.devices = ledger.devices or shards * ledger.number("replica_group_size", 1)
        ledger.set("mesh.data_axis_size", -1, "hsdp replica_group_size sharding_strategy")
        ledger.set("mesh.fsdp_axis_size", shards, "sharding_group_size")
    ledger.carry("seed", "seed")
    ledger.set_model("model_name")
    if ledger.switch("mixed_precision") or ledger.switch("pure_bf16"):
        ledger.set("model.compute_dtype", "bfloat16", "mixed_precision enable_mixed_precision pure_bf16")
    _data(ledger)
    ledger.set("trainer._target_", "trainers.sft_trainer.SFTTrainer")
    _optimization(ledger)
    _what_is_trained(ledger)
    _outputs(ledger)
    ledger.notes.append(
        "The original averaged the means of its micro-batches. Here every token of an update weighs the same."
    )
    ledger.must_be("batching_strategy", "there a batch counts packed rows; here it counts examples", "padding")
    ledger.must_be(
        "max_step max_train_step max_tokens_per_batch memory_per_token", "set trainer.max_steps yourself", -1
    )
    ledger.must_be("trainer", "only the native trainer's keys are known", "native")
    ledger.must_be("precompute_batches", "an update has a fixed number of rows")
    ledger.belong_to("curriculum_phases", "curriculum_learning", ledger.switch("curriculum_learning"))
    ledger.belong_to("gamma step_size", "the schedule in steps", not ledger.switch("lr_scheduler_per_iter", True))
    ledger.mark("fp16 use_fp16 mixed_precision enable_mixed_precision pure_bf16", OTHERWISE, PRECISION)
    ledger.mark("handle_long_sequences long_sequence_threshold", OTHERWISE, "a row over context_length is cut")
    ledger.mark(
        "lr batch_size_training num_epochs val_batch_size", DEAD, "the key of transformers' name is the live one"
    )
    ledger.mark("gradient_clipping gradient_clipping_threshold", DEAD, "the trainer does not read it")
    ledger.mark(
        """enable_fsdp enable_deepspeed fsdp_* low_cpu_fsdp sharding_* replica_group_size hsdp one_gpu no_cuda
        ddp_timeout gradient_checkpointing* use_fast_kernels num_workers_dataloader""",
        UNNEEDED,
        "HorizonLM shards, packs and fits memory by itself",
    )
    ledger.mark(
        """checkpoint_type dist_checkpoint_folder resume_* overwrite_output_dir save_* eval* max_eval_step logging_steps
        per_device_eval_batch_size debug enable_memory_* flop_counter* use_profiler hf_hub_metrics_cache_dir""",
        UNNEEDED,
        "it concerns only the original's saving and logging",
    )


def _data(ledger: Ledger) -> None:
    names = ledger.get("dataset")
    if known := _DATA_SETS.get(str(names[0] if isinstance(names, list) and len(names) == 1 else names)):
        for key, value in known.items():
            ledger.set(f"data.dataset.{key}", value, "dataset")
    else:
        ledger.leave_open("data.dataset.path", f"the data, which was {names}", "dataset")
    if tokenizer := ledger.get("tokenizer_name"):
        ledger.set_place("data.collator.tokenizer_url", tokenizer, "tokenizer_name", "the tokenizer")
    ledger.carry("context_length", "data.collator.max_length", 8192)
    ledger.set("data.last_batch", "drop" if ledger.switch("drop_last", True) else "short", "drop_last")


def _optimization(ledger: Ledger) -> None:
    ledger.set_batch("per_device_train_batch_size", 1)
    set_epochs(ledger, "num_train_epochs", 3)
    clipping = ledger.number("max_grad_norm", 0 if ledger.has("max_grad_norm") else 1)
    ledger.set("trainer.max_grad_norm", clipping if clipping > 0 else None, "max_grad_norm")
    rate, warmup = ledger.number("learning_rate"), ledger.number("warmup_steps", 0)
    ledger.set(f"{GROUP}._target_", "optax.adamw", "optimizer" if ledger.get("optimizer") == "AdamW" else "")
    for name, value in {"lr": rate, "b1": 0.9, "b2": 0.999, "eps": 1e-8}.items():
        ledger.set(f"{GROUP}.{name}", value, "learning_rate")
    if ratio := ledger.number("weight_decay_ratio", 0):
        ledger.set(
            f"{GROUP}.weight_decay",
            float(f"{ratio * rate:.12g}"),
            "weight_decay_ratio",
            "the ratio times the peak rate",
        )
        ledger.mark("weight_decay", DEAD, "weight_decay_ratio overrides it")
    else:
        ledger.carry("weight_decay", f"{GROUP}.weight_decay", 0.0)
    ledger.set(f"{GROUP}.schedule", "cosine", "lr_scheduler_per_iter" if ledger.switch("lr_scheduler_per_iter") else "")
    ledger.mark("lr_scheduler_per_iter", UNSUPPORTED, "the rate then falls in steps, by gamma")
    ledger.set(f"{GROUP}.warmup_steps", warmup, "warmup_steps")
    for name in ("initial_lr", "final_lr"):
        ledger.carry("eta_min", f"{GROUP}.{name}", 0.0)
    ledger.set(f"{GROUP}.floor_steps", warmup, comment="the cosine ends as early as the warm-up is long")


def _what_is_trained(ledger: Ledger) -> None:
    if ledger.switch("use_peft"):
        ledger.mark("freeze_layers num_freeze_layers num_unfrozen_layers unfrozen_strategy", DEAD, "use_peft is on")
    elif not ledger.switch("freeze_layers"):
        ledger.mark("num_freeze_layers num_unfrozen_layers unfrozen_strategy", DEAD, "freeze_layers is off")
    elif which := _UNFROZEN.get(ledger.get("unfrozen_strategy")):
        layers = {"which": which, "count": ledger.number("num_unfrozen_layers")}
        ledger.set("trainer.trained_layers", layers, "freeze_layers num_unfrozen_layers unfrozen_strategy")
        ledger.mark("num_freeze_layers", DEAD, "unfrozen_strategy decides")
    if not ledger.switch("use_peft"):
        ledger.mark("peft_method", DEAD, "use_peft is off")
    elif ledger.get("peft_method") == "lora":
        for key, value in _LORA.items():
            ledger.set(
                f"model.lora.{key}", value, "use_peft peft_method", "the original's default, as the file has none"
            )


def _outputs(ledger: Ledger) -> None:
    def in_updates(key: str, target: str) -> None:
        updates = max(1, ledger.number(key, 1000) // ledger.number("gradient_accumulation_steps", 1))
        ledger.set(target, updates, key, "the original counts micro-batches")

    in_updates("save_steps", "trainer.checkpoint.interval")
    ledger.carry("save_optimizer", "trainer.checkpoint.save_optimizer")
    if ledger.switch("run_validation") and (batches := ledger.number("max_eval_step", 0)) > 0:
        rows = batches * ledger.number("per_device_eval_batch_size", 1) * (ledger.devices or 1)
        ledger.set("data.held_out", rows, "run_validation max_eval_step per_device_eval_batch_size")
        in_updates("eval_steps", "trainer.eval_interval")
    ledger.mark("run_validation", UNNEEDED, "data.held_out turns evaluation on")
    ledger.carry("enable_tensorboard", "trainer.tensorboard")
    ledger.carry("use_wandb", "trainer.wandb.enabled")
