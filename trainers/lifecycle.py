"""A run from start to end: open the inputs, compile, load, loop, and finish."""

import contextlib
import os
import shlex
import sys
from typing import TextIO

from configs.errors import log
from sharding import distributed, hosts
from sharding.allocator import claim_gpu_memory
from sharding.platforms import Platform
from trainers.checkpoints.retention import require_free_space
from trainers.loop import Loop
from trainers.objective import Objective
from trainers.preference.known_scores import precompute_scores
from trainers.running.evaluation import Evaluator
from trainers.running.feed import feed
from trainers.running.finishing import export_final, write_report
from trainers.running.guards import StopRequest, Watchdog
from trainers.running.outputs import open_outputs
from trainers.startup.agreement import check_folder_is_shared, check_same_training
from trainers.startup.destinations import FINISHED, Destinations
from trainers.startup.disk_forecast import forecast_disk
from trainers.startup.inputs import Inputs, open_inputs
from trainers.startup.starting_point import find_starting_point
from trainers.startup.summary import print_summary
from trainers.step.compilation import compile_run, enable_compilation_cache
from trainers.step.learner import Learner
from trainers.step.programs import Plan
from trainers.storage.lease import hold_folder
from trainers.storage.location import locate
from trainers.tracking.console import ConsoleProgress
from trainers.tracking.metrics import Meter


def train(objective: Objective, platform: Platform | None = None) -> None:
    claim_gpu_memory()
    config, stdout = objective.config, sys.stdout
    stop = StopRequest(config.trainer.time_limit)
    with (
        contextlib.redirect_stdout(sys.stderr if config.trainer.progress == "json" else stdout),
        distributed.joined(config.distributed),
    ):
        stop_reason = _train(objective, platform, stop, stdout)
    if outcome_file := os.environ.get("HORIZONLM_OUTCOME_FILE"):  # a launcher restarts a run that only stopped
        locate(outcome_file).write(f"stopped: {stop_reason}\n".encode() if stop_reason else b"finished\n")


def _train(objective: Objective, platform: Platform | None, stop: StopRequest, stdout: TextIO) -> str | None:
    """Gives the reason if the run stopped before its end."""
    config, watchdog = objective.config, Watchdog(objective.config.trainer.watchdog_timeout)
    enable_compilation_cache()
    places = Destinations.from_config(config)
    if hosts.from_leader("whether the run has finished", lambda: FINISHED in places.folder.children()):
        log.info(f"This run has finished, and its model is in {places.folder / 'export'}.")
        return None

    with contextlib.ExitStack() as stack:
        with hosts.together("preparing"):
            require_free_space(places.folder, config.trainer.checkpoint)
            inputs = open_inputs(objective, places.folders, watchdog, platform)
            check_lease = stack.enter_context(hold_folder(places.folder)) if hosts.is_leader() else lambda: None
            check_folder_is_shared(places.folder)
            start = find_starting_point(config, inputs, places.folders)
            check_same_training(start.description, start.progress.step)
            earlier = Plan(**start.resumed.metadata["plan"]) if start.resumed else None
            log.info("Compiling the update.")
            programs, backend = compile_run(objective, start.layout, inputs.demand, earlier)
            start.description["plan"] = programs.plan._asdict()
            outputs, saver = stack.enter_context(open_outputs(places, inputs, start, check_lease, stdout))
            print_summary(config, inputs, start, programs, backend, outputs)
            if hosts.is_leader():
                forecast_disk(places.folder, inputs, start)
        with watchdog.watching("scoring with the reference"):
            known_scores = precompute_scores(inputs, programs, watchdog.note_progress)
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
        finished = _run(loop, inputs)
        _finish(loop, finished)
    return None if finished else loop.stop_reason


def _run(loop: Loop, inputs: Inputs) -> bool:
    progress, programs, before = loop.progress, loop.learner.programs, {}
    skip = loop.config.data.skip_batches - progress.batches_skipped
    with contextlib.ExitStack() as data:
        updates = data.enter_context(feed(inputs.training, programs, progress.position, skip))
        if not progress.metrics:
            with loop.watchdog.watching("evaluating"):
                before = loop.evaluator.evaluate("before training")
            loop.evaluator.show_samples("before training")
        with loop.stop.listening(), loop.console:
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
