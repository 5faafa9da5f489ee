"""A training run from start to end, in five stages: open, plan, restore, loop and finish.

All hosts go through the same stages, and must reach their exchanges and collectives in the same order.
"""

import contextlib
import dataclasses
import functools
import gc
import shlex
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TextIO

from horizonlm_base.activity import doing
from horizonlm_base.errors import UserError, log, logging_in_notebook
from horizonlm_base.location import locate
from horizonlm_base.watchdog import Watchdog
from collators.held_out import DataRecord
from collators.lengths import LargerRow, largest
from configs.schema.data import Sizes
from configs.stored_run import config_for_resume
from horizonlm_store.checkpoints.checkpoint import newest_metadata
from horizonlm_store.checkpoints.retention import require_free_space
from horizonlm_store.lease import hold_folder
from horizonlm_store.run_folder import FINISHED, has_finished, read_finished
from models.architecture import Architecture
from sharding import distributed, hosts
from sharding.memory import claim_gpu_memory
from sharding.mesh import make_mesh
from sharding.platforms import Platform
from trainers.evaluation.held_out import Evaluator
from trainers.loading.inputs import Inputs, open_inputs
from trainers.loading.models import Models, open_models
from trainers.loading.paths import check_paths
from trainers.loading.precomputing import precompute
from trainers.objective import Objective
from trainers.runner import optional
from trainers.runner.callbacks import Callbacks
from trainers.runner.checks import check_folder_is_shared, check_same_training
from trainers.runner.evaluations import Evaluations
from trainers.runner.fallback import StartOver, TooLarge, falling_back
from trainers.runner.loop import Loop
from trainers.runner.outputs import Destinations, Outputs
from trainers.runner.result import Result
from trainers.runner.starting_point import find_starting_point
from trainers.runner.stopping import StopRequest, write_outcome
from trainers.runner.storage_forecast import forecast_storage
from trainers.step.engine_sizing import fit_engine
from trainers.step.learner import Learner
from trainers.step.out_of_memory import explaining_out_of_memory
from trainers.step.planning import (
    PlanRequest,
    compile_run,
    describe_memory,
    enable_compilation_cache,
    memory_budget,
    memory_by_part,
    remedies,
)
from trainers.step.policy import Policy
from trainers.step.programs import Plan, Programs
from trainers.step.state import StateLayout
from trainers.tracking.metrics import watched_paths
from trainers.updates import OfflineUpdates, ResumePoint


class _StoppedInStartUp(hosts.SharedError):
    """A signal has arrived before this process made any update."""


def train(
    objective: Objective, platform: Platform | None, in_memory: Mapping[str, Any], callbacks: Callbacks
) -> Result:
    """Set up the process for training (memory, logging, signals and the other hosts), and train."""
    claim_gpu_memory()
    config = objective.config
    stop, start_up = StopRequest(config.trainer.time_limit), contextlib.ExitStack()
    run = Run(objective, platform, in_memory, callbacks, stop, sys.stdout, start_up.close)
    with (
        contextlib.redirect_stdout(sys.stderr if config.trainer.progress == "json" else run.stdout),
        logging_in_notebook(),
        stop.listening(),
        contextlib.ExitStack() as stack,
        start_up,
    ):
        start_up.enter_context(stop.abandoning())
        stack.enter_context(distributed.joined(config.distributed, Watchdog(config.trainer.watchdog_timeout)))
        try:
            result = _train_at_any_size(run)
        except _StoppedInStartUp as stopped:
            log.info(f"Stopped by {stopped} during start-up. The same command goes on.")
            result = Result(locate(config.trainer.run_dir), str(stopped), None)
        write_outcome(result.stop_reason)
    return result


def _train_at_any_size(run: "Run") -> Result:
    """At a row that is too large for the compiled programs, the run saves. It then resumes with larger ones.

    If a device runs out of memory before the first update is done, it starts over with smaller ones.
    """
    given, larger, too_large = run.objective.config, Sizes(), TooLarge()
    while True:
        try:
            return dataclasses.replace(run, larger=larger, too_large=too_large).train()
        except StartOver as start_over:
            too_large = start_over.too_large
        except LargerRow as row:
            log.info("A row is larger than any before it, so the run goes on with larger programs.")
            larger = largest([larger, row.sizes])
        finally:
            run.objective.config = given
        gc.collect()  # The devices must let go of the old state first.


@dataclass
class Run:
    """One pass through the stages. The fields are what the caller gave, and each stage adds what later ones need."""

    objective: Objective
    platform: Platform | None
    in_memory: Mapping[str, Any]
    callbacks: Callbacks
    stop: StopRequest
    stdout: TextIO
    end_start_up: Callable[[], None]
    """After this call, a signal no longer ends the process by force: the loop saves first."""
    larger: Sizes = ()
    """These are the sizes of a row that did not fit the programs of an earlier pass."""
    too_large: TooLarge = dataclasses.field(default_factory=TooLarge)

    def train(self) -> Result:
        self.watchdog = Watchdog(self.objective.config.trainer.watchdog_timeout)
        enable_compilation_cache()
        self.places = Destinations.from_config(self.objective.config)
        folder, stored = self.places.folder, self._find_stored_run()
        self._stop_if_asked()
        if hosts.from_leader("whether the run has finished", self._has_finished_before):
            return Result(folder, None, None)
        with contextlib.ExitStack() as self._closing:
            with hosts.together("preparing"):
                with doing("preparing the run"):
                    self.open(stored)
                with self.watchdog.watching("compiling the update", computes=True):
                    self.plan()
                self._begin_outputs()
            with falling_back(self.inputs, self.start.progress, self.programs, self.engine, self.too_large):
                loop = self.restore()
                finished = self.loop(loop)
            with self.stop.abandoning():
                best = self.finish(loop, finished)
        if FINISHED in folder.children():  # `remove_after_export` has deleted the checkpoints, so no step is left.
            return Result(folder, None, None)
        return Result(folder, None if finished else loop.stop_reason, loop.progress.step, best)

    def open(self, stored: dict[str, Any] | None) -> None:
        """Open and check the models, the data and the run folder, and find the step to start from."""
        folder = self.places.folder
        require_free_space(folder, self.objective.config.trainer.checkpoint)
        self.inputs = self._open_inputs(stored)
        self.config = self.inputs.config
        with self.watchdog.watching("opening the tasks and the sample prompts"):
            self.extra_evaluator = extra = optional.evaluator(self.inputs)
        self.record_files = [*self.objective.record_files(), *(extra.record_files if extra else ())]
        self.check_lease: Callable[[], None] = lambda: None
        if hosts.is_leader():
            self.places.claim(self.inputs, self.record_files, has_begun=stored is not None)
            self.check_lease = self._closing.enter_context(hold_folder(folder))
        check_folder_is_shared(folder)
        self.start = find_starting_point(self.inputs, self.places.folders)
        check_same_training(self.start.description, self.start.progress.step)

    def plan(self) -> None:
        """Choose a micro-batch that fits the devices, and compile the update for it. No weights are loaded yet."""
        objective, start, layout = self.objective, self.start, self.start.layout
        stored = start.resumed.metadata if start.resumed else {}
        request, earlier = PlanRequest.of(self.config), Plan(**stored["plan"]) if stored else None
        self._stop_if_asked()
        log.info("Compiling the update.")
        make_programs = functools.partial(Programs, layout, objective.row_sums, target_extras=objective.target_extras)
        self.programs, choice = compile_run(
            request, layout, make_programs, self.inputs.demand, earlier, self.too_large.plan, stored.get("kernels")
        )
        self.kernels = choice.for_plan(plan := self.programs.plan)
        self.engine = for_sampling = None
        if answering := objective.answering():
            for_sampling, most = choice.for_sampling(plan), self.too_large.sampling_bytes / 2
            arguments = layout, self.inputs.stop_ids, answering, memory_budget(layout), for_sampling
            self.engine = fit_engine(*arguments, is_for_rollouts=True, most_bytes=most)
        start.description.update(plan=plan._asdict(), kernels=choice.record(plan, for_sampling))
        self._stop_if_asked()

    def restore(self) -> Loop:
        """Put the training state on the devices, and build the loop around it."""
        inputs, start, progress, watchdog = self.inputs, self.start, self.start.progress, self.watchdog
        with watchdog.watching("precomputing"):
            names = inputs.companion_fingerprints
            precomputed = {name: precompute(name, inputs, self.programs, self._stop_if_asked) for name in names}
        work = "loading the training state"
        with doing(work), explaining_out_of_memory(work, remedies(start.layout, None)):
            learner = Learner(self.programs, start.load(inputs), watchdog.note_progress, precomputed)
        for checkpoint in filter(None, (start.resumed, inputs.origin.checkpoint if inputs.origin else None)):
            checkpoint.release()
        policy = Policy(self.engine.spec, learner, watchdog.note_progress) if self.engine else None
        if self.extra_evaluator:
            self.extra_evaluator.use_weights(start.layout, learner.compute_params)
        self.callbacks.attach(self.config, lambda: progress.step, functools.partial(self.stop.ask, "a callback"))
        held_out = Evaluator(inputs, learner, policy, start.total_steps)
        evaluations = Evaluations(start, held_out, self.extra_evaluator, self.outputs, watchdog, self.callbacks)
        self.source = self.objective.update_source(OfflineUpdates(inputs.training, learner, policy, start.total_steps))
        return Loop(inputs, start, learner, evaluations, self.outputs, watchdog, self.stop, self.callbacks)

    def loop(self, loop: Loop) -> bool:
        """Open the data at the saved position and train on it. Return False if the run was stopped before its end."""
        progress = loop.progress
        skip = self.config.data.skip_batches - progress.batches_skipped
        position = ResumePoint(progress.position, skip, progress.source_state, progress.step)
        with contextlib.ExitStack() as data:
            updates = data.enter_context(self.source.open(position))
            initial_metrics = loop.evaluations.before_first_update(self._stop_if_asked)
            self.end_start_up()
            with self.stop.training(), loop.console:
                finished = loop.run(updates, initial_metrics)
            with self.watchdog.watching("closing the data"):
                data.close()
        return finished

    def finish(self, loop: Loop, finished: bool) -> int | None:
        """Leave the other hosts, wait for copies, and write the last outputs. Return the best step, if one is kept."""
        step, folder = loop.progress.step, self.places.folder
        for notice, count in loop.progress.notices.items():
            log.info(f"In all, {count:,} {notice}.")
        best = loop.evaluations.conclude(finished)
        with self.watchdog.watching("waiting for the other hosts"):
            distributed.leave()
        if not hosts.is_leader():
            return best
        with doing("finishing the copies of checkpoints"):
            not_copied = self.outputs.finish_copies(wait_for_uploads=finished)
        self.outputs.saver.finish_pruning(step)
        if not finished:
            for line in not_copied:
                log.warning(line)
            log.info(f"Stopped by {loop.stop_reason} after update {step}. The same command goes on from there.")
            return best
        with doing("writing the run's last outputs"):
            optional.write_final_outputs(self.outputs, step, best, is_all_copied=not not_copied)
        if not_copied:
            raise UserError(f"The run has finished, and its results are in {folder}. But {' '.join(not_copied)}")
        if not self.config.trainer.export_final:
            command = shlex.join(["horizonlm", "export", str(folder), "--out", str(folder / "export")])
            log.info(f"Finished after update {step}. To get a Hugging Face model: {command}")
        return best

    def _find_stored_run(self) -> dict[str, Any] | None:
        """Return the newest saved metadata. Keys that the user has not set keep the values that the run began with."""
        with hosts.together("looking for the run"):
            stored = newest_metadata(self.places.folders)
            if begun := stored or read_finished(self.places.folder):
                self.objective.config = config_for_resume(self.objective.config, begun, type(self.objective))
        return stored

    def _has_finished_before(self) -> bool:
        return has_finished(self.places.folder, self.objective.config, lambda run: self._open_inputs(run).describe())

    def _open_inputs(self, stored: dict[str, Any] | None) -> Inputs[StateLayout]:
        config = self.objective.config
        check_paths(config, with_models=stored is None)
        with doing("opening the models"):
            models = open_models(config, self.objective.companions(), self.places.folders, stored)

        def lay_out(architecture: Architecture, models: Models) -> StateLayout:
            mesh = make_mesh(config.mesh)
            platform = self.platform and self.platform.on(mesh.devices.flat[0])
            layout = StateLayout.from_config(config, architecture, mesh, models.companions, platform)
            if config.trainer.weight_stats:  # A pattern that matches nothing is refused now.
                watched_paths(config.trainer.weight_stats, layout.params)
            return layout

        parent = models.origin.run_metadata if models.origin and not stored else None
        record = DataRecord.for_resumed_run(stored) if stored else DataRecord.for_new_run(parent)
        return open_inputs(self.objective, models, lay_out, self.watchdog, record, self.in_memory, self.larger)

    def _stop_if_asked(self) -> None:
        self.watchdog.note_progress()
        if signal := next(filter(None, hosts.exchange("stopping", self.stop.signal)), None):
            raise _StoppedInStartUp(signal)

    def _begin_outputs(self) -> None:
        """Open the files and trackers only now that the run is known to fit, and tell the user what it will do."""
        places, inputs, start = self.places, self.inputs, self.start
        self.outputs = Outputs(places, inputs, start, self.record_files, self.check_lease, self.stdout, self._closing)
        log.info("\n".join(f"{name:<11}{text}" for name, text in self._summary().items() if text))
        if hosts.is_leader():
            forecast_storage(places, inputs, start)

    def _summary(self) -> dict[str, object]:
        inputs, start, layout, plan = self.inputs, self.start, self.programs.layout, self.programs.plan
        shape, mesh, repo = layout.architecture, layout.mesh, self.places.repo
        length = f"{start.total_steps:,} updates" if start.total_steps else "until the data ends"
        resuming = f", resuming after {start.progress.step:,}" if start.resumed else ""
        axes = [f"{axis}={size}" for axis, size in mesh.shape.items() if size > 1 or axis in ("data", "fsdp")]
        origin = inputs.origin.label if inputs.origin else "from scratch"
        row = f"{plan.row_tokens:,} tokens a device at a time" + (f" in {plan.lanes} lanes" if plan.lanes > 1 else "")
        return {
            "Run": f"{self.config.name}: {length}{resuming}",
            "Devices": f"{mesh.size} x {mesh.devices.flat[0].device_kind}"
            + (f" on {hosts.count()} hosts" if hosts.count() > 1 else ""),
            "Mesh": ", ".join(axes),
            "Model": f"{origin}, computed in {layout.precision}",
            "Parameters": f"{layout.selection.count(shape.parameter_shapes()):,} trainable of {shape.parameter_count:,}"
            + (", with DoRA" if shape.magnitudes else ", with LoRA" if shape.adapters else "")
            + (f" on a base in {shape.quantization}" if shape.quantization else "")
            + (f", dropout {shape.adapter_dropout:g}" if shape.adapter_dropout else ""),
            "Data": inputs.describe_data(),
            "Not read": inputs.unused_inputs.report() if hosts.is_leader() else None,
            "Step": f"{row}, {self.kernels.describe(layout)}, recompute={plan.recompute}",
            "Memory": f"{describe_memory(memory_by_part(self.programs))} a device",
            "Sampling": self.engine and self.engine.describe(),
            "Results": self.places.folder,
            "Copy": self.places.mirror,
            **{name: text for tracker in self.outputs.trackers for name, text in tracker.summary.items()},
            "Hub": repo and f"uploading to {repo.repo_id} ({'private' if repo.private else 'PUBLIC'})",
        }
