"""One saved step: the weights in `state/`, the rest of a full state in `training/`, `tokenizer/` and `metadata.json`.

`metadata.json` is the commit marker. It is written last and in one piece, and it lists every other file.
"""

import contextlib
import functools
import json
import re
import time
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from horizonlm_base.errors import UserError
from horizonlm_base.limits import TABLE_BYTES, parse_json, read_stored
from horizonlm_base.location import NOTHING_LOST, Location, disk_errors, in_parallel, locate, sync_tree
from configs.migrations import migrate_metadata
from horizonlm_store.checkpoints.old_formats import CHUNK_FILE, Format1Arrays, Format2Arrays
from horizonlm_store.checkpoints.reading import OrbaxArrays
from horizonlm_store.hub_location import HubLocation
from horizonlm_store.scratch import Scratch
from models.weights import CombinedArrays, StoredArrays

FORMAT_VERSION = 3
STATE, TRAINING = "state", "training"
METADATA = "metadata.json"
NUMBERED, RESUME = "checkpoints", "resume"
COMMIT = "commit of initialization"
"""The name of the fingerprint that holds the commit of a model from the Hub."""
VISION_TOWER = "vision_tower"
"""Under this key, the metadata of a run on images describes the tower that its `params` include."""
REWARD_MODEL = "has_reward_head"
"""This key is true in the metadata of a reward model, and absent from any other."""
Manifest = dict[str, dict[str, int]]
"""Gives each file's size in `bytes`, and its `crc32` unless the file holds checksums of its own."""

_ALL = slice(None)
_OWN_ENTRY = re.compile(rf"{STATE}(\.orbax-checkpoint-tmp.*)?|{TRAINING}|tokenizer|\.{METADATA}\.partial")


class DamagedCheckpoint(UserError):
    def __init__(self, location: Location, problem: str) -> None:
        self.problem, self.finding = problem, f"{location} is damaged: {problem}."
        super().__init__(f"{self.finding} Choose another step, or restore the folder from a copy.")


class Checkpoint:
    """A step's folder on a disk, in a bucket or on the Hub. Whatever is read from it is checked for damage."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self._fetched: set[str] = set()
        self._is_verified = False

    @classmethod
    def at_step(cls, parent: Location, step: int) -> "Checkpoint":
        return cls(parent / step_name(step))

    @property
    def step(self) -> int:
        name = self.location.name
        return int(name) if name.isdecimal() else int(self.metadata["step"])

    def is_committed(self) -> bool:
        return METADATA in self.location.children()

    @functools.cached_property
    def metadata(self) -> dict[str, Any]:
        if (content := read_stored(self.location / METADATA)) is None:
            raise self._damaged(f"its save did not finish, so it has no {METADATA}")
        try:
            metadata = parse_json(content, self.location / METADATA)
        except ValueError as error:
            raise self._damaged(f"its {METADATA} is not valid JSON") from error
        if not isinstance(metadata, dict) or "step" not in metadata or not isinstance(metadata.get("config"), dict):
            raise self._damaged(f"its {METADATA} lacks `config` or `step`")
        if metadata.get("format_version", 0) > FORMAT_VERSION:
            raise UserError(
                f"{self.location} has format version {metadata['format_version']}, and this HorizonLM reads up to "
                f"{FORMAT_VERSION}. Upgrade HorizonLM."
            )
        checksum = metadata.pop("crc32", None)
        if checksum is None and metadata.get("format_version", 0) >= 2:
            raise self._damaged(f"its {METADATA} has lost its checksum")
        if checksum not in (None, _crc32_of_metadata(metadata)):
            raise self._damaged(f"its {METADATA} does not match its checksum")
        return migrate_metadata(metadata)

    def fetch(self, part: str) -> Path:
        """Check the subfolder `part` and return its path on a local disk. From a bucket it is downloaded."""
        self._fetch_files([name for name in self._names if name.startswith(f"{part}/")])
        return self._local / part

    def verify(self, share: slice = _ALL) -> None:
        """Read everything and raise `DamagedCheckpoint` at a fault. Several hosts can each check a `share`."""
        if self.metadata["step"] != self.step:
            raise self._damaged(f"it holds step {self.metadata['step']}")
        if self._is_verified:
            return
        if self._version < 2:  # it is read from a local copy anyway
            return self._fetch_files(self._names[share])
        self._check_sizes(self._names)
        names = [name for name in self._names[share] if "crc32" in self.metadata["files"][name]]
        in_parallel(lambda name: self._check_content(name, (self.location / name).blocks()), names)
        for item in self.metadata["checkpoint_items"] if self._version >= 3 else ():
            self._orbax_arrays(item).verify(share)
        self._is_verified = share == _ALL

    def arrays(self, item: str) -> StoredArrays:
        """Open the arrays of `params`, `optimizer` or a companion. There are none if that item was not saved."""
        if self._version < 2:
            return self._format_1_arrays(item)
        self._check_sizes(self._names)
        if item not in self.metadata["checkpoint_items"]:
            return CombinedArrays(())
        if self._version == 2:
            index = parse_json(self._read_checked(name := f"{STATE}/{item}.json"), self.location / name, TABLE_BYTES)
            return Format2Arrays(self.location, index, self._damaged)
        return self._orbax_arrays(item)

    def commit(self, files: Manifest, metadata: dict[str, Any]) -> None:
        """Write `metadata.json`, once every file is in place and each item opens as it will for a later run."""
        content, trial = metadata | {"format_version": FORMAT_VERSION, "files": files}, Checkpoint(self.location)
        trial.__dict__["metadata"] = content
        try:
            for arrays in map(trial.arrays, metadata["checkpoint_items"]):
                for path in sorted(arrays.types, key=lambda path: arrays.types[path].size)[-1:]:
                    arrays.read(path, (slice(-1, None),) * arrays.types[path].ndim)
        except DamagedCheckpoint as error:
            raise UserError(f"{self.location} does not read back: {error.problem}. {NOTHING_LOST}") from error
        if self.location.path:
            sync_tree(self.location.path)
        text = json.dumps(content | {"crc32": _crc32_of_metadata(content)}, indent=2, ensure_ascii=False)
        (self.location / METADATA).write(text.encode(errors="backslashreplace"))  # as JSON writes a lone surrogate
        self._is_verified = True  # its checksums were taken just now

    def release(self) -> None:
        """Delete what was downloaded from a bucket. Arrays of format 1 can then no longer be read."""
        if scratch := self.__dict__.pop("_scratch", None):
            scratch.remove()
            self._fetched.clear()

    def copy_to(self, target: "Checkpoint") -> None:
        target.remove()
        names = self.location.files().keys() - {METADATA}
        in_parallel(lambda name: (self.location / name).copy_to(target.location / name), names)
        (self.location / METADATA).copy_to(target.location / METADATA)

    def remove(self) -> None:
        """Delete what a save writes. Anything that a user has put beside that stays, and with it the folder."""
        (self.location / METADATA).remove()  # first, so that a half-deleted checkpoint does not count as complete
        names = self.location.children()
        if all(map(_OWN_ENTRY.fullmatch, names)):
            return self.location.remove()
        for name in filter(_OWN_ENTRY.fullmatch, names):
            (self.location / name).remove()

    @property
    def run_id(self) -> str | None:
        """The id that all checkpoints of one run share."""
        return self.metadata["run_id"]

    @property
    def _version(self) -> int:
        return self.metadata["format_version"]

    def _damaged(self, problem: str) -> DamagedCheckpoint:
        return DamagedCheckpoint(self.location, problem)

    def _orbax_arrays(self, item: str) -> OrbaxArrays:
        folder, listing = self.location / tree_folder(item), self._read_checked(f"{tree_folder(item)}/_METADATA")
        return OrbaxArrays(folder.cached() if isinstance(folder, HubLocation) else folder, listing, item, self._damaged)

    def _format_1_arrays(self, item: str) -> Format1Arrays:
        """Where each chunk is a file, only those that are read are fetched."""
        if not self.metadata["files"] or not any(map(CHUNK_FILE.fullmatch, self._names)):
            return Format1Arrays(self.fetch(STATE), item, self._damaged, None)
        self._fetch_files([name for name in self._names if not CHUNK_FILE.fullmatch(name)])
        return Format1Arrays(self._local / STATE, item, self._damaged, self._fetch_files)

    def _read_checked(self, name: str) -> bytes:
        self._check_content(name, [content := read_stored(self.location / name, TABLE_BYTES) or b""])
        return content

    def _fetch_files(self, names: Iterable[str]) -> None:
        def fetch(name: str) -> str:
            if not self.location.path:
                (self.location / name).download(local / name)
            self._check_content(name, locate(local / name).blocks())
            return name

        if missing := [name for name in names if name not in self._fetched]:
            self._check_sizes(missing)
            local = self._local
            self._fetched.update(in_parallel(fetch, missing))

    def _check_sizes(self, names: Iterable[str]) -> None:
        for name in names:
            if (size := self._present.get(name)) is None:
                raise self._damaged(f"{name} is missing")
            if (expected := self.metadata["files"].get(name)) and size != expected["bytes"]:
                raise self._damaged(f"{name} has {size} bytes, not {expected['bytes']}")

    def _check_content(self, name: str, blocks: Iterable[bytes]) -> None:
        expected = self.metadata["files"].get(name, {}).get("crc32")
        if expected is not None and functools.reduce(lambda crc, block: zlib.crc32(block, crc), blocks, 0) != expected:
            raise self._damaged(f"{name} does not match its checksum")

    @property
    def _names(self) -> list[str]:
        """Metadata without a format version lists no files."""
        return sorted(self.metadata["files"] or self._present)

    @functools.cached_property
    def _present(self) -> dict[str, int]:
        return self.location.files()

    @property
    def _local(self) -> Path:
        return self.location.path or self._scratch.path

    @functools.cached_property
    def _scratch(self) -> Scratch:
        with disk_errors("the temporary folder"):
            return Scratch()


def tree_folder(item: str) -> str:
    """The weights are an Orbax tree of their own, so that a checkpoint and a full state can share their files."""
    return STATE if item == "params" else TRAINING


def step_name(step: int) -> str:
    return f"{step:012d}"


def superseded(run_folder: Location, name: str) -> Location:
    """Name the place to which a result is moved that would otherwise be overwritten."""
    return run_folder / "superseded" / f"{time.strftime('%Y%m%d-%H%M%S')}-{name}"


def list_checkpoints(parent: Location) -> list[Checkpoint]:
    """List the step folders in `parent`, complete or not, with the oldest first."""
    found = [Checkpoint(parent / name) for name in parent.children() if name.isdecimal()]
    return sorted(found, key=lambda checkpoint: checkpoint.step)


def saved_steps(parent: Location) -> list[Checkpoint]:
    """List only the folders that are named as a run names its own. A folder `checkpoints/2024` is someone else's."""
    return [each for each in list_checkpoints(parent) if each.location.name == step_name(each.step)]


def newest_metadata(folders: Iterable[Location]) -> dict[str, Any] | None:
    """Find the newest intact metadata among the full states in a run's folders."""
    states = [state for folder in folders for state in saved_steps(folder / RESUME)]
    for state in sorted(states, key=lambda state: -state.step):
        with contextlib.suppress(DamagedCheckpoint):  # resuming reports it
            return state.metadata
    return None


def _crc32_of_metadata(metadata: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(metadata, sort_keys=True).encode())
