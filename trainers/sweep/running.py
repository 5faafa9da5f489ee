"""Training a sweep's runs in turn. Each has a process of its own, so it starts with all of the memory."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from horizonlm_base.errors import UserError, log
from configs.loading import public_config
from trainers.inspection.report.runs import claim_report, read_run
from trainers.storage.checkpoints.checkpoint import newest_metadata
from trainers.storage.checkpoints.ranking import best_first, ranked_scores
from trainers.storage.guard import begins_with, claim
from trainers.storage.input_places import inputs_of_config
from trainers.storage.metrics_file import METRICS_FILE
from trainers.sweep.planning import Sweep, SweptRun
from trainers.training.destinations import REPORT
from trainers.training.stopping import StopRequest, handling_signals, write_outcome

SWEPT = "swept.json"
"""In a run's folder: the config under which a sweep saw it finish."""
_POLL_SECONDS = 0.1
_STOPPING_STATUSES = {130: "Ctrl-C", -signal.SIGINT: "Ctrl-C", -signal.SIGTERM: "SIGTERM", -signal.SIGHUP: "SIGHUP"}
_COMPARED = ("loss", "eval_loss", "reward", "eval_reward")


def run_sweep(sweep: Sweep) -> None:
    if METRICS_FILE in sweep.folder.children():
        raise UserError(f"{sweep.folder} holds a single run. Give the sweep another name, with name=… recipe=….")
    inputs = {each for run in sweep.runs for each in inputs_of_config(run.config.to_dict())}
    claim_report(sweep.folder / REPORT, "trainer.run_dir", inputs)
    for run in sweep.runs:
        claim(run.folder / SWEPT, "trainer.run_dir", [], begins_with(rb'\{".*"trainer": '))
    trainer = sweep.runs[0].config.trainer
    with contextlib.redirect_stdout(sys.stderr if trainer.progress == "json" else sys.stdout):
        runner = _Runner(sweep, trainer.time_limit)
        runner.train_all()
        if runner.stopped_by:
            done = f"{len(runner.finished)} of {len(sweep.runs)} runs"
            log.info(f"The sweep was stopped by {runner.stopped_by} after {done}. The same command goes on.")
        elif runner.finished:
            _compare(sweep, runner.finished)
    if runner.stopped_by or not runner.failures:
        write_outcome(runner.stopped_by)
    if runner.failures:
        raise UserError(
            f"{len(runner.failures)} of {len(sweep.runs)} runs failed, and the same command tries them again:\n"
            + "\n".join(runner.failures)
        )


class _Runner:
    def __init__(self, sweep: Sweep, time_limit: float | None) -> None:
        self._sweep, self._stop = sweep, StopRequest(time_limit)
        self._deadline = None if time_limit is None else time.monotonic() + time_limit
        self.finished: list[SweptRun] = []
        self.failures: list[str] = []
        self.stopped_by: str | None = None

    def train_all(self) -> None:
        with self._stop.listening(), handling_signals([signal.SIGINT], self._note_ctrl_c):
            for number, run in enumerate(self._sweep.runs, start=1):
                title = f"Run {number} of {len(self._sweep.runs)}, {run.config.name}"
                if (run.folder / SWEPT).read() == _record(run):
                    log.info(f"{title}, has finished before.")
                    self.finished.append(run)
                    continue
                self.stopped_by = self.stopped_by or self._stop.reason
                if not self.stopped_by:
                    log.info(f"\n{title}: {run.values}")
                    self._train(run)

    def _note_ctrl_c(self, *_: object) -> None:
        self._stop.signal = "Ctrl-C"

    def _train(self, run: SweptRun) -> None:
        (run.folder / SWEPT).remove()
        status, outcome = self._in_own_process(run)
        if status == 0 and outcome == "finished":
            (run.folder / SWEPT).write(_record(run))
            self.finished.append(run)
        elif status == 0 and outcome.startswith("stopped: "):
            self.stopped_by = self._stop.signal or outcome.removeprefix("stopped: ")
        elif status in _STOPPING_STATUSES:
            self.stopped_by = self._stop.signal or _STOPPING_STATUSES[status]
        else:
            ending = f"exit status {status}" if status >= 0 else f"killed by signal {-status}"
            alone = shlex.join(["python", "-m", "trainers.run", *run.arguments])
            log.warning(f"{run.config.name} has failed. To try it alone: {alone}")
            self.failures.append(f"  {run.config.name} ({ending})")

    def _in_own_process(self, run: SweptRun) -> tuple[int, str]:
        """Its exit status, and what it wrote to its outcome file."""
        # Under `horizonlm train` the working folder is not on the path, and may hold another `trainers`.
        flags = [] if {"", os.getcwd()} & set(sys.path) else ["-P"]
        command = [sys.executable, *flags, "-m", "trainers.run", *run.arguments]
        if self._deadline is not None:
            command.append(f"trainer.time_limit={max(self._deadline - time.monotonic(), 1):.0f}")
        with tempfile.TemporaryDirectory(prefix="horizonlm-") as scratch:
            outcome = Path(scratch, "outcome")
            environment = {"WANDB_RUN_GROUP": self._sweep.name, **os.environ, "HORIZONLM_OUTCOME_FILE": str(outcome)}
            with subprocess.Popen(command, env=environment) as process:
                while process.poll() is None and not self._stop.signal:
                    time.sleep(_POLL_SECONDS)
                # Not SIGINT: a terminal has sent the run one already, and at a second it would exit without saving.
                process.terminate()
            return process.returncode, outcome.read_text().strip() if outcome.exists() else ""


def _record(run: SweptRun) -> bytes:
    config = public_config(run.config)
    del config["trainer"]["time_limit"]
    return json.dumps(config, sort_keys=True).encode()


def _compare(sweep: Sweep, finished: Sequence[SweptRun]) -> None:
    from trainers.inspection.report.page import render_report  # with it comes matplotlib

    runs = [read_run(run.folder) for run in finished]
    (file := sweep.folder / REPORT).write(render_report(runs).encode())
    width = max(len(run.name) for run in runs)
    log.info("")
    for run, swept in zip(runs, finished, strict=True):
        best = _best_step(swept)
        curves = {name: dict(zip(*run.curves[name], strict=True)) for name in _COMPARED if name in run.curves}
        values = (f"{name} {by_step.get(best, by_step[max(by_step)]):.4g}" for name, by_step in curves.items())
        log.info("  ".join([run.name.ljust(width), *values, *[f"at its best step, {best}"] * bool(best)]))
    log.info(f"The report of {len(runs)} of the sweep's {len(sweep.runs)} runs is in {file}.")


def _best_step(run: SweptRun) -> int | None:
    """That of a run with `keep_best`, which it stands for."""
    keys = run.config.trainer.checkpoint
    scores = ranked_scores(newest_metadata([run.folder]) or {}, keys.ranked_metric)
    return best_first(scores, keys)[0] if scores and keys.keep_best else None
