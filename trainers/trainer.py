"""A run from start to end: open the inputs, compile, load, loop, and finish."""

import contextlib
import shlex
from typing import Any

import jax

from configs.errors import log
from models.attention.backends import BACKENDS, choose_backend
from sharding import distributed
from trainers.checkpoints.retention import require_free_space, warn_if_checkpoints_overflow
from trainers.evaluation import Evaluator
from trainers.guards import StopRequest, Watchdog
from trainers.inputs import Inputs, open_inputs
from trainers.loop import Loop
from trainers.objective import Objective
from trainers.outputs import FINISHED, Destinations, open_outputs
from trainers.progress import Progress
from trainers.starting_point import StartingPoint, find_starting_point
from trainers.step.compilation import compile_update, enable_compilation_cache
from trainers.step.learner import Learner
from trainers.step.programs import Plan
from trainers.storage.lease import hold_folder
from trainers.tracking.console import ConsoleProgress
from trainers.tracking.metrics import Meter
from trainers.tracking.summary import print_summary


class Trainer(Objective):
    """Subclasses add an objective. `Trainer(config).train()` is all that the command line does."""

    def train(self) -> None:
        config = self.config
        stop, watchdog = StopRequest(config.trainer.time_limit), Watchdog(config.trainer.watchdog_timeout)
        distributed.initialize(config.distributed)
        enable_compilation_cache()
        places = Destinations.from_config(config)
        if FINISHED in places.folder.children():
            log.info(f"This run has finished, and its model is in {places.folder / 'export'}.")
            return
        require_free_space(places.folder, config.trainer.checkpoint)
        inputs = open_inputs(self, watchdog)
        with contextlib.ExitStack() as stack:
            loop = self._prepare(inputs, places, stop, watchdog, stack)
            finished = self._run(inputs, loop)
            self._finish(loop, finished)

    def _prepare(
        self, inputs: Inputs, places: Destinations, stop: StopRequest, watchdog: Watchdog, stack: contextlib.ExitStack
    ) -> Loop:
        config = self.config
        check_lease = stack.enter_context(hold_folder(places.folder))
        start = find_starting_point(config, inputs, places.folders)
        backend = choose_backend(config.model.attention_backend)
        update_tokens = inputs.tokens_per_row() * config.trainer.global_batch_size
        earlier_plan = start.resumed and Plan(**start.resumed.metadata["plan"])
        programs = compile_update(self, start.layout, BACKENDS[backend], update_tokens, earlier_plan)
        start.description["plan"] = programs.plan._asdict()
        outputs, saver = stack.enter_context(open_outputs(config, places, inputs, start, check_lease))
        print_summary(config, inputs, start, programs, backend, outputs)
        self._forecast_disk(start, places)
        learner = Learner(programs, start.load(config.seed), watchdog.note_progress)
        return Loop(
            config,
            start.progress,
            learner,
            start.schedules,
            Evaluator(self, inputs, learner),
            Meter(self, start.layout, start.progress),
            ConsoleProgress(start.progress.step, start.total_steps),
            outputs,
            saver,
            watchdog,
            stop,
        )

    def _run(self, inputs: Inputs, loop: Loop) -> bool:
        progress, programs, before = loop.progress, loop.learner.programs, {}
        skip = self.config.data.skip_batches - progress.batches_skipped
        updates = inputs.training.updates(programs.layout.mesh.size, programs.plan.row_tokens, progress.position, skip)
        with updates as batches:
            if not progress.metrics:
                with loop.watchdog.watching("evaluating"):
                    before = {
                        f"initial_{name}": value for name, value in loop.evaluator.evaluate("before training").items()
                    }
                loop.evaluator.show_samples("before training")
            with loop.stop.listening(), loop.console:
                return loop.run(batches, before)

    def _finish(self, loop: Loop, finished: bool) -> None:
        step, folder = loop.progress.step, loop.outputs.places.folder
        _report_notices(loop.progress)
        if finished:
            loop.evaluator.show_samples("after training")
        loop.outputs.finish_copies(wait_for_uploads=finished)
        loop.saver.prune(step)
        if not finished:
            log.info(f"Stopped by {loop.stop.reason} after update {step}. The same command goes on from there.")
        elif self.config.trainer.export_final:
            loop.outputs.export_final(step)
        else:
            command = shlex.join(["python", "-m", "tools.export", str(folder), "--out", str(folder / "export")])
            log.info(f"Finished after update {step}. To get a Hugging Face model: {command}")

    def _forecast_disk(self, start: StartingPoint, places: Destinations) -> None:
        def size(types: Any) -> int:
            return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(types))

        steps = range(start.progress.step + 1, (start.total_steps or start.progress.step + 1) + 1)
        sizes = size(start.layout.params), size(start.layout.optimizer_state)
        warn_if_checkpoints_overflow(places.folder, self.config.trainer.checkpoint, steps, *sizes)


def _report_notices(progress: Progress) -> None:
    for notice, count in progress.notices.items():
        log.info(f"In all, {count:,} {notice}.")
