"""Saving a run in the background: numbered checkpoints, full states, retention, and the hand-over to copiers."""

import contextlib
import shutil
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from horizonlm_base.errors import UserError, first_line, log
from configs.schema import CheckpointConfig
from sharding import hosts
from trainers.step.state import TrainState
from trainers.storage.checkpoints.arrays import ArrayWriter
from trainers.storage.checkpoints.checkpoint import (
    NUMBERED,
    RESUME,
    Checkpoint,
    DamagedCheckpoint,
    list_checkpoints,
    superseded,
)
from trainers.storage.checkpoints.copies import Copier
from trainers.storage.checkpoints.identity import training_changes
from trainers.storage.checkpoints.parts import store_parts
from trainers.storage.checkpoints.retention import RESUME_STATES_KEPT, require_free_space, steps_to_keep
from trainers.storage.location import NOTHING_LOST, Location, disk_errors
from trainers.storage.scratch import Scratch
from trainers.tracking.progress import Milestone, Progress


class _Write(NamedTuple):
    kind: str
    checkpoint: Checkpoint
    folder: Path
    scratch: Scratch | None
    """Holds `folder`, unless that is the checkpoint's own."""
    metadata: dict[str, Any]


@dataclass
class Saver:
    folder: Location
    config: CheckpointConfig
    description: dict[str, Any]
    """The part of `metadata.json` that is the same at every step."""
    tokenizer_files: Path
    copiers: dict[str, list[Copier]]
    """By kind: `NUMBERED` or `RESUME`."""
    flush_metrics: Callable[[], None]
    check_lease: Callable[[], None]
    intact_states: list[int]
    """The steps in `resume/` that are known to be good, oldest first."""
    stacks: list[str]
    """The paths of the parameters that are stored a layer at a time."""
    committed: deque[Checkpoint] = field(default_factory=deque)
    """The numbered checkpoints that nobody has been told of yet."""
    _pending: Future[None] | None = None
    _thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1, "checkpoint"))
    _writers: dict[str, ArrayWriter] = field(
        default_factory=lambda: {kind: ArrayWriter(kind) for kind in (NUMBERED, RESUME)}
    )

    def save_if_due(self, state: TrainState, progress: Progress, milestone: Milestone) -> None:
        """Returns once the arrays have left the devices. Raises if an earlier save has failed."""
        intervals = {NUMBERED: self.config.interval, RESUME: self.config.resume_interval or self.config.interval}
        due = [kind for kind, interval in intervals.items() if milestone.is_last or milestone.completes(interval)]
        if due or (self._pending and self._pending.done()):
            self.wait()
        if due:
            kinds = hosts.from_leader("saving", lambda: [kind for kind in due if self._make_room(kind, progress.step)])
            writes = [self._start(kind, state, progress) for kind in kinds]
            self._pending = self._thread.submit(self._complete, writes, progress.step, milestone.is_last)

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _make_room(self, kind: str, step: int) -> bool:
        """Clear the step's folder. False if it already holds this very step, from before a restart."""
        self.check_lease()
        existing = Checkpoint.at_step(self.folder / kind, step)
        if kind == RESUME and step in self.intact_states:
            return False
        if kind == NUMBERED and existing.is_committed():
            if _is_same_training(existing, self.description):
                return False
            aside = Checkpoint(superseded(self.folder, existing.location.name))
            log.warning(f"{existing.location} is damaged or from another training; moving it to {aside.location}.")
            existing.copy_to(aside)
        existing.remove()
        return True

    def _start(self, kind: str, state: TrainState, progress: Progress) -> _Write:
        checkpoint = Checkpoint.at_step(self.folder / kind, progress.step)
        parts = {"params": state.params, "optimizer": state.optimizer, **state.companions}
        everything = {name: item for name, item in parts.items() if item}
        items = everything if kind == RESUME or self.config.save_optimizer else {"params": state.params}
        own = {"step": progress.step, "checkpoint_items": list(items), "progress": progress.to_dict()}
        # Orbax cannot write to every bucket, so it writes to a local folder that is then uploaded.
        folder, scratch = checkpoint.location.path, None
        if folder is None or hosts.count() > 1:
            with disk_errors("the temporary folder"):
                folder = (scratch := Scratch()).path
        write = _Write(kind, checkpoint, folder, scratch, self.description | own)
        with _discarded_on_failure(write):
            folder.mkdir(parents=True, exist_ok=True)
            self._writers[kind].start(folder, items, self.stacks)
        return write

    def _complete(self, writes: list[_Write], step: int, is_last: bool) -> None:
        # The numbered checkpoint comes first: a full state at some step promises that all before it is saved.
        for number, write in enumerate(writes):
            with _discarded_on_failure(*writes[number:]):
                self._writers[write.kind].finish()
                shutil.copytree(self.tokenizer_files, write.folder / "tokenizer")
                self.flush_metrics()
                files = store_parts(write.checkpoint, write.folder)
                if hosts.is_leader():
                    self._writers[write.kind].check_readable(files)
                    write.checkpoint.commit(files, write.metadata)
                    self.committed += [write.checkpoint] * (write.kind == NUMBERED)
            if write.scratch:
                write.scratch.remove()
            if write.kind == RESUME:
                self.intact_states = [*self.intact_states, step][-RESUME_STATES_KEPT:]
            for copier in self.copiers[write.kind]:
                copier.submit(write.checkpoint)
        if hosts.is_leader():
            self.prune(step)
        if not is_last:
            require_free_space(self.folder, self.config)

    def prune(self, step: int) -> None:
        """Delete old full states, and the numbered checkpoints up to `step` that the `keep_*` keys let go."""
        in_use = {location for copiers in self.copiers.values() for copier in copiers for location in copier.pending()}
        expired = [state for state in list_checkpoints(self.folder / RESUME) if state.step not in self.intact_states]
        if self.config.keep_last or self.config.keep_every or self.config.keep_best:
            saved = [
                each for each in list_checkpoints(self.folder / NUMBERED) if each.step <= step and each.is_committed()
            ]
            kept = steps_to_keep({each.step: _eval_loss(each) for each in saved}, self.config)
            expired += [each for each in saved if each.step not in kept]
        for checkpoint in expired:
            if checkpoint.location not in in_use:
                checkpoint.remove()


@contextlib.contextmanager
def _discarded_on_failure(*writes: _Write) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, UserError) as error:  # TensorStore reports a full disk as a ValueError
        for write in writes:
            shutil.rmtree(write.folder, ignore_errors=True)
        if isinstance(error, UserError):
            raise
        reason = f"{first_line(error)}. Check the disk and the folder's permissions"
        if "No space left" in str(error):
            reason = "the disk is full. Free some space, or set trainer.checkpoint.keep_last"
        raise UserError(f"Cannot save to {writes[0].folder}: {reason}. {NOTHING_LOST}") from error


def _is_same_training(checkpoint: Checkpoint, description: dict[str, Any]) -> bool:
    try:
        checkpoint.verify()
    except DamagedCheckpoint:
        return False
    return not training_changes(checkpoint.metadata, description)


def _eval_loss(checkpoint: Checkpoint) -> float | None:
    try:
        return checkpoint.metadata.get("progress", {}).get("metrics", {}).get("eval_loss")
    except DamagedCheckpoint:
        return None
