"""A run from start to end: open the inputs, compile, load, loop, and finish."""

import contextlib
import dataclasses
import functools
import gc
import shlex
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TextIO

from horizonlm_base.errors import UserError, log, logging_to_terminal
from horizonlm_base.interactive import is_interactive
from horizonlm_base.watchdog import Watchdog
from collators.data_record import DataRecord
from collators.sizing import LargerRow, largest
from configs.loading import config_as_begun
from configs.schema.data import Sizes
from models.architecture import Architecture
from sharding import distributed, hosts
from sharding.allocator import claim_gpu_memory
from sharding.mesh import make_mesh
from sharding.platforms import Platform
from trainers.inputs.companions import open_models
from trainers.inputs.held_out import Evaluator
from trainers.inputs.opening import Inputs, open_inputs
from trainers.inputs.precomputing import precompute
from trainers.inspection.querying import QueriedModel
from trainers.objective import Objective
from trainers.step.compilation import compile_run, enable_compilation_cache, memory_budget
from trainers.step.forward import Plan
from trainers.step.learner import Learner
from trainers.step.policy import Policy, describe_sampling, fit_generator
from trainers.step.programs import Programs
from trainers.step.state import StateLayout
from trainers.storage.checkpoints.checkpoint import NUMBERED, newest_metadata
from trainers.storage.checkpoints.ranking import best_first, scores_of
from trainers.storage.checkpoints.retention import require_free_space
from trainers.storage.finished import FINISHED, has_finished, read_finished
from trainers.storage.lease import hold_folder
from trainers.storage.location import locate
from trainers.storage.metrics_file import EVAL_SAMPLES_FILE
from trainers.tracking.console import ConsoleProgress
from trainers.tracking.metrics import Meter
from trainers.tracking.weight_stats import watched_paths
from trainers.training.agreement import check_folder_is_shared, check_same_training
from trainers.training.callbacks import Callbacks
from trainers.training.destinations import Destinations
from trainers.training.examiner import Examiner
from trainers.training.finishing import export_final, write_report
from trainers.training.loop import Loop
from trainers.training.outputs import open_outputs
from trainers.training.result import Result
from trainers.training.starting_point import find_starting_point
from trainers.training.stopping import StopRequest, write_outcome
from trainers.training.storage_forecast import forecast_storage
from trainers.training.summary import print_summary
from trainers.updates import Bookmark, OfflineUpdates, UpdateSource


class _Stopped(hosts.SharedError):
    """By a signal, before any update of this process."""


@dataclass(frozen=True)
class _Request:
    objective: Objective
    platform: Platform | None
    in_memory: Mapping[str, Any]
    callbacks: Callbacks
    stop: StopRequest
    stdout: TextIO
    larger: Sizes = ()
    """Of a row that the programs had no room for."""


def train(
    objective: Objective, platform: Platform | None, in_memory: Mapping[str, Any], callbacks: Callbacks
) -> Result:
    claim_gpu_memory()
    config = objective.config
    request = _Request(objective, platform, in_memory, callbacks, StopRequest(config.trainer.time_limit), sys.stdout)
    with (
        contextlib.redirect_stdout(sys.stderr if config.trainer.progress == "json" else request.stdout),
        logging_to_terminal() if is_interactive() and not log.hasHandlers() else contextlib.nullcontext(),
        request.stop.listening(),
        contextlib.ExitStack() as stack,
        contextlib.ExitStack() as start_up,
    ):
        start_up.enter_context(request.stop.abandoning())
        stack.enter_context(distributed.joined(config.distributed))
        try:
            result = _train_at_any_size(request, start_up.close)
        except _Stopped as stopped:
            log.info(f"Stopped by {stopped} during start-up. The same command goes on.")
            result = Result(locate(config.trainer.run_dir), str(stopped), None)
        write_outcome(result.stop_reason)
    return result


def _train_at_any_size(request: _Request, end_start_up: Callable[[], None]) -> Result:
    """A row that passes the sizes of the programs has the run save, and go on from there with larger ones."""
    objective, given = request.objective, request.objective.config
    while True:
        try:
            return _train(request, end_start_up)
        except LargerRow as row:
            log.info("A row is larger than any before it, so the run goes on with larger programs.")
            request = dataclasses.replace(request, larger=largest([request.larger, row.sizes]))
        finally:
            objective.config = given
        gc.collect()  # the devices must let go of the old state first


def _open_inputs(request: _Request, places: Destinations, watchdog: Watchdog, earlier: Any) -> Inputs[StateLayout]:
    objective, config, platform = request.objective, request.objective.config, request.platform
    models = open_models(config, objective.companions(), places.folders, earlier)

    def lay_out(architecture: Architecture) -> StateLayout:
        mesh = make_mesh(config.mesh)
        own = platform and platform.on(mesh.devices.flat[0])
        layout = StateLayout.from_config(config, architecture, mesh, models.companions, own)
        watched_paths(config.trainer.weight_stats, layout.params)  # refuses a pattern that matches nothing
        return layout

    parent = models.origin.run_metadata if models.origin and not earlier else None
    record = DataRecord.going_on(earlier) if earlier else DataRecord.following(parent)
    return open_inputs(objective, models, lay_out, watchdog, record, request.in_memory, request.larger)


def _train(request: _Request, end_start_up: Callable[[], None]) -> Result:
    objective, stop = request.objective, request.stop
    watchdog = Watchdog(objective.config.trainer.watchdog_timeout)
    enable_compilation_cache()
    places = Destinations.from_config(objective.config)
    with hosts.together("looking for the run"):
        stored = newest_metadata(places.folders)
        if begun := stored or read_finished(places.folder):
            objective.config = config_as_begun(objective.config, begun, type(objective))
    config = objective.config

    def stop_if_asked() -> None:
        watchdog.note_progress()
        if signal := next(filter(None, hosts.exchange("stopping", stop.signal)), None):
            raise _Stopped(signal)

    open_as = functools.partial(_open_inputs, request, places, watchdog)
    stop_if_asked()
    finished_before = functools.partial(has_finished, places.folder, config, lambda run: open_as(run).describe())
    if hosts.from_leader("whether the run has finished", finished_before):
        return Result(places.folder, None, None)

    with contextlib.ExitStack() as stack:
        with hosts.together("preparing"):
            require_free_space(places.folder, config.trainer.checkpoint)
            inputs = open_as(stored)
            config = inputs.config
            with watchdog.watching("opening the tasks and the sample prompts"):
                examiner = Examiner(objective, inputs)
            record_files = [*objective.record_files(), *[EVAL_SAMPLES_FILE] * bool(examiner.prompts)]
            if hosts.is_leader():
                places.claim(inputs, record_files, has_begun=stored is not None)
            check_lease = stack.enter_context(hold_folder(places.folder)) if hosts.is_leader() else lambda: None
            check_folder_is_shared(places.folder)
            start = find_starting_point(config, inputs, places.folders)
            check_same_training(start.description, start.progress.step)
            earlier = Plan(**start.resumed.metadata["plan"]) if start.resumed else None
            stop_if_asked()
            log.info("Compiling the update.")
            make_programs = functools.partial(
                Programs, start.layout, objective.row_sums, target_extras=objective.target_extras
            )
            programs, backend = compile_run(config, start.layout, make_programs, inputs.demand, earlier)
            start.description["plan"] = programs.plan._asdict()
            answering, budget = objective.answering(), memory_budget(start.layout)
            sampler = fit_generator(start.layout, inputs.stop_ids, answering, budget) if answering else None
            stop_if_asked()
            outputs, saver = stack.enter_context(
                open_outputs(places, inputs, start, check_lease, request.stdout, record_files)
            )
            print_summary(config, inputs, start, programs, backend, outputs, sampler and describe_sampling(*sampler))
            if hosts.is_leader():
                forecast_storage(places, inputs, start)
        with watchdog.watching("precomputing"):
            precomputed = precompute(inputs, programs, stop_if_asked)
        learner = Learner(programs, start.load(inputs), watchdog.note_progress, precomputed)
        for checkpoint in filter(None, (start.resumed, inputs.origin.checkpoint if inputs.origin else None)):
            checkpoint.release()
        policy = Policy(sampler[0], learner, watchdog.note_progress) if sampler else None
        loop = Loop(
            config=config,
            progress=start.progress,
            learner=learner,
            schedules=start.schedules,
            evaluator=Evaluator(objective, inputs, learner, policy, start.total_steps),
            examiner=examiner,
            queried=QueriedModel(start.layout, learner.compute_params, inputs.stop_ids, config),
            meter=Meter(objective, start.layout, start.progress),
            console=ConsoleProgress(start.progress.step, start.total_steps, config.trainer, objective.headline),
            outputs=outputs,
            saver=saver,
            watchdog=watchdog,
            stop=stop,
            callbacks=request.callbacks,
        )
        source = objective.update_source(OfflineUpdates(inputs.training, learner, policy, start.total_steps))
        finished = _run(loop, source, stop_if_asked, end_start_up)
        with stop.abandoning():
            best = _finish(loop, finished)
    step, best = (loop.progress.step, best) if FINISHED not in places.folder.children() else (None, None)
    return Result(places.folder, None if finished else loop.stop_reason, step, best)


def _run(loop: Loop, source: UpdateSource, stop_if_asked: Callable[[], None], end_start_up: Callable[[], None]) -> bool:
    progress, before = loop.progress, {}
    skip = loop.config.data.skip_batches - progress.batches_skipped
    with contextlib.ExitStack() as data:
        updates = data.enter_context(
            source.open(Bookmark(progress.position, skip, progress.source_state, progress.step))
        )
        if not progress.metrics:
            before = loop.evaluate("before training", stop_if_asked)
            loop.examiner.show_samples("before training", progress.step)
        elif progress.owes_samples and loop.config.trainer.ranks_evaluations:
            loop.evaluate(f"after update {progress.step}", stop_if_asked)
        elif progress.owes_samples:
            loop.take_samples(stop_if_asked)
        end_start_up()
        with loop.stop.training(), loop.console:
            finished = loop.run(updates, {f"initial_{name}": value for name, value in before.items()})
        with loop.watchdog.watching("closing the data"):
            data.close()
    return finished


def _finish(loop: Loop, finished: bool) -> int | None:
    """Gives the best step, if the run keeps that."""
    step, folder, trainer = loop.progress.step, loop.outputs.places.folder, loop.config.trainer
    for notice, count in loop.progress.notices.items():
        log.info(f"In all, {count:,} {notice}.")
    if finished:
        loop.examiner.show_samples("after training", step)
    if loop.is_out_of_patience:
        log.info(f"Ended early: {trainer.early_stopping_patience} evaluation(s) in a row were no better.")
    best = hosts.from_leader("the best step", lambda: _announce_best(loop) if trainer.checkpoint.keep_best else None)
    with loop.watchdog.watching("waiting for the other hosts"):
        distributed.leave()
    if not hosts.is_leader():
        return best
    not_copied = loop.outputs.finish_copies(wait_for_uploads=finished)
    loop.saver.finish_pruning(step)
    if not finished:
        for line in not_copied:
            log.warning(line)
        log.info(f"Stopped by {loop.stop_reason} after update {step}. The same command goes on from there.")
        return best
    if trainer.report:
        write_report(loop.outputs)
    if trainer.export_final:
        export_final(loop.outputs, best or step, step, may_remove=not not_copied)
    if not_copied:
        raise UserError(f"The run has finished, and its results are in {folder}. But {' '.join(not_copied)}")
    if not trainer.export_final:
        command = shlex.join(["python", "-m", "tools.export", str(folder), "--out", str(folder / "export")])
        log.info(f"Finished after update {step}. To get a Hugging Face model: {command}")
    return best


def _announce_best(loop: Loop) -> int | None:
    keys, saved = loop.config.trainer.checkpoint, loop.outputs.owner.own(loop.outputs.places.folder / NUMBERED)
    scores = scores_of([each for each in saved if each.step <= loop.progress.step], keys)
    for best in best_first(scores, keys)[:1]:
        log.info(f"The best step is {best}, with {keys.ranked_metric} {scores[best]:.4f}. The run stands for that one.")
        return best
    return None
