"""PandaLLM's Hydra config for pre-training. Its DeepSpeed section wins over the keys at the top."""

from tools.importing.ledger import CARRIED, DEAD, GROUP, UNNEEDED, Ledger


def translate(ledger: Ledger) -> None:
    ledger.devices = ledger.devices or ledger.get("world_size")
    ledger.set_name("exp_name")
    ledger.carry("exp_notes", "notes")
    ledger.carry("seed", "seed")
    _model(ledger)
    texts_a_row = _data(ledger)
    ledger.set("trainer._target_", "trainers.pretrain_trainer.PretrainTrainer")
    ledger.set_batch("per_gpu_train_batch_size", 1, texts_a_row)
    ledger.mark(
        "world_size ds_cfg.train_micro_batch_size_per_gpu ds_cfg.gradient_accumulation_steps",
        CARRIED,
        "trainer.global_batch_size",
    )
    ledger.carry("save_steps", "trainer.checkpoint.interval")
    ledger.carry("logging_steps", "trainer.log_interval")
    ledger.carry("aws_output_bucket", "trainer.run_dir")
    if "Wandb" in str(ledger.get("summary_helper._target_")):
        ledger.set("trainer.wandb.enabled", True, "summary_helper._target_")
    ledger.prefix = "ds_cfg."
    _deepspeed(ledger)
    ledger.prefix = ""
    ledger.mark(
        """learning_rate weight_decay adam_* max_grad_norm warmup_* optimizer use_nvlamb bit_training max_steps
        num_train_epochs total_dataset_len fp16* fairscale_config""",
        DEAD,
        "ds_cfg decides",
    )
    ledger.mark("*._target_ collator.decoder_only collator.padding*", UNNEEDED, "none of the original's code is run")
    ledger.mark(
        """model.gradient_checkpointing model.*flash_attention* num_workers prefetch_factor do_preprocess data_dir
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
    ledger.mark("collator.tokenizer", UNNEEDED, "the tokenizer follows initialization")
    ledger.mark("model.pad_token_id", UNNEEDED, "nothing is masked by its id, so the end of a text is trained on")


def _data(ledger: Ledger) -> int:
    ledger.carry("collator.max_seq_length", "data.collator.max_length")
    ledger.set("data.collator.overlong", "keep_start")
    if not (extra := ledger.get("read_tensor.extra_data.file_path")):
        ledger.set_place("data.dataset.path", ledger.get("train_file"), "train_file", "the data")
        return 1
    ledger.set_place("data.mixture.main.path", ledger.get("train_file"), "train_file", "the first source")
    ledger.set_place("data.mixture.extra.path", extra, "read_tensor.extra_data.file_path", "the second source")
    ledger.mark("read_tensor.extra_data.file_num", UNNEEDED, "all files of the path are read; a glob takes fewer")
    ledger.notes.append("A row of the original is taken to be one text of each source, so they are mixed 1:1.")
    return 2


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
    ledger.carry("scheduler.params.warmup_num_steps", f"{GROUP}.warmup_steps")
    ledger.must_be("scheduler.params.warmup_type", "the warm-up is linear", "linear")
    ledger.set(
        "trainer.max_steps", ledger.number("scheduler.params.total_num_steps"), "scheduler.params.total_num_steps"
    )
    ledger.set("trainer.shard_optimizer", ledger.number("zero_optimization.stage", 0) > 0, "zero_optimization.stage")
    if ledger.get("zero_optimization.offload_optimizer.device") == "cpu":
        ledger.set("trainer.offload_optimizer", True, "zero_optimization.offload_optimizer")
    ledger.mark("zero_optimization steps_per_print", UNNEEDED, "the compiler schedules the collectives")
