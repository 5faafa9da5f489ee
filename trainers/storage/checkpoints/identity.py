"""What makes two runs the same training, and how a stored run differs from the present one."""

import json
from typing import Any

from configs.keys import flatten
from configs.loading import stored_config
from models.resolution import missing_shape_keys, resolve_architecture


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
    # Parsed and resolved again, so that a key added since the checkpoint was written is the same on both sides.
    config = stored_config(metadata)
    if not missing_shape_keys(config.model):
        resolved = resolve_architecture(config.model).keys
        config = config.model_copy(update={"model": config.model.model_copy(update=resolved)})
    keys, own = flatten(config.without_harmless_keys()), flatten(metadata["config"])
    if not isinstance(config.initialization_step, int):
        keys["initialization_step"] = metadata.get("origins", {}).get("initialization", {}).get("step")
    changing = tuple(f"{key}." for key, is_harmless in metadata.get("own_keys", {}).items() if not is_harmless)
    return (
        keys
        | {key: value for key, value in own.items() if f"{key}.".startswith(changing)}
        | {f"the {name}": value for name, value in metadata.get("fingerprints", {}).items()}
        | {f"the schedule of group {name}": value for name, value in metadata.get("schedules", {}).items()}
    )
