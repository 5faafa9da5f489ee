"""One saved step: `state/` (Orbax), `tokenizer/`, and `metadata.json`.

`metadata.json` is the commit marker. It is written last and at once, and lists every other file's size and CRC-32,
and its own.
"""

import contextlib
import functools
import json
import time
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from horizonlm_base.errors import UserError
from trainers.storage.checkpoints.arrays import CHUNK_FILE, OrbaxArrays
from trainers.storage.location import NOTHING_LOST, Location, disk_errors, sync_tree
from trainers.storage.scratch import Scratch

FORMAT_VERSION = 1
METADATA = "metadata.json"
NUMBERED, RESUME = "checkpoints", "resume"
COMMIT = "commit of initialization"
"""The fingerprint of a model that came from the Hub."""
Manifest = dict[str, dict[str, int]]
"""Each file's `bytes` and `crc32`."""

_ALL = slice(None)
_FILES_AT_A_TIME = 8


class DamagedCheckpoint(UserError):
    def __init__(self, location: Location, problem: str) -> None:
        self.problem, self.finding = problem, f"{location} is damaged: {problem}."
        super().__init__(f"{self.finding} Choose another step, or restore the folder from a copy.")


class Checkpoint:
    def __init__(self, location: Location) -> None:
        self.location = location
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
        if (content := (self.location / METADATA).read()) is None:
            raise DamagedCheckpoint(self.location, f"its save did not finish, so it has no {METADATA}")
        try:
            metadata = json.loads(content)
        except ValueError as error:
            raise DamagedCheckpoint(self.location, f"its {METADATA} is not valid JSON") from error
        if not isinstance(metadata, dict) or not {"config", "step"} <= metadata.keys():
            raise DamagedCheckpoint(self.location, f"its {METADATA} lacks `config` or `step`")
        if metadata.get("format_version", 0) > FORMAT_VERSION:
            raise UserError(
                f"{self.location} has format version {metadata['format_version']}, and this HorizonLM reads up to "
                f"{FORMAT_VERSION}. Upgrade HorizonLM."
            )
        if "crc32" in metadata and metadata.pop("crc32") != _crc32_of_metadata(metadata):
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
        self._fetch_files(self._names[share])

    def arrays(self, item: str) -> OrbaxArrays:
        """Where each chunk is a file, only those that are read are fetched."""
        if "files" not in self.metadata or not any(map(CHUNK_FILE.fullmatch, self._names)):
            return OrbaxArrays(self.fetch("state"), item)
        self._fetch_files([name for name in self._names if not CHUNK_FILE.fullmatch(name)])
        return OrbaxArrays(self._local / "state", item, self._fetch_files)

    def store(self, written: Path, names: Iterable[str]) -> Manifest:
        """Take files from the local folder `written`, which may be the checkpoint's own."""

        def store_file(name: str) -> tuple[str, dict[str, int]]:
            if written != self.location.path:
                (self.location / name).upload(written / name)
            return name, {"bytes": (written / name).stat().st_size, "crc32": _crc32(written / name)}

        if written == self.location.path:
            sync_tree(written)
        with ThreadPoolExecutor(_FILES_AT_A_TIME) as threads:
            return dict(threads.map(store_file, names))

    def commit(self, files: Manifest, metadata: dict[str, Any]) -> None:
        stored = self.location.files()
        if lost := [name for name, expected in files.items() if stored.get(name) != expected["bytes"]]:
            raise UserError(f"{self.location} does not hold {lost[0]} as it was written. Check it. {NOTHING_LOST}")
        content = metadata | {"format_version": FORMAT_VERSION, "files": files}
        text = json.dumps(content | {"crc32": _crc32_of_metadata(content)}, indent=2, ensure_ascii=False)
        (self.location / METADATA).write(text.encode(errors="backslashreplace"))  # as JSON writes a lone surrogate

    def release(self) -> None:
        """Delete what was downloaded from a bucket. Its arrays can no longer be read."""
        if scratch := self.__dict__.pop("_scratch", None):
            scratch.remove()
            self._fetched.clear()

    def copy_to(self, target: "Checkpoint") -> None:
        target.remove()
        for name in sorted(self.location.files(), key=lambda name: name == METADATA):
            (self.location / name).copy_to(target.location / name)

    def remove(self) -> None:
        (self.location / METADATA).remove()  # first, so that a half-deleted checkpoint does not count as complete
        self.location.remove()

    def _fetch_files(self, names: Iterable[str]) -> None:
        if missing := [name for name in names if name not in self._fetched]:
            local, present = self._local, self._present
            with ThreadPoolExecutor(_FILES_AT_A_TIME) as threads:
                self._fetched.update(
                    threads.map(lambda name: self._fetch_file(name, local, present.get(name)), missing)
                )

    def _fetch_file(self, name: str, local: Path, size: int | None) -> str:
        if size is None:
            raise DamagedCheckpoint(self.location, f"{name} is missing")
        expected = self.metadata.get("files", {}).get(name)
        if expected and size != expected["bytes"]:
            raise DamagedCheckpoint(self.location, f"{name} has {size} bytes, not {expected['bytes']}")
        if not self.location.path:
            (self.location / name).download(local / name)
        if expected and _crc32(local / name) != expected["crc32"]:
            raise DamagedCheckpoint(self.location, f"{name} does not match its checksum")
        return name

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


def newest_metadata(folders: Iterable[Location]) -> dict[str, Any] | None:
    """Of the newest full state in any of a run's folders that has it whole."""
    states = [state for folder in folders for state in list_checkpoints(folder / RESUME)]
    for state in sorted(states, key=lambda state: -state.step):
        with contextlib.suppress(DamagedCheckpoint):  # resuming reports it
            return state.metadata
    return None


def _crc32_of_metadata(metadata: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(metadata, sort_keys=True).encode())


def _crc32(file: Path) -> int:
    checksum = 0
    with disk_errors(file), file.open("rb") as stream:
        while block := stream.read(2**24):
            checksum = zlib.crc32(block, checksum)
    return checksum
