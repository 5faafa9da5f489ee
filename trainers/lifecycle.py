"""A run from start to end: open the inputs, compile, load, loop, and finish."""

import contextlib
import functools
import shlex
import sys
from collections.abc import Callable
from typing import Any, TextIO

from configs.errors import log
from sharding import distributed, hosts
from sharding.allocator import claim_gpu_memory
from sharding.platforms import Platform
from trainers.checkpoints.checkpoint import newest_metadata
from trainers.checkpoints.retention import require_free_space
from trainers.loop import Loop
from trainers.objective import Objective
from trainers.preference.known_scores import precompute_scores
from trainers.running.evaluation import Evaluator
from trainers.running.feed import feed
from trainers.running.finishing import export_final, write_report
from trainers.running.outputs import open_outputs
from trainers.running.stopping import StopRequest, write_outcome
from trainers.running.watchdog import Watchdog
from trainers.startup.agreement import check_folder_is_shared, check_same_training
from trainers.startup.destinations import Destinations
from trainers.startup.disk_forecast import forecast_disk
from trainers.startup.finished import has_finished
from trainers.startup.inputs import Inputs, open_inputs
from trainers.startup.starting_point import find_starting_point
from trainers.startup.summary import print_summary
from trainers.step.compilation import compile_run, enable_compilation_cache
from trainers.step.learner import Learner
from trainers.step.programs import Plan
from trainers.storage.lease import hold_folder
from trainers.tracking.console import ConsoleProgress
from trainers.tracking.metrics import Meter


class _Stopped(hosts.SharedError):
    """By a signal, before any update of this process."""


def train(objective: Objective, platform: Platform | None = None) -> None:
    claim_gpu_memory()
    config, stdout = objective.config, sys.stdout
    stop = StopRequest(config.trainer.time_limit)
    with (
        contextlib.redirect_stdout(sys.stderr if config.trainer.progress == "json" else stdout),
        stop.listening(),
        contextlib.ExitStack() as stack,
        contextlib.ExitStack() as start_up,
    ):
        start_up.enter_context(stop.abandoning())
        stack.enter_context(distributed.joined(config.distributed))
        try:
            stop_reason = _train(objective, platform, stop, stdout, start_up.close)
        except _Stopped as stopped:
            log.info(f"Stopped by {(stop_reason := str(stopped))} during start-up. The same command goes on.")
        write_outcome(stop_reason)


def _train(
    objective: Objective, platform: Platform | None, stop: StopRequest, stdout: TextIO, end_start_up: Callable[[], None]
) -> str | None:
    """Gives the reason if the run stopped before its end."""
    config, watchdog = objective.config, Watchdog(objective.config.trainer.watchdog_timeout)
    enable_compilation_cache()
    places = Destinations.from_config(config)

    def stop_if_asked() -> None:
        watchdog.note_progress()
        if signal := next(filter(None, hosts.exchange("stopping", stop.signal)), None):
            raise _Stopped(signal)

    def open_as(earlier: dict[str, Any] | None) -> Inputs:
        return open_inputs(objective, places.folders, watchdog, platform, earlier)

    stop_if_asked()
    finished_before = functools.partial(has_finished, places.folder, config, lambda run: open_as(run).describe())
    if hosts.from_leader("whether the run has finished", finished_before):
        return None

    with contextlib.ExitStack() as stack:
        with hosts.together("preparing"):
            require_free_space(places.folder, config.trainer.checkpoint)
            inputs = open_as(newest_metadata(places.folders))
            check_lease = stack.enter_context(hold_folder(places.folder)) if hosts.is_leader() else lambda: None
            check_folder_is_shared(places.folder)
            start = find_starting_point(config, inputs, places.folders)
            check_same_training(start.description, start.progress.step)
            earlier = Plan(**start.resumed.metadata["plan"]) if start.resumed else None
            stop_if_asked()
            log.info("Compiling the update.")
            programs, backend = compile_run(objective, start.layout, inputs.demand, earlier)
            start.description["plan"] = programs.plan._asdict()
            stop_if_asked()
            outputs, saver = stack.enter_context(open_outputs(places, inputs, start, check_lease, stdout))
            print_summary(config, inputs, start, programs, backend, outputs)
            if hosts.is_leader():
                forecast_disk(places.folder, inputs, start)
        with watchdog.watching("scoring with the reference"):
            known_scores = precompute_scores(inputs, programs, stop_if_asked)
        learner = Learner(programs, start.load(inputs), watchdog.note_progress, known_scores)
        for checkpoint in filter(None, (start.resumed, inputs.origin.checkpoint if inputs.origin else None)):
            checkpoint.release()
        loop = Loop(
            config=config,
            progress=start.progress,
            learner=learner,
            schedules=start.schedules,
            evaluator=Evaluator(objective, inputs, learner),
            meter=Meter(objective, start.layout, start.progress),
            console=ConsoleProgress(start.progress.step, start.total_steps, config.trainer),
            outputs=outputs,
            saver=saver,
            watchdog=watchdog,
            stop=stop,
        )
        finished = _run(loop, inputs, stop_if_asked, end_start_up)
        with stop.abandoning():
            _finish(loop, finished)
    return None if finished else loop.stop_reason


def _run(loop: Loop, inputs: Inputs, stop_if_asked: Callable[[], None], end_start_up: Callable[[], None]) -> bool:
    progress, programs, before = loop.progress, loop.learner.programs, {}
    skip = loop.config.data.skip_batches - progress.batches_skipped
    with contextlib.ExitStack() as data:
        updates = data.enter_context(feed(inputs.training, programs, progress.position, skip))
        if not progress.metrics:
            with loop.watchdog.watching("evaluating"):
                before = loop.evaluator.evaluate("before training", stop_if_asked)
            loop.evaluator.show_samples("before training")
        end_start_up()
        with loop.stop.training(), loop.console:
            finished = loop.run(updates, {f"initial_{name}": value for name, value in before.items()})
        with loop.watchdog.watching("closing the data"):
            data.close()
    return finished


def _finish(loop: Loop, finished: bool) -> None:
    step, folder = loop.progress.step, loop.outputs.places.folder
    for notice, count in loop.progress.notices.items():
        log.info(f"In all, {count:,} {notice}.")
    if finished:
        loop.evaluator.show_samples("after training")
    with loop.watchdog.watching("waiting for the other hosts"):
        distributed.leave()
    if not hosts.is_leader():
        return
    loop.outputs.finish_copies(wait_for_uploads=finished)
    loop.saver.prune(step)
    if finished and loop.config.trainer.report:
        write_report(loop.outputs)
    if not finished:
        log.info(f"Stopped by {loop.stop_reason} after update {step}. The same command goes on from there.")
    elif loop.config.trainer.export_final:
        export_final(loop.outputs, step)
    else:
        command = shlex.join(["python", "-m", "tools.export", str(folder), "--out", str(folder / "export")])
        log.info(f"Finished after update {step}. To get a Hugging Face model: {command}")
