"""A run's JSON Lines logs, such as `metrics.jsonl`. Each has every step once, however often the run is restarted."""

import io
import json
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from horizonlm_base.errors import log
from horizonlm_base.location import Location, disk_errors, sync

METRICS_FILE, SAMPLES_FILE, ROLLOUTS_FILE = "metrics.jsonl", "samples.jsonl", "rollouts.jsonl"
EVAL_SAMPLES_FILE = "eval_samples.jsonl"
TASK_METRICS = "eval_tasks/"
"""The metrics that hold the scores of lm-eval's tasks have this prefix."""


class MetricsFile:
    """An append-only log that continues after `steps_done`, from the copy in `recover_from` if that has one.

    A bucket cannot append, so it gets a local file's new bytes as segments named by offset, and the whole at the end.
    """

    def __init__(
        self, folder: Location, steps_done: int, recover_from: Location | None = None, name: str = METRICS_FILE
    ) -> None:
        self._target, self._segments = folder / name, None if folder.path else folder / Path(name).stem
        self._scratch = tempfile.TemporaryDirectory(prefix="horizonlm-")
        self._path = self._target.path or Path(self._scratch.name, name)
        self._lock = threading.Lock()  # The checkpoint thread flushes too.
        with disk_errors(self._path):
            if recover_from and name in recover_from.children():
                (recover_from / name).download(self._path)
            elif self._segments:
                self._join_segments(self._segments)
            self._size = self._truncate_after(steps_done)
        self._uploaded = 0 if recover_from else self._size
        for segment in self._segments.children() if self._segments else []:
            if self._segments and _offset(segment) >= self._uploaded:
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
            elif (size := self._size) > self._uploaded:
                with self._path.open("rb") as file:
                    file.seek(self._uploaded)
                    (self._segments / f"{self._uploaded:015d}.jsonl").write(file.read(size - self._uploaded))
                self._uploaded = size

    def copy_to(self, folder: Location) -> None:
        (folder / self._target.name).upload(self._path)

    def close(self) -> None:
        self.flush()
        if self._segments:
            self._target.upload(self._path)

    def _join_segments(self, segments: Location) -> None:
        if not segments.children() and (whole := self._target.read()):  # The run was copied from a disk.
            (segments / f"{0:015d}.jsonl").write(whole)
        self._path.write_bytes(_read_segments(segments))

    def _truncate_after(self, step: int) -> int:
        """Drop the lines of later steps, which will be redone, and a half-written line. Return the new size."""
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
    content = _read_segments(folder / Path(name).stem) or (folder / name).read() or b""
    for number, text in enumerate(io.BytesIO(content), 1):
        try:
            line = json.loads(text)
            yield line | {"step": int(line["step"])}
        except (ValueError, KeyError, TypeError):
            if text.strip():
                log.warning(f"Leaving out line {number} of {folder / name}, which is not a whole update's.")


def _read_segments(segments: Location) -> bytes:
    content = bytearray()
    for name in segments.children():  # A segment written after a restart replaces the end of the one before.
        content[_offset(name) :] = (segments / name).read() or b""
    return bytes(content)


def _offset(segment: str) -> int:
    return int(segment.partition(".")[0])


def _step_of(line: bytes) -> int:
    try:
        return int(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return 0  # We did not write this line, so it is kept.
