"""Suite `faults`: SIGKILL a tiny run at seeded random moments, run it again, and compare it with the unbroken run."""

import argparse
import multiprocessing
import os
import random
import shutil
import sys
import time
from pathlib import Path
from typing import Any

from horizonlm_base.errors import UserError, log
from horizonlm_base.location import locate
import trainers.run
from horizonlm_store.checkpoints.checkpoint import NUMBERED, RESUME, Checkpoint, list_checkpoints
from tools.benchmarks.synthetic import read_metrics, tiny_run_arguments

_STEPS = 24
_SETTINGS = (
    "data.dataset.split=train[:20]",  # The run then crosses the ends of epochs.
    f"trainer.max_steps={_STEPS}",
    "trainer.checkpoint.interval=6",
    "trainer.checkpoint.resume_interval=4",
    "trainer.checkpoint.keep_last=2",
)


def _train(arguments: list[str], log_file: Path) -> None:
    with log_file.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    sys.exit(trainers.run.main(arguments))


class _Trial:
    def __init__(self, arguments: list[str], scratch: Path) -> None:
        self.folder, self._log = scratch / "run", scratch / "run.log"
        self._arguments = [*arguments, *_SETTINGS, f"trainer.run_dir={self.folder}"]
        # Each run is forked from a server that has done the imports, which take longer than the run itself.
        self._processes = multiprocessing.get_context("forkserver")
        self._processes.set_forkserver_preload(
            [__name__, "trainers.runner.lifecycle", "transformers.models.auto.tokenization_auto"]
        )

    def run(self, fresh: bool, kill_after: float | None = None) -> float | None:
        """Return the seconds from the run's first update to its end, or `None` if it was killed."""
        if fresh:
            shutil.rmtree(self.folder, ignore_errors=True)
        process = self._processes.Process(target=_train, args=(self._arguments, self._log))
        process.start()
        metrics = self.folder / "metrics.jsonl"
        while process.is_alive() and not (metrics.exists() and metrics.stat().st_size):
            time.sleep(0.002)
        start = time.monotonic()
        process.join(kill_after)
        process.kill()
        process.join()
        if process.exitcode and not (kill_after is not None and process.exitcode < 0):
            raise UserError(f"The tiny run failed:\n{self._log.read_text()[-2000:]}")
        return None if process.exitcode else time.monotonic() - start

    def was_saving(self) -> bool:
        folders = (locate(self.folder) / kind for kind in (NUMBERED, RESUME))
        return not all(checkpoint.is_committed() for folder in folders for checkpoint in list_checkpoints(folder))

    def outcome(self) -> tuple:
        """Return every step's loss, and the bytes of the final weights and optimizer state."""
        arrays: dict[tuple, bytes] = {}
        for kind, item in ((NUMBERED, "params"), (RESUME, "params"), (RESUME, "optimizer")):
            stored = Checkpoint.at_step(locate(self.folder) / kind, _STEPS).arrays(item)
            arrays |= {(kind, item, path): stored.read(path, ()).tobytes() for path in stored.types}
        return [(line["step"], line["loss"]) for line in read_metrics(self.folder)], arrays


def run(options: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    # A killed run cannot remove its temporary files, so they go where ours are.
    os.environ.update(
        JAX_COMPILATION_CACHE_DIR=str(scratch / "xla"),
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
        TMPDIR=str(scratch),
    )
    trial, rng = _Trial(tiny_run_arguments(scratch), scratch), random.Random(0)
    span = trial.run(fresh=True) or 0.0
    expected, kills, in_a_save, identical = trial.outcome(), 0, 0, 0
    while kills < options.kills:
        moment = rng.uniform(0, span)
        if trial.run(fresh=True, kill_after=moment) is not None:
            continue  # The run finished before the kill.
        was_saving = trial.was_saving()
        trial.run(fresh=False)
        is_identical = trial.outcome() == expected
        kills, in_a_save, identical = kills + 1, in_a_save + was_saving, identical + is_identical
        verdict = "identical" if is_identical else "DIFFERENT"
        log.info(f"Kill {kills} after {moment:.2f} s{', in a save' * was_saving}: {verdict}")
    log.info(f"{identical} of {kills} killed runs ended bit-identical; {in_a_save} were killed in a save.")
    failure = None if identical == kills else "Some killed runs did not end as the unbroken one did."
    return {"kills": kills, "in_a_save": in_a_save, "identical": identical, "failure": failure}
