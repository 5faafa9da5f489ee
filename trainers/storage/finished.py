"""A run whose checkpoints were removed after its export. The same command does not train it again."""

import json
from collections.abc import Callable
from typing import Any

from horizonlm_base.errors import UserError, first_line, log
from horizonlm_base.limits import parse_json, read_stored
from collators.data_record import DataRecord
from configs.keys import flatten, names_an_input
from configs.loading import public_config
from configs.schema import RunConfig
from trainers.storage.checkpoints.identity import listed, training_changes
from trainers.storage.location import Location

FINISHED = "finished.json"
_LENGTH = ("trainer.max_steps", "trainer.epochs")


def mark_finished(folder: Location, step: int, config: RunConfig, metadata: dict[str, Any]) -> None:
    kept = {
        key: metadata[key]
        for key in ("fingerprints", "trainer_class", "own_keys", "recipe", *DataRecord().to_dict())
        if key in metadata
    }
    (folder / FINISHED).write(json.dumps({"step": step, "config": public_config(config)} | kept).encode())


def read_finished(folder: Location) -> dict[str, Any] | None:
    if (content := read_stored(folder / FINISHED)) is None:
        return None
    try:
        flatten((stored := parse_json(content, folder / FINISHED))["config"])
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{folder / FINISHED} is damaged. Give this run another name, or remove the file.") from error
    return stored


def has_finished(folder: Location, config: RunConfig, describe: Callable[[dict[str, Any]], dict[str, Any]]) -> bool:
    """Raises if another training has. `describe` opens the inputs as the finished run took them."""
    if (stored := read_finished(folder)) is None:
        return False
    current: dict[str, Any] = {"config": public_config(config), "own_keys": config.own_keys()}
    before, after = flatten(stored["config"]), flatten(current["config"])

    def differences(keys: Any) -> dict[str, str]:
        return {key: f"{before.get(key)} -> {after.get(key)}" for key in keys if before.get(key) != after.get(key)}

    changes = training_changes({key: stored.get(key, {}) for key in current}, current) | differences(_LENGTH)
    moved = differences(key for key in before if names_an_input(key) or key.endswith("revision"))
    if not changes and "fingerprints" in stored:
        try:
            changes, moved = training_changes(stored, current | describe(stored)), {}
        except UserError as error:
            log.warning(f"The inputs are not compared with those of the finished run: {first_line(error)}")
    if changes := changes or moved:
        raise UserError(
            f"{folder} holds a finished run that was trained differently:{listed(changes)}\nIts checkpoints are "
            f"removed, so it cannot go on. Give this run another name; initialization={folder} starts from its model."
        )
    log.info(f"This run has finished, and its model is in {folder / 'export'}.")
    return True
