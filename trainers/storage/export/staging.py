"""Changing an export's folder only once all of its new files are complete."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from horizonlm_base.errors import UserError
from models.hf.writer import WEIGHT_FILE
from models.lora import PEFT_CONFIG, PEFT_WEIGHTS
from trainers.storage.location import Location, disk_errors, locate, sync, sync_tree
from trainers.storage.scratch import Scratch

_PREFIX = ".partial-export-"


@contextlib.contextmanager
def staged(out: Location, overwrite: bool, marker: str) -> Iterator[tuple[Path, list[str]]]:
    """Gives a folder to write to, and a list that has the files' names afterwards.

    Without its `marker` a folder does not load. That is written last, so an interrupted export cannot pass for a model.
    """
    existing = [name for name in out.children() if not name.startswith(_PREFIX)]
    if existing and not overwrite:
        raise UserError(f"{out} is not empty. Choose another folder, or pass --overwrite to replace the model in it.")
    with disk_errors(out):
        if out.path:
            out.path.mkdir(parents=True, exist_ok=True)
        with Scratch(out.path, _PREFIX) as scratch:
            staging, names = scratch.path, list[str]()
            yield staging, names
            names += sorted(locate(staging).files(), key=lambda name: name == marker)
            sync_tree(staging)
            # transformers would apply an adapter that it finds beside a model.
            for name in ["config.json", PEFT_CONFIG, PEFT_WEIGHTS, *filter(WEIGHT_FILE.fullmatch, existing)]:
                (out / name).remove()
            _move(staging, names, out)


def _move(staging: Path, names: list[str], out: Location) -> None:
    for name in names:
        if target := (out / name).path:
            target.parent.mkdir(exist_ok=True)
            (staging / name).replace(target)
        else:
            (out / name).upload(staging / name)
    if out.path:
        sync(out.path)
        return
    stored = out.files()
    if lost := [name for name in names if stored.get(name) != (staging / name).stat().st_size]:
        raise UserError(f"{out} does not hold {lost[0]} as it was uploaded. Export again, with --overwrite.")
