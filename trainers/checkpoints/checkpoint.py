"""One saved step: `state/` (Orbax), `tokenizer/`, and `metadata.json`.

`metadata.json` is the commit marker. It is written last and at once, and lists every other file's size and CRC-32.
"""

import functools
import json
import tempfile
import time
import zlib
from pathlib import Path
from typing import Any

from configs.errors import UserError
from trainers.checkpoints.arrays import OrbaxArrays
from trainers.storage.location import Location, disk_errors, locate, sync_tree

FORMAT_VERSION = 1
METADATA = "metadata.json"
NUMBERED, RESUME = "checkpoints", "resume"
COMMIT = "commit of initialization"
"""The fingerprint of a model that came from the Hub."""


class DamagedCheckpoint(UserError):
    def __init__(self, location: Location, problem: str) -> None:
        self.finding = f"{location} is damaged: {problem}."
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
        return metadata

    def fetch(self, part: str) -> Path:
        """The subfolder `part` on a local disk, checked against the marker. From a bucket it is downloaded."""
        source, local = self.location / part, (self.location.path or Path(self._scratch.name)) / part
        if part in self._fetched:
            return local
        present = source.files()
        if not source.path:
            for name in present:
                (source / name).download(local / name)
        for path, expected in self.metadata.get("files", {}).items():
            if (name := path.removeprefix(f"{part}/")) == path:
                continue
            if name not in present:
                raise DamagedCheckpoint(self.location, f"{path} is missing")
            if present[name] != expected["bytes"]:
                raise DamagedCheckpoint(self.location, f"{path} has {present[name]} bytes, not {expected['bytes']}")
            if _crc32(local / name) != expected["crc32"]:
                raise DamagedCheckpoint(self.location, f"{path} does not match its checksum")
        self._fetched.add(part)
        return local

    def verify(self) -> None:
        if self.metadata["step"] != self.step:
            raise DamagedCheckpoint(self.location, f"it holds step {self.metadata['step']}")
        self.fetch("state")
        self.fetch("tokenizer")

    def arrays(self, item: str) -> OrbaxArrays:
        return OrbaxArrays(self.fetch("state"), item)

    def commit(self, written: Path, metadata: dict[str, Any]) -> None:
        """Complete the checkpoint from the local folder `written`, which is its own unless it lies in a bucket."""
        files = {}
        for name, size in locate(written).files().items():
            files[name] = {"bytes": size, "crc32": _crc32(written / name)}
            if not self.location.path:
                (self.location / name).upload(written / name)
        if self.location.path:
            sync_tree(written)
        content = metadata | {"format_version": FORMAT_VERSION, "files": files}
        (self.location / METADATA).write(json.dumps(content, indent=2, ensure_ascii=False).encode())

    def release(self) -> None:
        """Delete what was downloaded from a bucket. Its arrays can no longer be read."""
        if scratch := self.__dict__.pop("_scratch", None):
            scratch.cleanup()
            self._fetched.clear()

    def copy_to(self, target: "Checkpoint") -> None:
        target.remove()
        for name in sorted(self.location.files(), key=lambda name: name == METADATA):
            (self.location / name).copy_to(target.location / name)

    def remove(self) -> None:
        (self.location / METADATA).remove()  # first, so that a half-deleted checkpoint does not count as complete
        self.location.remove()

    @functools.cached_property
    def _scratch(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="horizonlm-")


def step_name(step: int) -> str:
    return f"{step:012d}"


def superseded(run_folder: Location, name: str) -> Location:
    """Where a result goes that would otherwise be overwritten."""
    return run_folder / "superseded" / f"{time.strftime('%Y%m%d-%H%M%S')}-{name}"


def list_checkpoints(parent: Location) -> list[Checkpoint]:
    """The step folders in `parent`, complete or not, oldest first."""
    found = [Checkpoint(parent / name) for name in parent.children() if name.isdecimal()]
    return sorted(found, key=lambda checkpoint: checkpoint.step)


def _crc32(file: Path) -> int:
    checksum = 0
    with disk_errors(file), file.open("rb") as stream:
        while block := stream.read(2**24):
            checksum = zlib.crc32(block, checksum)
    return checksum
