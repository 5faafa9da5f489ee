"""Which folder an export may take, and changing it only once all of the new files are complete."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from horizonlm_base.errors import UserError
from horizonlm_base.parallel import in_parallel
from models.hf.peft import PEFT_CONFIG
from trainers.storage.checkpoints.checkpoint import NUMBERED, RESUME
from trainers.storage.export.model_files import MODEL_FILE, holds_a_model
from trainers.storage.guard import Input, claim, resolved
from trainers.storage.location import Location, disk_errors, locate, sync_tree
from trainers.storage.scratch import Scratch

_SWAPPING = ".partial-export"
"""This file is there while the old model's files make way for the new, so that the next export knows them for ours."""
PARTIAL = f"{_SWAPPING}-"
_IN_A_CHECKPOINT = re.compile(rf"/({NUMBERED}|{RESUME})/\d{{12}}(/|$)")


class Staging(NamedTuple):
    local: Path
    """For small files that a library writes."""
    weights: Location
    """On the same disk or in the same bucket as the export."""
    names: list[str]
    """Those of all files, once they are in place."""


def claim_folder(out: Location, named_by: str, inputs: Iterable[Input], overwrite: bool) -> None:
    """It must be empty, or hold what a killed export left or, with `overwrite`, a model."""
    refuse_checkpoint(out, named_by)
    claim(out, named_by, inputs, _is_an_exports)
    if not overwrite and holds_a_model(resolved(out).children()):
        raise UserError(f"{out} is not empty. Choose another folder, or pass --overwrite to replace the model in it.")


def refuse_checkpoint(out: Location, named_by: str) -> None:
    if _IN_A_CHECKPOINT.search(resolved(out).url):
        raise UserError(f"{named_by} leads into a checkpoint, which its run may copy or delete. Name another place.")


def _is_an_exports(folder: Location) -> bool:
    names = folder.children()
    return bool(names) and (holds_a_model(names) or _SWAPPING in names or all(n.startswith(PARTIAL) for n in names))


@contextlib.contextmanager
def staged(out: Location, marker: str) -> Iterator[Staging]:
    """Without its `marker` a folder does not load. That comes last, so half an export cannot pass for a model."""
    with disk_errors(out), contextlib.ExitStack() as stack:
        if out.path:
            out.path.mkdir(parents=True, exist_ok=True)
        local = stack.enter_context(Scratch(out.path, PARTIAL)).path
        staging = Staging(local, locate(local) if out.path else out / f"{PARTIAL}weights", [])
        if not out.path:
            staging.weights.remove()
            stack.callback(staging.weights.remove)
        yield staging
        sync_tree(local)
        (staging.weights / _SWAPPING).write(b"")
        (staging.weights / _SWAPPING).move_to(out / _SWAPPING)
        for name in ["config.json", PEFT_CONFIG, *filter(MODEL_FILE.fullmatch, out.children())]:
            (out / name).remove()
        staging.names.extend(_move({locate(local), staging.weights}, out, marker))
        (out / _SWAPPING).remove()


def _move(folders: set[Location], out: Location, marker: str) -> list[str]:
    files = {name: (folder / name, size) for folder in folders for name, size in folder.files().items()}
    others = sorted(files.keys() - {marker})
    in_parallel(lambda name: files[name][0].move_to(out / name), others)
    if lost := [name for name in others if (out / name).size() != files[name][1]]:
        raise UserError(f"{out} does not hold {lost[0]} as it was written. Export again.")
    files[marker][0].move_to(out / marker)
    return [*others, marker]
