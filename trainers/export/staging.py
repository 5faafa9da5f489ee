"""Changing an export's folder only once all of its new files are complete."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from configs.errors import UserError
from models.hf.writer import WEIGHT_FILE
from models.lora import PEFT_CONFIG, PEFT_WEIGHTS
from trainers.storage.location import Location, disk_errors, locate, sync, sync_tree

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
        with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=out.path) as staging:
            names: list[str] = []
            yield Path(staging), names
            names += sorted(locate(staging).files(), key=lambda name: name == marker)
            sync_tree(Path(staging))
            # transformers would apply an adapter that it finds beside a model.
            for name in ["config.json", PEFT_CONFIG, PEFT_WEIGHTS, *filter(WEIGHT_FILE.fullmatch, existing)]:
                (out / name).remove()
            _move(Path(staging), names, out)


def _move(staging: Path, names: list[str], out: Location) -> None:
    for name in names:
        if target := (out / name).path:
            target.parent.mkdir(exist_ok=True)
            (staging / name).replace(target)
        else:
            (out / name).upload(staging / name)
    if out.path:
        sync(out.path)
