"""Translates PandaLLM's pre-training config. `ds_cfg` gives the optimizer, and the other keys the run's length."""

from tools.importing import objectives
from tools.importing.foreign import CARRIED, DIFFERENT, GROUP, IGNORED, PRECISION, SAME, UNNEEDED, ForeignConfig

_NOT_CARRIED = {
    (IGNORED, "ds_cfg decides"): """learning_rate weight_decay adam_* max_grad_norm optimizer use_nvlamb bit_training
        fairscale_config""",
    (DIFFERENT, PRECISION): "fp16*",
    (DIFFERENT, "none of the original's code is run, and a row is read as one text"): """model._target_
        read_tensor*._target_ collator._target_""",
    (UNNEEDED, "HorizonLM shards, packs and fits memory by itself"): """model.gradient_checkpointing
        model.*flash_attention* num_workers prefetch_factor collator.padding* data_dir dist_load_data_barrier no_cuda
        local_rank n_gpu device world_rank train_batch_size with_lightseq""",
    (UNNEEDED, "it concerns only the original's saving, logging and evaluation"): """output_dir resume
        load_lr_scheduler_states do_* *eval* dev_file test_file save_best prediction_cfg post_process summary_helper""",
}


def translate(config: ForeignConfig) -> None:
    config.devices = config.devices or config.get("world_size")
    config.emit_name("exp_name")
    config.carry("exp_notes", "notes")
    config.carry("seed", "seed")
    _carry_model(config)
    texts_a_row = _carry_data(config)
    objectives.emit_target(config, "pretrain")
    config.emit_batch("per_gpu_train_batch_size", 1, texts_a_row)
    steps = config.count("gradient_accumulation_steps", 1)
    config.require_equal("ds_cfg.gradient_accumulation_steps", "the one at the top must be the same", steps)
    config.mark("world_size ds_cfg.train_micro_batch_size_per_gpu", CARRIED, "trainer.global_batch_size")
    _carry_length(config, config.recipe["trainer.global_batch_size"] // texts_a_row)
    config.carry("save_steps", "trainer.checkpoint.interval")
    config.carry("logging_steps", "trainer.log_interval")
    config.carry("aws_output_bucket", "trainer.run_dir")
    if "Wandb" in str(config.get("summary_helper._target_")):
        config.emit("trainer.wandb.enabled", True, "summary_helper._target_")
    with config.within("ds_cfg"):
        _carry_deepspeed(config)
    config.require_equal("collator.decoder_only do_train", "the recipe trains a decoder", True)
    config.require_off("do_preprocess", "with it, the original trains nothing")
    config.mark_each(_NOT_CARRIED)


def _carry_model(config: ForeignConfig) -> None:
    config.emit_model("model_name_or_path")
    if config.get("model.vocab_size"):
        config.carry("model.vocab_size", "model.vocab_size")
        config.emit("model.extend_vocabulary", True)
    if (tokenizer := config.get("collator.tokenizer")) != config.get("model_name_or_path"):
        config.emit_path("data.collator.tokenizer_url", tokenizer, "collator.tokenizer", "the tokenizer")
    config.mark("collator.tokenizer", SAME, "the tokenizer follows initialization")
    config.mark("model.pad_token_id", DIFFERENT, "nothing is masked by its id, so the end of a text is trained on")


def _carry_data(config: ForeignConfig) -> int:
    """Carry the sources, and return the number of texts in one row of the original."""
    config.emit("data.collator.max_length", config.count("collator.max_seq_length"), "collator.max_seq_length")
    config.emit("data.collator.overlong", "keep_start")
    if not (extra := config.get("read_tensor.extra_data.file_path")):
        config.emit_path("data.dataset.path", config.get("train_file"), "train_file", "the data")
        return 1
    config.emit_path("data.mixture.main.path", config.get("train_file"), "train_file", "the first source")
    config.emit_path("data.mixture.extra.path", extra, "read_tensor.extra_data.file_path", "the second source")
    if config.number(key := "read_tensor.extra_data.file_num", 0) > 0:
        config.leave_open("data.mixture.extra.path", f"a glob for {config.get(key)} of the files in {extra}", key)
    config.mark(key, SAME, "all files are read")
    config.notes.append("A row of the original is taken to be one text of each source, so they are mixed 1:1.")
    return 2


def _carry_length(config: ForeignConfig, rows_an_update: int) -> None:
    """Carry the run's length and its warm-up, which the trainer writes over those of DeepSpeed's scheduler."""
    stored, keys = "ds_cfg.scheduler.params.total_num_steps", "max_steps num_train_epochs total_dataset_len"
    rows = config.number("total_dataset_len", 0)
    if config.number("max_steps", 0) > 0:
        total = config.count("max_steps")
    elif rows > 0:
        total = rows // rows_an_update * config.count("num_train_epochs", 1)
    else:  # The trainer counted the rows, and saved the number of updates.
        total, keys = config.count(stored), f"{keys} {stored}"
    config.emit("trainer.max_steps", total, keys)
    share = config.number("warmup_proportion", 0)
    warmup = int(total * share) if share else config.number("warmup_steps", 0)
    config.emit(f"{GROUP}.warmup_steps", warmup, "warmup_proportion warmup_steps")
    config.mark(f"{stored} ds_cfg.scheduler.params.warmup_num_steps", IGNORED, "the trainer writes over it")
    if warmup and config.get(key := "ds_cfg.scheduler.params.warmup_type", "log") != "linear":
        config.reject(key, "the warm-up is linear, and DeepSpeed's is by default logarithmic")
    config.mark("ds_cfg.scheduler.params.warmup_type", SAME, "the warm-up is linear, or there is none")


def _carry_deepspeed(config: ForeignConfig) -> None:
    config.emit(
        "model.compute_dtype",
        "bfloat16" if config.flag("bf16.enabled") or config.flag("fp16.enabled") else "float32",
        "bf16 fp16",
    )
    config.emit("trainer.max_grad_norm", config.number("gradient_clipping", 0) or None, "gradient_clipping")
    config.emit(f"{GROUP}._target_", "optax.adamw", "optimizer.type" if config.get("optimizer.type") == "AdamW" else "")
    peak = config.number("scheduler.params.warmup_max_lr", config.number("optimizer.params.lr"))
    config.emit(f"{GROUP}.lr", peak, "optimizer.params.lr scheduler.params.warmup_max_lr")
    for name, beta in zip(("b1", "b2"), config.get("optimizer.params.betas", (0.9, 0.999)), strict=False):
        config.emit(f"{GROUP}.{name}", beta, "optimizer.params.betas")
    config.carry("optimizer.params.eps", f"{GROUP}.eps", 1e-8)
    config.carry("optimizer.params.weight_decay", f"{GROUP}.weight_decay", 0.0)
    config.emit(
        f"{GROUP}.schedule", "linear", "scheduler.type" if config.get("scheduler.type") == "WarmupDecayLR" else ""
    )
    config.emit("trainer.shard_optimizer", config.number("zero_optimization.stage", 0) > 0, "zero_optimization.stage")
    if config.get("zero_optimization.offload_optimizer.device") == "cpu":
        config.emit("trainer.offload_optimizer", True, "zero_optimization.offload_optimizer")
    config.mark("zero_optimization steps_per_print", UNNEEDED, "the compiler schedules the collectives")
