"""One saved step: `state/`, `tokenizer/`, and `metadata.json`.

`metadata.json` is the commit marker. It is written last and at once, and lists every other file's size and CRC-32,
and its own.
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
from horizonlm_base.parallel import in_parallel
from trainers.storage.checkpoints.arrays import STATE, ShardedArrays, index_name
from trainers.storage.checkpoints.format_1 import CHUNK_FILE, OrbaxArrays
from trainers.storage.location import NOTHING_LOST, Location, disk_errors, locate, sync_tree
from trainers.storage.scratch import Scratch

FORMAT_VERSION = 2
METADATA = "metadata.json"
NUMBERED, RESUME = "checkpoints", "resume"
COMMIT = "commit of initialization"
"""The fingerprint of a model that came from the Hub."""
REWARD_MODEL = "has_reward_head"
"""True in the metadata of a reward model, and absent from any other."""
Manifest = dict[str, dict[str, int]]
"""Each file's `bytes` and `crc32`."""

_ALL = slice(None)
_OWN_ENTRY = re.compile(rf"{STATE}(\.orbax-checkpoint-tmp.*)?|tokenizer|\.{METADATA}\.partial")


class DamagedCheckpoint(UserError):
    def __init__(self, location: Location, problem: str) -> None:
        self.problem, self.finding = problem, f"{location} is damaged: {problem}."
        super().__init__(f"{self.finding} Choose another step, or restore the folder from a copy.")


class Checkpoint:
    def __init__(self, location: Location) -> None:
        self.location = location
        self._checked: set[str] = set()
        self._fetched: set[str] = set()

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
            raise DamagedCheckpoint(self.location, f"its save did not finish, so it has no {METADATA}")
        try:
            metadata = parse_json(content, self.location / METADATA)
        except ValueError as error:
            raise DamagedCheckpoint(self.location, f"its {METADATA} is not valid JSON") from error
        if not isinstance(metadata, dict) or not {"config", "step"} <= metadata.keys():
            raise DamagedCheckpoint(self.location, f"its {METADATA} lacks `config` or `step`")
        if metadata.get("format_version", 0) > FORMAT_VERSION:
            raise UserError(
                f"{self.location} has format version {metadata['format_version']}, and this HorizonLM reads up to "
                f"{FORMAT_VERSION}. Upgrade HorizonLM."
            )
        checksum = metadata.pop("crc32", None)
        if checksum is None and metadata.get("format_version", 0) >= 2:
            raise DamagedCheckpoint(self.location, f"its {METADATA} has lost its checksum")
        if checksum not in (None, _crc32_of_metadata(metadata)):
            raise DamagedCheckpoint(self.location, f"its {METADATA} does not match its checksum")
        return metadata

    def fetch(self, part: str) -> Path:
        """The subfolder `part` on a local disk, checked against the marker. From a bucket it is downloaded."""
        self._fetch_files([name for name in self._names if name.startswith(f"{part}/")])
        return self._local / part

    def verify(self, share: slice = _ALL) -> None:
        """Several hosts each check a `share` of the files."""
        if self.metadata["step"] != self.step:
            raise DamagedCheckpoint(self.location, f"it holds step {self.metadata['step']}")
        if self._is_from_orbax:  # it is read from a local copy anyway
            return self._fetch_files(self._names[share])
        self._check_sizes(names := [name for name in self._names[share] if name not in self._checked])
        in_parallel(lambda name: self._check_content(name, (self.location / name).blocks()), names)

    def arrays(self, item: str) -> ShardedArrays | OrbaxArrays:
        """Those of `params`, `optimizer` or a companion; none if the item was not saved."""
        if self._is_from_orbax:
            return self._orbax_arrays(item)
        self._check_sizes(self._names)
        index = {}
        if (name := index_name(item)) in self.metadata["files"]:
            self._check_content(name, [content := read_stored(self.location / name, TABLE_BYTES) or b""])
            index = parse_json(content, self.location / name, TABLE_BYTES)
        return ShardedArrays(self.location, index, functools.partial(DamagedCheckpoint, self.location))

    def commit(self, files: Manifest, metadata: dict[str, Any]) -> None:
        """Write the marker, once every file is in place and each item opens as it will for a later run."""
        content, trial = metadata | {"format_version": FORMAT_VERSION, "files": files}, Checkpoint(self.location)
        trial.__dict__["metadata"] = content
        try:
            for arrays in map(trial.arrays, metadata["checkpoint_items"]):
                for path in list(arrays.types)[-1:]:
                    arrays.read(path, (slice(-1, None),) * arrays.types[path].ndim)
        except DamagedCheckpoint as error:
            raise UserError(f"{self.location} does not read back: {error.problem}. {NOTHING_LOST}") from error
        if self.location.path:
            sync_tree(self.location.path)
        text = json.dumps(content | {"crc32": _crc32_of_metadata(content)}, indent=2, ensure_ascii=False)
        (self.location / METADATA).write(text.encode(errors="backslashreplace"))  # as JSON writes a lone surrogate
        self._checked.update(files)  # their checksums were taken just now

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
        """Only what a save writes. Anything that a user has put beside that stays, and with it the folder."""
        (self.location / METADATA).remove()  # first, so that a half-deleted checkpoint does not count as complete
        names = self.location.children()
        if all(map(_OWN_ENTRY.fullmatch, names)):
            return self.location.remove()
        for name in filter(_OWN_ENTRY.fullmatch, names):
            (self.location / name).remove()

    @property
    def run_id(self) -> str | None:
        """The same in all checkpoints of one run."""
        return self.metadata.get("run_id") or self.metadata.get("wandb_run_id")

    @property
    def _is_from_orbax(self) -> bool:
        return self.metadata.get("format_version", 0) < 2

    def _orbax_arrays(self, item: str) -> OrbaxArrays:
        """Where each chunk is a file, only those that are read are fetched."""
        if "files" not in self.metadata or not any(map(CHUNK_FILE.fullmatch, self._names)):
            return OrbaxArrays(self.fetch(STATE), item)
        self._fetch_files([name for name in self._names if not CHUNK_FILE.fullmatch(name)])
        return OrbaxArrays(self._local / STATE, item, self._fetch_files)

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
                raise DamagedCheckpoint(self.location, f"{name} is missing")
            if (expected := self.metadata.get("files", {}).get(name)) and size != expected["bytes"]:
                raise DamagedCheckpoint(self.location, f"{name} has {size} bytes, not {expected['bytes']}")

    def _check_content(self, name: str, blocks: Iterable[bytes]) -> None:
        expected = self.metadata.get("files", {}).get(name)
        if (
            expected
            and functools.reduce(lambda so_far, block: zlib.crc32(block, so_far), blocks, 0) != expected["crc32"]
        ):
            raise DamagedCheckpoint(self.location, f"{name} does not match its checksum")
        self._checked.add(name)

    @property
    def _names(self) -> list[str]:
        """Metadata without a format version lists no files."""
        return sorted(self.metadata.get("files") or self._present)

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


def step_name(step: int) -> str:
    return f"{step:012d}"


def superseded(run_folder: Location, name: str) -> Location:
    """Where a result goes that would otherwise be overwritten."""
    return run_folder / "superseded" / f"{time.strftime('%Y%m%d-%H%M%S')}-{name}"


def list_checkpoints(parent: Location) -> list[Checkpoint]:
    """The step folders in `parent`, complete or not, oldest first."""
    found = [Checkpoint(parent / name) for name in parent.children() if name.isdecimal()]
    return sorted(found, key=lambda checkpoint: checkpoint.step)


def saved_steps(parent: Location) -> list[Checkpoint]:
    """Those that are named as a run names its own. `checkpoints/2024` is someone else's."""
    return [each for each in list_checkpoints(parent) if each.location.name == step_name(each.step)]


def newest_metadata(folders: Iterable[Location]) -> dict[str, Any] | None:
    """Of the newest full state in any of a run's folders that has it whole."""
    states = [state for folder in folders for state in saved_steps(folder / RESUME)]
    for state in sorted(states, key=lambda state: -state.step):
        with contextlib.suppress(DamagedCheckpoint):  # resuming reports it
            return state.metadata
    return None


def _crc32_of_metadata(metadata: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(metadata, sort_keys=True).encode())
