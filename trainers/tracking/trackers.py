"""Who gets a run's metrics beside `metrics.jsonl`."""

import contextlib
import json
import tempfile
import textwrap
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol, TextIO

from horizonlm_base.errors import first_line, log
from trainers.storage.location import Location, disk_errors, locate

Samples = Sequence[dict[str, Any]]
"""Each has a `prompt`, its `completion`, whether that `stopped`, and the `expected` one or `None`."""


class Tracker(Protocol):
    def log(self, metrics: dict[str, Any]) -> None: ...

    def log_samples(self, step: int, samples: Samples) -> None:
        """Called before that step's metrics are logged."""

    def flush(self) -> None:
        """Called with each save, from its thread."""

    def close(self, failed: bool) -> None: ...


class Expendable:
    """A tracker whose failure costs one warning. `metrics.jsonl` has all that it misses."""

    def __init__(self, name: str, start: Callable[[], Tracker]) -> None:
        self._name, self._has_failed = name, False
        self.tracker: Tracker | None = self._attempt(start)

    def log(self, metrics: dict[str, Any]) -> None:
        if tracker := self.tracker:
            self._attempt(lambda: tracker.log(metrics))

    def log_samples(self, step: int, samples: Samples) -> None:
        if tracker := self.tracker:
            self._attempt(lambda: tracker.log_samples(step, samples))

    def flush(self) -> None:
        if self.tracker:
            self._attempt(self.tracker.flush)

    def close(self, failed: bool) -> None:
        if tracker := self.tracker:
            self._attempt(lambda: tracker.close(failed))

    def _attempt(self, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except Exception as error:  # each client has its own exceptions
            if not self._has_failed:
                log.warning(f"{self._name} has failed, and the run goes on: {first_line(error)}")
            self._has_failed = True
            return None


class JsonLines:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def log(self, metrics: dict[str, Any]) -> None:
        with contextlib.suppress(BrokenPipeError):  # Ctrl-C has ended the reader, and the run has yet to save
            print(json.dumps(metrics), file=self._stream, flush=True)

    def log_samples(self, step: int, samples: Samples) -> None:
        """The stream has only metrics."""

    def flush(self) -> None:
        """Each line is flushed as it is printed."""

    def close(self, failed: bool) -> None:
        """The stream is the caller's."""


class TensorBoard:
    """A bucket cannot append, so there the events are written to a local file that each save uploads."""

    def __init__(self, folder: Location, steps_done: int) -> None:
        from tensorboardX import SummaryWriter

        self._folder, self._scratch = folder, tempfile.TemporaryDirectory(prefix="horizonlm-")
        suffix = f".{time.time_ns()}"  # the file is named by the second, and would replace another of that second
        with disk_errors(folder):
            # TensorBoard hides what an earlier process logged from `purge_step` on.
            self._writer = SummaryWriter(
                str(folder.path or self._scratch.name), purge_step=steps_done + 1, filename_suffix=suffix
            )

    def log(self, metrics: dict[str, Any]) -> None:
        for name, value in metrics.items():
            if name != "step" and isinstance(value, int | float):
                self._writer.add_scalar(name, value, metrics["step"])

    def log_samples(self, step: int, samples: Samples) -> None:
        for number, sample in enumerate(samples, 1):
            parts = (name for name in ("prompt", "completion", "expected") if sample[name] is not None)
            # TensorBoard renders Markdown, and leaves an indented block as it is.
            text = "\n\n".join(f"**{name}**\n\n{textwrap.indent(sample[name], '    ')}" for name in parts)
            self._writer.add_text(f"samples/{number}", text, step)

    def flush(self) -> None:
        self._writer.flush()
        self._upload()

    def close(self, failed: bool) -> None:
        self._writer.close()
        self._upload()
        self._scratch.cleanup()

    def _upload(self) -> None:
        for name in locate(self._scratch.name).files():
            (self._folder / name).write(Path(self._scratch.name, name).read_bytes())
