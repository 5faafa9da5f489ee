"""Changing an export's folder only once all of its new files are complete."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from horizonlm_base.errors import UserError
from horizonlm_base.parallel import in_parallel
from models.hf.peft import PEFT_CONFIG, PEFT_WEIGHTS
from models.hf.writer import WEIGHT_FILE
from trainers.storage.location import Location, disk_errors, locate, sync_tree
from trainers.storage.scratch import Scratch

_PREFIX = ".partial-export-"


class Staging(NamedTuple):
    local: Path
    """For small files that a library writes."""
    weights: Location
    """On the same disk or in the same bucket as the export."""
    names: list[str]
    """Those of all files, once they are in place."""


@contextlib.contextmanager
def staged(out: Location, overwrite: bool, marker: str) -> Iterator[Staging]:
    """Without its `marker` a folder does not load. That comes last, so half an export cannot pass for a model."""
    existing = [name for name in out.children() if not name.startswith(_PREFIX)]
    if existing and not overwrite:
        raise UserError(f"{out} is not empty. Choose another folder, or pass --overwrite to replace the model in it.")
    with disk_errors(out), contextlib.ExitStack() as stack:
        if out.path:
            out.path.mkdir(parents=True, exist_ok=True)
        local = stack.enter_context(Scratch(out.path, _PREFIX)).path
        staging = Staging(local, locate(local) if out.path else out / f"{_PREFIX}weights", [])
        if not out.path:
            staging.weights.remove()
            stack.callback(staging.weights.remove)
        yield staging
        sync_tree(local)
        # transformers would apply an adapter that it finds beside a model.
        for name in ["config.json", PEFT_CONFIG, PEFT_WEIGHTS, *filter(WEIGHT_FILE.fullmatch, existing)]:
            (out / name).remove()
        staging.names.extend(_move({locate(local), staging.weights}, out, marker))


def _move(folders: set[Location], out: Location, marker: str) -> list[str]:
    files = {name: (folder / name, size) for folder in folders for name, size in folder.files().items()}
    others = sorted(files.keys() - {marker})
    in_parallel(lambda name: files[name][0].move_to(out / name), others)
    if lost := [name for name in others if (out / name).size() != files[name][1]]:
        raise UserError(f"{out} does not hold {lost[0]} as it was written. Export again, with --overwrite.")
    files[marker][0].move_to(out / marker)
    return [*others, marker]
