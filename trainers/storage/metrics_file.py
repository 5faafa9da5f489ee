"""`metrics.jsonl` and the files like it, with each step exactly once however often the run is restarted."""

import io
import json
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from horizonlm_base.errors import log
from trainers.storage.location import Location, disk_errors, sync

METRICS_FILE, SAMPLES_FILE, ROLLOUTS_FILE = "metrics.jsonl", "samples.jsonl", "rollouts.jsonl"
EVAL_SAMPLES_FILE = "eval_samples.jsonl"


class MetricsFile:
    """Lines are appended to a local file. A bucket cannot append, so it gets that file in segments named by their
    byte offset, and whole when the run ends."""

    def __init__(
        self, folder: Location, steps_done: int, recover_from: Location | None = None, name: str = METRICS_FILE
    ) -> None:
        self._target, self._segments = folder / name, None if folder.path else folder / Path(name).stem
        self._scratch = tempfile.TemporaryDirectory(prefix="horizonlm-")
        self._path = self._target.path or Path(self._scratch.name, name)
        self._lock = threading.Lock()  # the checkpoint thread flushes
        with disk_errors(self._path):
            if recover_from and name in recover_from.children():
                (recover_from / name).download(self._path)
            elif self._segments:
                self._join_segments(self._segments)
            self._size = self._cut_after(steps_done)
        self._sent = 0 if recover_from else self._size
        for segment in self._segments.children() if self._segments else []:
            if self._segments and _offset(segment) >= self._sent:
                (self._segments / segment).remove()

    def log(self, *lines: dict[str, Any]) -> None:
        text = "".join(json.dumps(line, allow_nan=False) + "\n" for line in lines).encode()
        with disk_errors(self._path), self._path.open("ab") as file:
            file.write(text)
        self._size += len(text)

    def flush(self) -> None:
        """Make every line so far durable."""
        with self._lock, disk_errors(self._path):
            if not self._segments:
                sync(self._path)
            elif (size := self._size) > self._sent:
                with self._path.open("rb") as file:
                    file.seek(self._sent)
                    (self._segments / f"{self._sent:015d}.jsonl").write(file.read(size - self._sent))
                self._sent = size

    def copy_to(self, folder: Location) -> None:
        (folder / self._target.name).upload(self._path)

    def close(self) -> None:
        self.flush()
        if self._segments:
            self._target.upload(self._path)

    def _join_segments(self, segments: Location) -> None:
        if not segments.children() and (whole := self._target.read()):  # a folder copied from a disk
            (segments / f"{0:015d}.jsonl").write(whole)
        self._path.write_bytes(read_segments(segments))

    def _cut_after(self, step: int) -> int:
        """Drop the lines of updates that will be done again, and a torn last line. Gives the size that is left."""
        size = 0
        with self._path.open("a+b") as file:
            file.seek(0)
            for line in file:
                if not line.endswith(b"\n") or _step_of(line) > step:
                    break
                size += len(line)
            file.truncate(size)
        return size


def read_metrics(folder: Location, name: str = METRICS_FILE) -> Iterator[dict[str, Any]]:
    content = read_segments(folder / Path(name).stem) or (folder / name).read() or b""
    for number, text in enumerate(io.BytesIO(content), 1):
        try:
            line = json.loads(text)
            yield line | {"step": int(line["step"])}
        except (ValueError, KeyError, TypeError):
            if text.strip():
                log.warning(f"Leaving out line {number} of {folder / name}, which is not a whole update's.")


def read_segments(segments: Location) -> bytes:
    content = bytearray()
    for name in segments.children():  # one written after a restart replaces the end of the one before
        content[_offset(name) :] = (segments / name).read() or b""
    return bytes(content)


def _offset(segment: str) -> int:
    return int(segment.partition(".")[0])


def _step_of(line: bytes) -> int:
    try:
        return int(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return 0  # not a line of ours, so not ours to remove
