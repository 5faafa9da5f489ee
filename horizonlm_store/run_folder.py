"""The entries of a run folder that lie beside its checkpoints (`checkpoints/`) and its logs (`metrics_file.py`).

These are the optional outputs, and `finished.json`. That marks a run whose checkpoints were removed after its export,
so that the same command does not train it again.
"""

import json
from collections.abc import Callable, Iterable
from typing import Any

from horizonlm_base.errors import UserError, first_line, log
from horizonlm_base.limits import parse_json, read_stored
from horizonlm_base.location import Location
from collators.held_out import DataRecord
from configs.keys import flatten, names_an_input
from configs.migrations import migrate_metadata
from configs.schema import RunConfig
from configs.stored_run import RUN_LENGTH, public_config
from horizonlm_store.checkpoints.checkpoint import step_name
from horizonlm_store.checkpoints.resume import format_changes, training_changes
from horizonlm_store.guard import Input, begins_with, claim

EXPORT, REPORT, SPECTRA, FINISHED = "export", "report.html", "spectra", "finished.json"
# This must match the first lines of report_template.html, and the reports of earlier releases.
_START_OF_A_REPORT = rb"""<!doctype html>\n(<.*>\n){4}.*"default-src 'none';.* style-src 'unsafe-inline'">"""
_START_OF_SPECTRA = rb'\{"model": .*"profile": '


def claim_report(file: Location, named_by: str, inputs: Iterable[Input]) -> None:
    """Raise if writing a report to `file` would replace anything but an earlier report."""
    claim(file, named_by, inputs, begins_with(_START_OF_A_REPORT))


def claim_spectra(run_folder: Location, step: int, named_by: str) -> Location:
    """Return the file for a step's spectra, or raise if it holds anything but earlier spectra."""
    file = run_folder / SPECTRA / f"{step_name(step)}.json"
    claim(file, named_by, [], begins_with(_START_OF_SPECTRA))
    return file


def mark_finished(folder: Location, step: int, config: RunConfig, metadata: dict[str, Any]) -> None:
    """Write `finished.json`, with the parts of a checkpoint's `metadata` that identify the run and its data."""
    keys = ("fingerprints", "trainer_class", "own_keys", "recipe", *DataRecord().to_dict())
    kept = {key: metadata[key] for key in keys if key in metadata}
    (folder / FINISHED).write(json.dumps({"step": step, "config": public_config(config)} | kept).encode())


def read_finished(folder: Location) -> dict[str, Any] | None:
    if (content := read_stored(folder / FINISHED)) is None:
        return None
    try:
        return migrate_metadata(parse_json(content, folder / FINISHED))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{folder / FINISHED} is damaged. Give this run another name, or remove the file.") from error


def has_finished(folder: Location, config: RunConfig, describe: Callable[[dict[str, Any]], dict[str, Any]]) -> bool:
    """Tell whether `folder` holds this run, finished. Raise if it holds a finished run that was trained differently.

    `describe` takes the content of `finished.json`, opens the inputs as that run did, and returns their metadata.
    """
    if (stored := read_finished(folder)) is None:
        return False
    current: dict[str, Any] = {"config": public_config(config), "own_keys": config.own_keys()}
    before, after = flatten(stored["config"]), flatten(current["config"])

    def differences(keys: Iterable[str]) -> dict[str, str]:
        return {key: f"{before.get(key)} -> {after.get(key)}" for key in keys if before.get(key) != after.get(key)}

    changes = training_changes({key: stored[key] for key in current}, current) | differences(RUN_LENGTH)
    renamed_inputs = differences(key for key in before if names_an_input(key) or key.endswith("revision"))
    if not changes and stored["fingerprints"]:
        try:  # Where the inputs' content can be compared, their names do not matter.
            changes, renamed_inputs = training_changes(stored, current | describe(stored)), {}
        except UserError as error:
            log.warning(f"The inputs are not compared with those of the finished run: {first_line(error)}")
    if changes := changes or renamed_inputs:
        raise UserError(
            f"{folder} holds a finished run that was trained differently:{format_changes(changes)}\n"
            "Its checkpoints are removed, so it cannot go on. Give this run another name; "
            f"initialization={folder} starts from its model."
        )
    log.info(f"This run has finished, and its model is in {folder / EXPORT}.")
    return True
