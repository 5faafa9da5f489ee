"""EasyDeL's `DPOConfig`. It names neither the model nor the data."""

from horizonlm_base.errors import UserError
from tools.importing.common import carry_preference_keys, set_epochs
from tools.importing.ledger import DEAD, GROUP, OTHERWISE, SAME, UNNEEDED, Ledger

_SCHEDULES = {"linear": "linear", "cosine": "cosine", None: "constant"}


def translate(ledger: Ledger) -> None:
    if (kind := ledger.get("trainer_config_class", "DPOConfig")) != "DPOConfig":
        raise UserError(f"This is EasyDeL's {kind}, and only its DPOConfig can be imported. Start from name=sft.")
    ledger.set_name("model_name")
    ledger.set_model()
    ledger.set_place("data.dataset.path", None, "", "the pairs")
    ledger.carry("shuffle_train_dataset", "data.shuffle")
    ledger.set("data.collator.max_length", length := ledger.count("max_length", 512), "max_length")
    prompt = ledger.count("max_prompt_length", 256)
    ledger.defaults |= {"max_prompt_length": prompt, "max_completion_length": length - prompt}
    ledger.must_be("truncation_mode", "a prompt keeps its end", "keep_end")
    ledger.set("trainer._target_", "trainers.dpo_trainer.DPOTrainer")
    ledger.mark(
        "rpo_alpha use_weighting ref_model_mixup_alpha loss_config.z_loss", DEAD, "EasyDeL's DPO does not read it"
    )
    carry_preference_keys(ledger)
    if ledger.switch("sync_ref_model"):
        ledger.set("trainer.ref_model_mixup_alpha", 1.0, comment="the original copies the model whole")
    _optimization(ledger)
    _outputs(ledger)
    ledger.must_be(
        "step_start_point frozen_parameters loss_config.label_smoothing", "set its like in the recipe yourself"
    )
    ledger.belong_to("sparse_module_type", "sparsify_module", ledger.switch("sparsify_module"))
    ledger.mark("loss_config.break_on_nan", OTHERWISE, "an update that is not finite is skipped")
    ledger.mark("trainer_config_class disable_dropout is_fine_tuning", SAME, "so it is in every DPO run here")
    ledger.mark("loss_config max_sequence_length train_on_inputs", DEAD, "it belongs to EasyDeL's other trainers")
    ledger.mark(
        """auto_shard_states step_partition_spec backend jax_distributed_config low_mem_usage
        offload_* init_tx performance_mode padding_value label_pad_token_id dataloader_*
        dataset_num_proc remove_unused_columns use_data_collactor ids_to_pop_from_dataset force_use_ref_model""",
        UNNEEDED,
        "HorizonLM shards, packs and fits memory by itself",
    )
    ledger.mark(
        """_can_log_metrics do_* *eval* log_* report_* metrics_to_show_in_rich_pbar process_zero_is_admin
        track_memory verbose save_directory remove_ckpt_after_load wandb_* progress_bar_type weight_distribution_*""",
        UNNEEDED,
        "it concerns only the original's saving, logging and evaluation",
    )


def _optimization(ledger: Ledger) -> None:
    pairs, steps = ledger.number("total_batch_size"), ledger.number("gradient_accumulation_steps", 1)
    ledger.set("trainer.global_batch_size", pairs * steps, "total_batch_size gradient_accumulation_steps")
    set_epochs(ledger, "num_train_epochs", 10)
    ledger.carry("max_training_steps", "trainer.max_steps")
    ledger.set("trainer.max_grad_norm", ledger.get("clip_grad"), "clip_grad")
    ledger.set(f"{GROUP}._target_", "optax.adamw", "optimizer" if ledger.get("optimizer", "adamw") == "adamw" else "")
    ledger.set(f"{GROUP}.lr", ledger.number("learning_rate"), "learning_rate")
    for name, default in {"b1": 0.9, "b2": 0.999, "eps": 1e-8}.items():
        ledger.carry(f"extra_optimizer_kwargs.{name}", f"{GROUP}.{name}", default)
    ledger.carry("weight_decay", f"{GROUP}.weight_decay", 0.01)
    if schedule := _SCHEDULES.get(ledger.get("scheduler")):
        ledger.set(f"{GROUP}.schedule", schedule, "scheduler")
    if schedule == "constant":
        ledger.mark("learning_rate_end warmup_steps", DEAD, "there is no schedule")
    else:
        ledger.carry("learning_rate_end", f"{GROUP}.final_lr")
        ledger.carry("warmup_steps", f"{GROUP}.warmup_steps")


def _outputs(ledger: Ledger) -> None:
    if ledger.switch("loss_config.break_on_nan"):
        ledger.set("trainer.max_skipped_updates", 1, "loss_config.break_on_nan")
    if isinstance(limit := ledger.get("training_time_limit"), str):
        ledger.set("trainer.time_limit", limit.replace("min", "m"), "training_time_limit")
    if ledger.get("progress_bar_type") == "json":
        ledger.carry("progress_bar_type", "trainer.progress")
    if ledger.get("weight_distribution_log_steps"):
        ledger.carry("weight_distribution_pattern", "trainer.weight_stats.pattern")
        ledger.carry("weight_distribution_log_steps", "trainer.weight_stats.interval")
    ledger.carry("log_steps", "trainer.log_interval")
    ledger.carry("use_wandb", "trainer.wandb.enabled")
    for key, target in {"steps": "interval", "total_limit": "keep_last", "optimizer_state": "save_optimizer"}.items():
        ledger.carry(f"save_{key}", f"trainer.checkpoint.{target}")
