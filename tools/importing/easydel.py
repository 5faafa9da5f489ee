"""Translates EasyDeL's `DPOConfig`, which names neither the model nor the data."""

from horizonlm_base.errors import UserError
from tools.importing import objectives, training_arguments
from tools.importing.foreign import DIFFERENT, GROUP, IGNORED, SAME, UNNEEDED, ForeignConfig

_SCHEDULES = {"linear": "linear", "cosine": "cosine", None: "constant"}
_NOT_CARRIED = {
    (DIFFERENT, "an update that is not finite is skipped"): "loss_config.break_on_nan",
    (SAME, "so it is in every DPO run here"): "trainer_config_class disable_dropout is_fine_tuning",
    (IGNORED, "it belongs to EasyDeL's other trainers"): "loss_config max_sequence_length train_on_inputs",
    (UNNEEDED, "HorizonLM shards, packs and fits memory by itself"): """auto_shard_states step_partition_spec backend
        jax_distributed_config low_mem_usage offload_* init_tx performance_mode padding_value label_pad_token_id
        dataloader_* dataset_num_proc remove_unused_columns use_data_collactor ids_to_pop_from_dataset
        force_use_ref_model""",
    (UNNEEDED, "it concerns only the original's saving, logging and evaluation"): """_can_log_metrics do_* *eval* log_*
        report_* metrics_to_show_in_rich_pbar process_zero_is_admin track_memory verbose save_directory
        remove_ckpt_after_load wandb_* progress_bar_type weight_distribution_*""",
}


def translate(config: ForeignConfig) -> None:
    if (kind := config.get("trainer_config_class", "DPOConfig")) != "DPOConfig":
        raise UserError(f"This is EasyDeL's {kind}, and only its DPOConfig can be imported. Start from name=sft.")
    config.emit_name("model_name")
    config.emit_model()
    config.emit_path("data.dataset.path", None, "", "the pairs")
    config.carry("shuffle_train_dataset", "data.shuffle")
    config.emit("data.collator.max_length", length := config.count("max_length", 512), "max_length")
    prompt = config.count("max_prompt_length", 256)
    config.defaults |= {"max_prompt_length": prompt, "max_completion_length": length - prompt}
    config.require_off("truncation_mode", "a prompt keeps its end", "keep_end")
    objectives.emit_target(config, "dpo")
    config.mark(
        "rpo_alpha use_weighting ref_model_mixup_alpha loss_config.z_loss", IGNORED, "EasyDeL's DPO does not read it"
    )
    objectives.carry_dpo_loss(config)
    if config.flag("sync_ref_model"):
        config.emit("trainer.ref_model_mixup_alpha", 1.0, comment="the original copies the model whole")
    _carry_optimization(config)
    _carry_outputs(config)
    config.require_off(
        "step_start_point frozen_parameters loss_config.label_smoothing", "set its like in the recipe yourself"
    )
    config.mark_feature("sparse_module_type", "sparsify_module", config.flag("sparsify_module"))
    config.mark_each(_NOT_CARRIED)


def _carry_optimization(config: ForeignConfig) -> None:
    pairs, steps = config.number("total_batch_size"), config.number("gradient_accumulation_steps", 1)
    config.emit("trainer.global_batch_size", pairs * steps, "total_batch_size gradient_accumulation_steps")
    training_arguments.carry_epochs(config, "num_train_epochs", 10)
    config.carry("max_training_steps", "trainer.max_steps")
    config.emit("trainer.max_grad_norm", config.get("clip_grad"), "clip_grad")
    config.emit(f"{GROUP}._target_", "optax.adamw", "optimizer" if config.get("optimizer", "adamw") == "adamw" else "")
    config.emit(f"{GROUP}.lr", config.number("learning_rate"), "learning_rate")
    for name, default in {"b1": 0.9, "b2": 0.999, "eps": 1e-8}.items():
        config.carry(f"extra_optimizer_kwargs.{name}", f"{GROUP}.{name}", default)
    config.carry("weight_decay", f"{GROUP}.weight_decay", 0.01)
    if schedule := _SCHEDULES.get(config.get("scheduler")):
        config.emit(f"{GROUP}.schedule", schedule, "scheduler")
    if schedule == "constant":
        config.mark("learning_rate_end warmup_steps", IGNORED, "there is no schedule")
    else:
        config.carry("learning_rate_end", f"{GROUP}.final_lr")
        config.carry("warmup_steps", f"{GROUP}.warmup_steps")


def _carry_outputs(config: ForeignConfig) -> None:
    if config.flag("loss_config.break_on_nan"):
        config.emit("trainer.max_skipped_updates", 1, "loss_config.break_on_nan")
    if isinstance(limit := config.get("training_time_limit"), str):
        config.emit("trainer.time_limit", limit.replace("min", "m"), "training_time_limit")
    if config.get("progress_bar_type") == "json":
        config.carry("progress_bar_type", "trainer.progress")
    if config.get("weight_distribution_log_steps"):
        config.carry("weight_distribution_pattern", "trainer.weight_stats.pattern")
        config.carry("weight_distribution_log_steps", "trainer.weight_stats.interval")
    config.carry("log_steps", "trainer.log_interval")
    config.carry("use_wandb", "trainer.wandb.enabled")
    for key, target in {"steps": "interval", "total_limit": "keep_last", "optimizer_state": "save_optimizer"}.items():
        config.carry(f"save_{key}", f"trainer.checkpoint.{target}")
