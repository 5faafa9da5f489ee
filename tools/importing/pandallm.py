"""PandaLLM's Hydra config for pre-training. DeepSpeed's section gives the optimizer, and the top the run's length."""

from tools.importing.ledger import CARRIED, DEAD, GROUP, OTHERWISE, PRECISION, SAME, UNNEEDED, Ledger


def translate(ledger: Ledger) -> None:
    ledger.devices = ledger.devices or ledger.get("world_size")
    ledger.set_name("exp_name")
    ledger.carry("exp_notes", "notes")
    ledger.carry("seed", "seed")
    _model(ledger)
    texts_a_row = _data(ledger)
    ledger.set("trainer._target_", "trainers.pretrain_trainer.PretrainTrainer")
    ledger.set_batch("per_gpu_train_batch_size", 1, texts_a_row)
    steps = ledger.count("gradient_accumulation_steps", 1)
    ledger.must_equal("ds_cfg.gradient_accumulation_steps", "the one at the top must be the same", steps)
    ledger.mark("world_size ds_cfg.train_micro_batch_size_per_gpu", CARRIED, "trainer.global_batch_size")
    _length(ledger, ledger.recipe["trainer.global_batch_size"] // texts_a_row)
    ledger.carry("save_steps", "trainer.checkpoint.interval")
    ledger.carry("logging_steps", "trainer.log_interval")
    ledger.carry("aws_output_bucket", "trainer.run_dir")
    if "Wandb" in str(ledger.get("summary_helper._target_")):
        ledger.set("trainer.wandb.enabled", True, "summary_helper._target_")
    ledger.prefix = "ds_cfg."
    _deepspeed(ledger)
    ledger.prefix = ""
    ledger.mark(
        "learning_rate weight_decay adam_* max_grad_norm optimizer use_nvlamb bit_training fairscale_config",
        DEAD,
        "ds_cfg decides",
    )
    ledger.must_equal("collator.decoder_only do_train", "the recipe trains a decoder", True)
    ledger.mark("fp16*", OTHERWISE, PRECISION)
    ledger.must_be("do_preprocess", "with it, the original trains nothing")
    code = "model._target_ read_tensor*._target_ collator._target_"
    ledger.mark(code, OTHERWISE, "none of the original's code is run, and a row is read as one text")
    ledger.mark(
        """model.gradient_checkpointing model.*flash_attention* num_workers prefetch_factor collator.padding* data_dir
        dist_load_data_barrier no_cuda local_rank n_gpu device world_rank train_batch_size with_lightseq""",
        UNNEEDED,
        "HorizonLM shards, packs and fits memory by itself",
    )
    ledger.mark(
        """output_dir resume load_lr_scheduler_states do_* *eval* dev_file test_file save_best prediction_cfg
        post_process summary_helper""",
        UNNEEDED,
        "it concerns only the original's saving, logging and evaluation",
    )


def _model(ledger: Ledger) -> None:
    ledger.set_model("model_name_or_path")
    if ledger.get("model.vocab_size"):
        ledger.carry("model.vocab_size", "model.vocab_size")
        ledger.set("model.extend_vocabulary", True)
    if (tokenizer := ledger.get("collator.tokenizer")) != ledger.get("model_name_or_path"):
        ledger.set_place("data.collator.tokenizer_url", tokenizer, "collator.tokenizer", "the tokenizer")
    ledger.mark("collator.tokenizer", SAME, "the tokenizer follows initialization")
    ledger.mark("model.pad_token_id", OTHERWISE, "nothing is masked by its id, so the end of a text is trained on")


def _data(ledger: Ledger) -> int:
    ledger.set("data.collator.max_length", ledger.count("collator.max_seq_length"), "collator.max_seq_length")
    ledger.set("data.collator.overlong", "keep_start")
    if not (extra := ledger.get("read_tensor.extra_data.file_path")):
        ledger.set_place("data.dataset.path", ledger.get("train_file"), "train_file", "the data")
        return 1
    ledger.set_place("data.mixture.main.path", ledger.get("train_file"), "train_file", "the first source")
    ledger.set_place("data.mixture.extra.path", extra, "read_tensor.extra_data.file_path", "the second source")
    if ledger.number(key := "read_tensor.extra_data.file_num", 0) > 0:
        ledger.leave_open("data.mixture.extra.path", f"a glob for {ledger.get(key)} of the files in {extra}", key)
    ledger.mark(key, SAME, "all files are read")
    ledger.notes.append("A row of the original is taken to be one text of each source, so they are mixed 1:1.")
    return 2


def _length(ledger: Ledger, rows_an_update: int) -> None:
    """The trainer works both numbers out, and writes them over those of DeepSpeed's scheduler."""
    stored, keys = "ds_cfg.scheduler.params.total_num_steps", "max_steps num_train_epochs total_dataset_len"
    rows = ledger.number("total_dataset_len", 0)
    if ledger.number("max_steps", 0) > 0:
        total = ledger.count("max_steps")
    elif rows > 0:
        total = rows // rows_an_update * ledger.count("num_train_epochs", 1)
    else:  # it counted the rows, and saved the result
        total, keys = ledger.count(stored), f"{keys} {stored}"
    ledger.set("trainer.max_steps", total, keys)
    share = ledger.number("warmup_proportion", 0)
    warmup = int(total * share) if share else ledger.number("warmup_steps", 0)
    ledger.set(f"{GROUP}.warmup_steps", warmup, "warmup_proportion warmup_steps")
    ledger.mark(f"{stored} ds_cfg.scheduler.params.warmup_num_steps", DEAD, "the trainer writes over it")
    if warmup and ledger.get(key := "ds_cfg.scheduler.params.warmup_type", "log") != "linear":
        ledger.lack(key, "the warm-up is linear, and DeepSpeed's is by default logarithmic")
    ledger.mark("ds_cfg.scheduler.params.warmup_type", SAME, "the warm-up is linear, or there is none")


def _deepspeed(ledger: Ledger) -> None:
    ledger.set(
        "model.compute_dtype",
        "bfloat16" if ledger.switch("bf16.enabled") or ledger.switch("fp16.enabled") else "float32",
        "bf16 fp16",
    )
    ledger.set("trainer.max_grad_norm", ledger.number("gradient_clipping", 0) or None, "gradient_clipping")
    ledger.set(f"{GROUP}._target_", "optax.adamw", "optimizer.type" if ledger.get("optimizer.type") == "AdamW" else "")
    peak = ledger.number("scheduler.params.warmup_max_lr", ledger.number("optimizer.params.lr"))
    ledger.set(f"{GROUP}.lr", peak, "optimizer.params.lr scheduler.params.warmup_max_lr")
    for name, beta in zip(("b1", "b2"), ledger.get("optimizer.params.betas", (0.9, 0.999)), strict=False):
        ledger.set(f"{GROUP}.{name}", beta, "optimizer.params.betas")
    ledger.carry("optimizer.params.eps", f"{GROUP}.eps", 1e-8)
    ledger.carry("optimizer.params.weight_decay", f"{GROUP}.weight_decay", 0.0)
    ledger.set(
        f"{GROUP}.schedule", "linear", "scheduler.type" if ledger.get("scheduler.type") == "WarmupDecayLR" else ""
    )
    ledger.set("trainer.shard_optimizer", ledger.number("zero_optimization.stage", 0) > 0, "zero_optimization.stage")
    if ledger.get("zero_optimization.offload_optimizer.device") == "cpu":
        ledger.set("trainer.offload_optimizer", True, "zero_optimization.offload_optimizer")
    ledger.mark("zero_optimization steps_per_print", UNNEEDED, "the compiler schedules the collectives")
