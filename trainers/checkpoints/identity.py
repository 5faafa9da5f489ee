"""What makes two runs the same training, and how a stored run differs from the present one."""

import json
from typing import Any

from configs.keys import flatten, generic_key
from configs.loading import parse_config

# Keys that leave the training alone, or whose effect is judged by a fingerprint or by the resolved schedule.
# A key that is not listed counts as a change, so a new key is safe by default.
_HARMLESS = (
    "name",
    "notes",
    "initialization_revision",
    "mesh",
    "distributed",
    *(f"model.{key}" for key in ("sharding", "gradient_checkpointing", "recompute", "attention_backend")),
    *(f"data.{source}.{key}" for source in ("dataset", "mixture.*") for key in ("path", "revision")),
    "data.collator.chat_template",
    *(f"data.{key}" for key in ("eval_dataset", "max_eval_rows", "num_rows", "workers", "collator.tokenizer_url")),
    *(f"trainer.{key}" for key in ("run_dir", "checkpoint", "wandb", "huggingface", "debug", "export_final")),
    *(f"trainer.{key}" for key in ("max_steps", "epochs", "time_limit", "max_skipped_updates", "watchdog_timeout")),
    *(f"trainer.{key}" for key in ("micro_batch_tokens", "num_logit_iterations", "deterministic", "profile")),
    *(f"trainer.{key}" for key in ("eval_interval", "sample_prompts", "sample_tokens", "ref_cache_dir")),
    *(f"trainer.{key}" for key in ("shard_optimizer", "offload_optimizer", "log_interval", "progress", "tensorboard")),
    *(f"trainer.{key}" for key in ("report", "weight_stats", "spectrum")),
)
_HARMLESS_STARTS = tuple(f"{key}." for key in _HARMLESS)
READING = "the reading of the rows"


def training_changes(stored: dict[str, Any], current: dict[str, Any]) -> dict[str, str]:
    """The differences between two checkpoints' metadata that alter the training, as `{what: "old -> new"}`."""
    before, after = _identity(stored), _identity(current)
    if "trainer_class" in stored and "trainer_class" in current:
        before["the trainer's class"], after["the trainer's class"] = stored["trainer_class"], current["trainer_class"]
    return {
        key: f"{json.dumps(before.get(key))} -> {json.dumps(after.get(key))}"
        for key in before | after
        if before.get(key) != after.get(key)
    }


def listed(changes: dict[str, str]) -> str:
    return "".join(f"\n  {what}: {change}" for what, change in changes.items())


def _identity(metadata: dict[str, Any]) -> dict[str, Any]:
    # Parsed again, so that a key added since the checkpoint was written has its default on both sides.
    config = flatten(parse_config(metadata["config"]).to_dict())
    if config["initialization_step"] is None:
        config["initialization_step"] = metadata.get("origins", {}).get("initialization", {}).get("step")
    return (
        {key: value for key, value in config.items() if not f"{generic_key(key)}.".startswith(_HARMLESS_STARTS)}
        | {READING: metadata.get("reading", 1)}
        | {f"the {name}": value for name, value in metadata.get("fingerprints", {}).items()}
        | {f"the schedule of group {name}": value for name, value in metadata.get("schedules", {}).items()}
    )
