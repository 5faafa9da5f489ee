"""The trackers that get a run's metrics besides `metrics.jsonl`: standard output, TensorBoard and wandb."""

import contextlib
import json
import os
import tempfile
import textwrap
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from horizonlm_base.errors import first_line, log
from horizonlm_base.location import Location, disk_errors, locate
from configs.schema import RunConfig
from configs.stored_run import public_config

Samples = Sequence[dict[str, Any]]
"""Each sample has a `prompt`, its `completion`, whether that `stopped`, and the `expected` one or `None`."""
_SECONDS_TO_FINISH = 120  # By default, wandb's client waits out any outage.


class Tracker:
    summary: Mapping[str, str] = {}
    """These lines, by their label, are added to the start-up summary."""

    def log(self, metrics: dict[str, Any]) -> None:
        """It is called with one update's metrics, which include its `step`."""

    def log_samples(self, step: int, samples: Samples) -> None:
        """It is called before that step's metrics are logged."""

    def flush(self) -> None:
        """It is called at each save, from the saver's thread."""

    def close(self, failed: bool) -> None:
        """It is called once, when the run ends or fails."""


class BestEffort(Tracker):
    """This wrapper turns a tracker's failures into one warning. `metrics.jsonl` has all that the tracker misses."""

    def __init__(self, name: str, start: Callable[[], Tracker]) -> None:
        self._name, self._has_failed = name, False
        self._tracker: Tracker = self._attempt(start) or Tracker()
        self.summary = self._tracker.summary

    def log(self, metrics: dict[str, Any]) -> None:
        self._attempt(self._tracker.log, metrics)

    def log_samples(self, step: int, samples: Samples) -> None:
        self._attempt(self._tracker.log_samples, step, samples)

    def flush(self) -> None:
        self._attempt(self._tracker.flush)

    def close(self, failed: bool) -> None:
        self._attempt(self._tracker.close, failed)

    def _attempt(self, call: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return call(*arguments)
        except Exception as error:  # Each client has its own exceptions.
            if not self._has_failed:
                log.warning(f"{self._name} has failed, and the run goes on: {first_line(error)}")
            self._has_failed = True
            return None


class JsonLines(Tracker):
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def log(self, metrics: dict[str, Any]) -> None:
        with contextlib.suppress(BrokenPipeError):  # Ctrl-C may end the reader before the run has saved.
            print(json.dumps(metrics), file=self._stream, flush=True)


class TensorBoard(Tracker):
    """A bucket cannot append, so there the events are written to a local file that each save uploads."""

    def __init__(self, folder: Location, steps_done: int) -> None:
        from tensorboardX import SummaryWriter

        self._folder, self._scratch = folder, tempfile.TemporaryDirectory(prefix="horizonlm-")
        suffix = f".{time.time_ns()}"  # Otherwise two starts within one second would write the same file.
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


class Wandb(Tracker):
    def __init__(self, config: RunConfig, run_id: str, folder: Path | None) -> None:
        import wandb

        stored = public_config(config)
        settings = wandb.Settings(
            silent=True, console="off", disable_git=True, x_disable_meta=True, finish_timeout=_SECONDS_TO_FINISH
        )

        def start(mode: Any) -> Any:
            return wandb.init(
                project=config.trainer.wandb.project,
                name=config.name,
                notes=stored["notes"],
                config=stored,
                id=run_id,
                resume="allow" if mode == "online" else None,
                mode=mode,
                dir=folder,
                allow_val_change=True,
                settings=settings,
            )

        configured = wandb.setup(settings).settings.mode  # `wandb offline` writes it to a file.
        mode = os.environ.get("WANDB_MODE") or configured
        if mode == "online" and not wandb.login(prompt=False, verify=False):
            log.warning("There is no wandb login, so wandb logs offline. Run `wandb login`, then `wandb sync`.")
            mode = "offline"
        try:
            self._run = start(mode)
        except wandb.Error as error:
            if mode != "online":
                raise
            log.warning(f"wandb logs offline, for `wandb sync` later, since it cannot start: {first_line(error)}")
            # wandb's service still holds the failed run's id. A parent process's service cannot be ended, only left.
            wandb.teardown()
            os.environ.pop("WANDB_SERVICE", None)
            self._run = start(mode := "offline")
        self._first_new_step = self._run.step
        self.summary = {"wandb": self._run.url if mode == "online" else f"{mode}, in {Path(self._run.dir).parent}"}

    def log(self, metrics: dict[str, Any]) -> None:
        # After a restart wandb already has the first few steps, and would warn about each.
        if metrics["step"] >= self._first_new_step:
            self._run.log(metrics, step=metrics["step"], commit=True)

    def log_samples(self, step: int, samples: Samples) -> None:
        import wandb

        if step >= self._first_new_step:
            names = [name for name in samples[0] if name != "images"]
            table = wandb.Table(["step", *names], [[step, *map(sample.get, names)] for sample in samples])
            self._run.log({"samples": table}, step=step, commit=False)

    def close(self, failed: bool) -> None:
        import wandb

        try:
            self._run.finish(exit_code=int(failed))
        except Exception:
            wandb.teardown()  # Otherwise the client tries its dead service again at exit, with a traceback.
            raise
