"""The summary of a TRL run: its `trainer_args`, and the settings of the script around them."""

import re

from tools.importing import trl_arguments
from tools.importing.common import push_final_model
from tools.importing.ledger import CARRIED, OTHERWISE, PRECISION, SAME, UNNEEDED, Ledger


def translate(ledger: Ledger) -> None:
    ledger.set_model("model", "resolved_config.model.model_name_or_path")
    ledger.set_place("data.dataset.path", ledger.get("dataset_path"), "dataset_path", "the data")
    ledger.rows = ledger.rows or ledger.get("dataset_rows")
    ledger.mark("dataset_rows", CARRIED, "the schedule's length")
    ledger.carry("resolved_config.training.eos_token", "data.collator.end_of_turn")
    ledger.prefix = "resolved_config.run."
    _script_settings(ledger)
    ledger.prefix = "trainer_args."
    if longest := ledger.recipe.get("data.collator.max_length"):
        if (trl_arguments.length_limit(ledger) or longest) < longest:
            ledger.lack("max_length", "rows are dropped or cut, and not both at two lengths")
        ledger.mark("max_length truncation_mode", SAME, "longer rows were dropped beforehand")
    if "data.collator.end_of_turn" in ledger.recipe and ledger.get("eos_token") == "<EOS_TOKEN>":
        ledger.mark("eos_token", CARRIED, "data.collator.end_of_turn")
    trl_arguments.translate(ledger)
    ledger.prefix = ""
    if ledger.recipe.get("trainer.huggingface.push_final"):
        ledger.carry("hub_model_id", "trainer.huggingface.repo_id")
    ledger.mark("resolved_config.training run_name hub_model_id", SAME, "trainer_args has the value in force")
    ledger.mark("output_dir resume_from_checkpoint", UNNEEDED, "the same command resumes")
    ledger.mark("resolved_config.model.*dtype", OTHERWISE, PRECISION)
    described = "resolved_config.model resolved_config.task task train_dataset_columns"
    ledger.mark(described, SAME, "it only describes the model or data")


def _script_settings(ledger: Ledger) -> None:
    if ledger.devices is None and (named := re.search(r"(\d+)gpu", str(ledger.get("profile_name")))):
        ledger.devices = int(named[1])
        ledger.mark("profile_name", CARRIED, "trainer.global_batch_size")
        ledger.notes.append(f"The {ledger.devices} devices are read from profile_name; --devices gives another number.")
    if ledger.get("max_input_tokens"):
        ledger.set("data.collator.max_length", ledger.count("max_input_tokens"), "max_input_tokens")
        ledger.set("data.collator.overlong", "drop")
    ledger.carry("min_free_gb", "trainer.checkpoint.min_free_gb")
    ledger.carry("persist_root", "trainer.checkpoint.persist_root")
    ledger.mark("checkpoint_copy_latest_only", CARRIED, "trainer.checkpoint.persist_root")
    if ledger.switch("remove_checkpoints_after_final"):
        ledger.set("trainer.export_final", True)
        ledger.carry("remove_checkpoints_after_final", "trainer.checkpoint.remove_after_export")
    if ledger.switch("push_final_to_hub"):
        push_final_model(ledger, "push_final_to_hub hub_strategy", ledger.switch("hub_private_repo"))
    if ledger.get("analysis_backend"):
        ledger.set("trainer.spectrum.enabled", True, "analysis_backend *_metric_profile")
        ledger.carry("analysis_workers", "trainer.spectrum.workers")
    ledger.carry("wandb_project", "trainer.wandb.project")
    ledger.mark("seed", SAME, "trainer_args has the value in force")
    ledger.mark(
        "*_root profile_name hub_* analysis_* *_metric_profile",
        UNNEEDED,
        "it concerns the other machine or script",
    )
