"""Where a run's results go, and what it writes there as it trains: metrics, records, and copies of checkpoints."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from horizonlm_base.errors import UserError, redact_within
from horizonlm_base.location import Location, disk_errors, locate
from configs.schema import RunConfig
from horizonlm_store.checkpoints.checkpoint import NUMBERED, RESUME, Checkpoint, saved_steps
from horizonlm_store.checkpoints.copies import Copier, mirror_newest
from horizonlm_store.checkpoints.retention import Owner, best_first, scores_of
from horizonlm_store.guard import Input, begins_with, claim, inputs_of_config, inputs_within
from horizonlm_store.metrics_file import EVAL_SAMPLES_FILE, METRICS_FILE, TASK_METRICS, MetricsFile
from horizonlm_store.model_files import write_tokenizer_files
from sharding import hosts
from trainers.loading.inputs import Inputs
from trainers.runner import optional
from trainers.runner.saver import Saver
from trainers.runner.starting_point import StartingPoint
from trainers.tracking.progress import Milestone
from trainers.tracking.trackers import Samples, Tracker

if TYPE_CHECKING:
    from horizonlm_store.hub_repo import HubRepo

# A file that begins like this was written by a run, and not by the user.
_OWN_RECORD, _OWN_METRICS = rb'\{"step": \d+, ', rb'\{"step": \d+, "loss": (.*"atom_count"|[^\n]*\Z)'


@dataclass(frozen=True)
class Destinations:
    folder: Location
    mirror: Location | None
    """This is the run's copy under `persist_root`."""
    repo: "HubRepo | None"

    @classmethod
    def from_config(cls, config: RunConfig) -> "Destinations":
        folder, root = locate(config.trainer.run_dir), config.trainer.checkpoint.persist_root
        mirror = locate(root) / config.name if root else None
        is_same_path = mirror and mirror.path and folder.path and mirror.path.resolve() == folder.path.resolve()
        if mirror == folder or is_same_path:
            raise UserError(
                f"trainer.checkpoint.persist_root leads to the run folder itself, {folder}. Give another place."
            )
        return cls(folder, mirror, optional.hub_repo(config))

    @property
    def folders(self) -> list[Location]:
        return [self.folder, self.mirror] if self.mirror else [self.folder]

    def claim(self, inputs: Inputs, record_files: Sequence[str], has_begun: bool) -> None:
        """Refuse outputs that would replace an input or a user's file. Checkpoints are checked as they are saved."""
        read = _places_read(inputs)
        for folder, key in zip(self.folders, ("trainer.run_dir", "trainer.checkpoint.persist_root"), strict=False):
            for name in (METRICS_FILE, *record_files):
                claim(folder / name, key, read, begins_with(_OWN_METRICS if name == METRICS_FILE else _OWN_RECORD))
        optional.claim_outputs(inputs.config, self.folder, read, has_begun)
        if self.repo:
            self.repo.check_privacy()


def _places_read(inputs: Inputs) -> list[Input]:
    """They include the very checkpoints that were opened, since a run may start from one in its own folder."""
    opened = [model for model in (inputs.origin, *inputs.models.others.values()) if model]
    named = inputs_of_config(inputs.config.to_dict())
    return [*named, *(model.checkpoint.location for model in opened if model.checkpoint)]


class Outputs:
    """Everything that the loop writes to. Only the leader has files, trackers and copiers, but every host saves."""

    def __init__(
        self,
        places: Destinations,
        inputs: Inputs,
        start: StartingPoint,
        record_files: Sequence[str],
        check_lease: Callable[[], None],
        stdout: TextIO,
        closing: contextlib.ExitStack,
    ) -> None:
        """When `closing` unwinds, it waits for the last save and closes what was opened here."""
        config, folder, step = inputs.config, places.folder, start.progress.step
        self.config, self.places = config, places
        self.owner = Owner(start.description["run_id"], inputs_within(places.folders, _places_read(inputs)))
        self.last_step = step
        """This is the last step that has its line of metrics."""
        self.final_step = step if start.resumed and step == start.total_steps else None
        """It is set once the run has finished."""
        self.trackers: list[Tracker] = []
        self._files: dict[str, MetricsFile] = {}
        self._copiers: dict[str, list[Copier]] = {NUMBERED: [], RESUME: []}
        resumed_here = start.resumed and start.resumed.location == Checkpoint.at_step(folder / RESUME, step).location
        if hosts.is_leader():
            copied_from = places.mirror if start.resumed and not resumed_here else None
            for name in (METRICS_FILE, *record_files):
                # If the run begins by taking this step's samples, any earlier ones of the step are dropped.
                is_redone = name == EVAL_SAMPLES_FILE and (start.progress.owes_samples or not start.progress.metrics)
                self._files[name] = MetricsFile(folder, step - is_redone, copied_from, name)
                closing.callback(self._files[name].close)
            for tracker in optional.trackers(config, folder, start, stdout):
                self.trackers.append(tracker)
                closing.push(functools.partial(_close, tracker))
            self._start_copiers()
        tokenizer_files = Path(closing.enter_context(tempfile.TemporaryDirectory(prefix="horizonlm-")))
        with disk_errors(tokenizer_files):
            write_tokenizer_files(tokenizer_files, inputs.tokenizer, inputs.generation)
            if inputs.images.processor:
                inputs.images.processor.save(tokenizer_files)
        older = [state.step for state in saved_steps(folder / RESUME) if state.step <= step and state.is_committed()]
        self.saver = Saver(
            folder,
            config.trainer.checkpoint,
            start.description,
            tokenizer_files,
            self._copiers,
            self.flush,
            check_lease,
            self.owner,
            intact_states=older if resumed_here else [],
        )
        closing.callback(self.saver.wait)
        if start.resumed:
            self._catch_up(step)

    def log(self, metrics: dict[str, Any], milestone: Milestone) -> None:
        """Write an update's metrics. Trackers get them every `log_interval`, and whenever they hold something rare."""
        if self._files:
            self._files[METRICS_FILE].log(metrics)
        self.last_step = milestone.step
        is_notable = milestone.is_last or bool(metrics.keys() & {"eval_loss", "initial_eval_loss", "skipped"})
        is_notable |= any(name.removeprefix("initial_").startswith(("weights/", TASK_METRICS)) for name in metrics)
        if is_notable or milestone.completes(self.config.trainer.log_interval):
            for tracker in self.trackers:
                tracker.log(metrics)

    def record(self, step: int, records: Mapping[str, Sequence[dict[str, Any]]]) -> None:
        """Append lines to the JSON Lines files that `records` names."""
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

    def finish_copies(self, wait_for_uploads: bool) -> list[str]:
        """Wait for the copiers, and return a sentence for each destination that still lacks checkpoints."""
        copiers = (copier for copiers in self._copiers.values() for copier in copiers)
        return list(filter(None, (each.finish(wait_for_uploads or each not in self._slow_copiers) for each in copiers)))

    def _start_copiers(self) -> None:
        if mirror := self.places.mirror:
            self._copiers[NUMBERED].append(mirror_newest(mirror / NUMBERED, self.owner, self.config.trainer.checkpoint))
            self._copiers[RESUME].append(
                mirror_newest(mirror / RESUME, self.owner, before=lambda: self._copy_files(mirror))
            )
        self._slow_copiers = list(optional.checkpoint_workers(self))
        self._copiers[NUMBERED] += self._slow_copiers

    def _catch_up(self, step: int) -> None:
        """Hand the copiers what an earlier process saved and may not have copied."""
        if (mirror := self.places.mirror) and self._files and self.config.trainer.checkpoint.keep_best:
            self._recover_best(mirror)
        for kind, copiers in self._copiers.items():
            saved = self.owner.own(self.places.folder / kind) if copiers else []
            complete = [checkpoint for checkpoint in saved if checkpoint.step <= step and checkpoint.is_committed()]
            for copier in copiers:
                copier.submit(*complete)

    def _recover_best(self, mirror: Location) -> None:
        """Copy the best checkpoint back from the mirror, in case the run folder was lost."""
        config, copies = self.config.trainer.checkpoint, self.owner.own(mirror / NUMBERED)
        for step in best_first(scores_of(copies, config), config)[:1]:
            if not (target := Checkpoint.at_step(self.places.folder / NUMBERED, step)).is_committed():
                Checkpoint.at_step(mirror / NUMBERED, step).copy_to(target)

    def _copy_files(self, folder: Location) -> None:
        for file in self._files.values():
            file.copy_to(folder)


def _close(tracker: Tracker, error_type: type | None, *_: object) -> None:
    tracker.close(failed=error_type is not None)
