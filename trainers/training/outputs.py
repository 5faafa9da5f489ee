"""What a run writes as it trains: metrics, and checkpoints with their copies and spectra."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from horizonlm_base.errors import UserError, log, redact_within
from configs.schema import RunConfig
from sharding import hosts
from trainers.inputs.opening import Inputs
from trainers.inspection.spectra.follower import SPECTRA, analyse_checkpoint
from trainers.inspection.tasks import TASK_METRICS
from trainers.storage.checkpoints.checkpoint import METADATA, NUMBERED, RESUME, Checkpoint, saved_steps
from trainers.storage.checkpoints.copies import Copier, mirror_newest
from trainers.storage.checkpoints.ranking import best_first, scores_of
from trainers.storage.checkpoints.retention import Owner
from trainers.storage.export.tokenizer_files import write_tokenizer_files
from trainers.storage.guard import inputs_within
from trainers.storage.location import Location, disk_errors
from trainers.storage.metrics_file import EVAL_SAMPLES_FILE, METRICS_FILE, MetricsFile
from trainers.tracking.progress import Milestone
from trainers.tracking.trackers import Expendable, JsonLines, Samples, TensorBoard, Tracker
from trainers.tracking.wandb_tracker import WandbTracker
from trainers.training.destinations import Destinations, places_read
from trainers.training.saver import Saver
from trainers.training.starting_point import StartingPoint


class Outputs:
    """On hosts other than the leader there is no file, no tracker and no copier."""

    def __init__(
        self,
        config: RunConfig,
        places: Destinations,
        owner: Owner,
        step: int,
        files: dict[str, MetricsFile],
        trackers: list[Tracker],
    ) -> None:
        self.owner = owner
        self.config, self.places, self.trackers, self._files = config, places, trackers, files
        self.last_step = step
        """The last one that has its line of metrics."""
        self.copiers: dict[str, list[Copier]] = {NUMBERED: [], RESUME: []}
        if files and (mirror := places.mirror):
            self.copiers[NUMBERED].append(mirror_newest(mirror / NUMBERED, owner, config.trainer.checkpoint))
            self.copiers[RESUME].append(mirror_newest(mirror / RESUME, owner, before=lambda: self._copy_files(mirror)))
        self._slow_copiers = []
        if hosts.is_leader() and places.repo and config.trainer.huggingface.enabled:
            self._slow_copiers.append(Copier(self._upload, places.repo, newest_only=False))
        if hosts.is_leader() and config.trainer.spectrum.enabled:
            self._slow_copiers.append(Copier(self._analyse, places.folder / SPECTRA, False, verb="analysed into"))
        self.copiers[NUMBERED] += self._slow_copiers
        self.final_step: int | None = None
        """Known once the run has finished. Its spectra get the full profile."""

    def log(self, metrics: dict[str, Any], milestone: Milestone) -> None:
        if self._files:
            self._files[METRICS_FILE].log(metrics)
        self.last_step = milestone.step
        is_notable = milestone.is_last or bool(metrics.keys() & {"eval_loss", "initial_eval_loss", "skipped"})
        is_notable |= any(name.removeprefix("initial_").startswith(("weights/", TASK_METRICS)) for name in metrics)
        if is_notable or milestone.completes(self.config.trainer.log_interval):
            for tracker in self.trackers:
                tracker.log(metrics)

    def record(self, step: int, records: Mapping[str, Sequence[dict[str, Any]]]) -> None:
        for name, lines in records.items() if self._files else ():
            self._files[name].log(*({"step": step} | redact_within(line) for line in lines))

    def log_samples(self, step: int, samples: Samples) -> None:
        self.record(step, {EVAL_SAMPLES_FILE: samples})
        for tracker in self.trackers:
            tracker.log_samples(step, redact_within(samples))

    def flush(self) -> None:
        for file in self._files.values():
            file.flush()
        for tracker in self.trackers:
            tracker.flush()

    def catch_up(self, step: int) -> None:
        """Hand the copiers what an earlier process saved and may not have copied."""
        if (mirror := self.places.mirror) and self._files and self.config.trainer.checkpoint.keep_best:
            self._recover_best(mirror)
        for kind, copiers in self.copiers.items():
            saved = self.owner.own(self.places.folder / kind) if copiers else []
            complete = [checkpoint for checkpoint in saved if checkpoint.step <= step and checkpoint.is_committed()]
            for copier in copiers:
                copier.submit(*complete)

    def finish_copies(self, wait_for_uploads: bool) -> list[str]:
        """Says of each place what has not reached it."""
        copiers = (copier for copiers in self.copiers.values() for copier in copiers)
        return list(filter(None, (each.finish(wait_for_uploads or each not in self._slow_copiers) for each in copiers)))

    def _recover_best(self, mirror: Location) -> None:
        """The run's folder may have been lost."""
        config, copies = self.config.trainer.checkpoint, self.owner.own(mirror / NUMBERED)
        for step in best_first(scores_of(copies, config), config)[:1]:
            if not (target := Checkpoint.at_step(self.places.folder / NUMBERED, step)).is_committed():
                Checkpoint.at_step(mirror / NUMBERED, step).copy_to(target)

    def _copy_files(self, folder: Location) -> None:
        for file in self._files.values():
            file.copy_to(folder)

    def _analyse(self, checkpoint: Checkpoint) -> None:
        is_final, workers = checkpoint.step == self.final_step, self.config.trainer.spectrum.workers
        try:
            analyse_checkpoint(checkpoint, self.places.folder, is_final, workers)
        except UserError as error:  # it would fail again, and hold back all later ones from retention
            log.warning(f"Step {checkpoint.step} has no spectra: {error}")

    def _upload(self, checkpoint: Checkpoint) -> None:
        repo, name = self.places.repo, checkpoint.location.name
        assert repo is not None
        if not repo.has_file(f"{name}/{METADATA}", (checkpoint.location / METADATA).read() or b""):
            checkpoint.verify()
            files = sorted(checkpoint.location.files(), key=lambda file: file == METADATA)
            repo.upload(checkpoint.location, files, f"Checkpoint at step {checkpoint.step}", name)


@contextlib.contextmanager
def open_outputs(
    places: Destinations,
    inputs: Inputs,
    start: StartingPoint,
    check_lease: Callable[[], None],
    stdout: TextIO,
    record_files: Sequence[str],
) -> Iterator[tuple[Outputs, Saver]]:
    config, folder, step = inputs.config, places.folder, start.progress.step
    resumed_here = (
        start.resumed is not None and start.resumed.location == Checkpoint.at_step(folder / RESUME, step).location
    )
    owner = Owner(start.description["run_id"], inputs_within(places.folders, places_read(inputs)))
    with contextlib.ExitStack() as stack:
        files, trackers = {}, []
        if hosts.is_leader():
            for name in (METRICS_FILE, *record_files):
                is_redone = name == EVAL_SAMPLES_FILE and start.progress.awaits_samples
                files[name] = MetricsFile(
                    folder, step - is_redone, places.mirror if start.resumed and not resumed_here else None, name
                )
                stack.callback(files[name].close)
            for tracker in _open_trackers(config, folder, start, stdout):
                trackers.append(tracker)
                stack.push(functools.partial(_close, tracker))
        tokenizer_files = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="horizonlm-")))
        with disk_errors(tokenizer_files):
            write_tokenizer_files(tokenizer_files, inputs.tokenizer, inputs.generation)
        outputs = Outputs(config, places, owner, step, files, trackers)
        older = [state.step for state in saved_steps(folder / RESUME) if state.step <= step and state.is_committed()]
        saver = Saver(
            folder,
            config.trainer.checkpoint,
            start.description,
            tokenizer_files,
            outputs.copiers,
            outputs.flush,
            check_lease,
            owner,
            intact_states=older if resumed_here else [],
        )
        stack.callback(saver.wait)
        if start.resumed:
            outputs.final_step = step if step == start.total_steps else None
            outputs.catch_up(step)
        yield outputs, saver


def _open_trackers(config: RunConfig, folder: Location, start: StartingPoint, stdout: TextIO) -> Iterator[Tracker]:
    if config.trainer.wandb.enabled and not config.trainer.debug:
        yield Expendable("wandb", lambda: WandbTracker(config, start.description["wandb_run_id"], folder.path))
    if config.trainer.tensorboard:
        yield Expendable("TensorBoard", lambda: TensorBoard(folder / "tensorboard", start.progress.step))
    if config.trainer.progress == "json":
        yield JsonLines(stdout)


def _close(tracker: Tracker, error_type: type | None, *_: object) -> None:
    tracker.close(failed=error_type is not None)
