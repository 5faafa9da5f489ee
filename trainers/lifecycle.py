"""A run from start to end: open the inputs, compile, load, loop, and finish."""

import contextlib
import shlex
from typing import Any

import jax

from configs.errors import log
from configs.schema import CheckpointConfig
from models.attention.backends import BACKENDS, choose_backend
from sharding import distributed
from trainers.checkpoints.retention import require_free_space, warn_if_checkpoints_overflow
from trainers.evaluation import Evaluator
from trainers.guards import StopRequest, Watchdog
from trainers.inputs import Inputs, open_inputs
from trainers.loop import Loop
from trainers.objective import Objective
from trainers.outputs import FINISHED, Destinations, open_outputs
from trainers.starting_point import StartingPoint, find_starting_point
from trainers.step.compilation import compile_update, enable_compilation_cache
from trainers.step.learner import Learner
from trainers.step.programs import Plan, Programs
from trainers.storage.lease import hold_folder
from trainers.storage.location import Location
from trainers.tracking.console import ConsoleProgress
from trainers.tracking.metrics import Meter
from trainers.tracking.summary import print_summary


def train(objective: Objective) -> None:
    config = objective.config
    stop, watchdog = StopRequest(config.trainer.time_limit), Watchdog(config.trainer.watchdog_timeout)
    distributed.initialize(config.distributed)
    enable_compilation_cache()
    places = Destinations.from_config(config)
    if FINISHED in places.folder.children():
        log.info(f"This run has finished, and its model is in {places.folder / 'export'}.")
        return
    require_free_space(places.folder, config.trainer.checkpoint)
    inputs = open_inputs(objective, places.folders, watchdog)

    with contextlib.ExitStack() as stack:
        check_lease = stack.enter_context(hold_folder(places.folder))
        start = find_starting_point(config, inputs, places.folders)
        programs, backend = _compile(objective, inputs, start)
        start.description["plan"] = programs.plan._asdict()
        outputs, saver = stack.enter_context(open_outputs(config, places, inputs, start, check_lease))
        print_summary(config, inputs, start, programs, backend, outputs)
        _forecast_disk(places.folder, config.trainer.checkpoint, start)
        learner = Learner(programs, start.load(config.seed), watchdog.note_progress)
        for checkpoint in filter(None, (start.resumed, inputs.origin.checkpoint if inputs.origin else None)):
            checkpoint.release()
        loop = Loop(
            config=config,
            progress=start.progress,
            learner=learner,
            schedules=start.schedules,
            evaluator=Evaluator(objective, inputs, learner),
            meter=Meter(objective, start.layout, start.progress),
            console=ConsoleProgress(start.progress.step, start.total_steps),
            outputs=outputs,
            saver=saver,
            watchdog=watchdog,
            stop=stop,
        )
        _finish(loop, finished=_run(loop, inputs))


def _compile(objective: Objective, inputs: Inputs, start: StartingPoint) -> tuple[Programs, str]:
    config, layout = objective.config, start.layout
    backend = choose_backend(
        config.model.attention_backend,
        layout.platform,
        layout.architecture,
        layout.compute_dtype,
        config.data.collator.max_length,
    )
    update_tokens = inputs.tokens_per_row * config.trainer.global_batch_size
    earlier = Plan(**start.resumed.metadata["plan"]) if start.resumed else None
    return compile_update(objective, layout, BACKENDS[backend], update_tokens, earlier), backend


def _forecast_disk(folder: Location, config: CheckpointConfig, start: StartingPoint) -> None:
    def size(types: Any) -> int:
        return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(types))

    steps = range(start.progress.step + 1, (start.total_steps or start.progress.step + 1) + 1)
    warn_if_checkpoints_overflow(folder, config, steps, size(start.layout.params), size(start.layout.optimizer_state))


def _run(loop: Loop, inputs: Inputs) -> bool:
    progress, programs, before = loop.progress, loop.learner.programs, {}
    rows, skip = programs.layout.mesh.size, loop.config.data.skip_batches - progress.batches_skipped
    with contextlib.ExitStack() as data:
        batches = data.enter_context(inputs.training.updates(rows, programs.plan.row_tokens, progress.position, skip))
        if not progress.metrics:
            with loop.watchdog.watching("evaluating"):
                before = loop.evaluator.evaluate("before training")
            loop.evaluator.show_samples("before training")
        with loop.stop.listening(), loop.console:
            finished = loop.run(batches, {f"initial_{name}": value for name, value in before.items()})
        with loop.watchdog.watching("closing the data"):
            data.close()
    return finished


def _finish(loop: Loop, finished: bool) -> None:
    step, folder = loop.progress.step, loop.outputs.places.folder
    for notice, count in loop.progress.notices.items():
        log.info(f"In all, {count:,} {notice}.")
    if finished:
        loop.evaluator.show_samples("after training")
    loop.outputs.finish_copies(wait_for_uploads=finished)
    loop.saver.prune(step)
    if not finished:
        log.info(f"Stopped by {loop.stop.reason} after update {step}. The same command goes on from there.")
    elif loop.config.trainer.export_final:
        loop.outputs.export_final(step)
    else:
        command = shlex.join(["python", "-m", "tools.export", str(folder), "--out", str(folder / "export")])
        log.info(f"Finished after update {step}. To get a Hugging Face model: {command}")
