"""Getting a job onto a slice and, with `--supervise`, keeping it there until it ends.

All that matters is read from the API and the workers at each look, so a new launcher can take over from a dead one.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from horizonlm_base.errors import UserError, first_line, log
from tools.tpu import gcloud
from tools.tpu.hardware import Hardware
from tools.tpu.job import Job
from tools.tpu.slices import Sighting, Slice
from tools.tpu.workers import Report, Workers, most_talkative
from trainers.storage.guard import claim
from trainers.storage.location import locate

_TRIES = 5
_LOOKS_BEFORE_BLAME = 3
"""A preemption can break the run a while before the API tells of it."""
_LOOKS_TO_RECOVER = 40
"""For an unhealthy slice. Google gives up on one that is `UNKNOWN`, so that gets no such wait."""
_MAX_INTERRUPTIONS = 10
_TIME_LIMIT = "trainer.time_limit"
_LOG_FOLDER = Path("local_data/tpu_logs")


@dataclass(frozen=True)
class Policy:
    supervise: bool
    max_failures: int
    keep: bool
    poll: float


@dataclass(frozen=True)
class _Ending:
    message: str
    workers: Workers
    reports: list[Report]
    is_failure: bool = False
    frees: bool = True


@dataclass
class Launcher:
    slice: Slice
    hardware: Hardware
    job: Job
    policy: Policy
    staging: Path
    bundle_id: str

    preemptions: int = field(default=0, init=False)
    failures: int = field(default=0, init=False)
    _exists: bool = field(default=False, init=False)
    """Whether the slice was queued or running when last seen."""
    _is_own: bool = field(default=False, init=False)
    _is_untouched: bool = field(default=False, init=False)
    """Whether this process created the slice, and has started nothing on it."""
    _holds_results: bool = field(default=False, init=False)
    _has_started: bool = field(default=False, init=False)
    _must_start: bool = field(default=True, init=False)
    _broken_looks: int = field(default=0, init=False)
    _ill_looks: int = field(default=0, init=False)
    _interruptions: int = field(default=0, init=False)
    _last_state: str = field(default="", init=False)

    def run(self) -> None:
        try:
            ending = self._watch()
            (log.warning if ending.is_failure else log.info)(ending.message)
            if self.policy.supervise:
                log.info(f"Preemptions: {self.preemptions}. Failures of the job: {self.failures}.")
                self._wind_up(ending)
            if ending.is_failure:
                raise UserError(f"The run failed{' too often' * self.policy.supervise}. Mend it, and launch again.")
        except gcloud.GcloudError:
            if self._exists and self._is_untouched and self.policy.supervise and not self.policy.keep:
                self._free()
            raise
        except KeyboardInterrupt:
            if self._exists:
                log.info("What was started goes on. The same command takes over again.")
            raise
        finally:
            if self._exists:
                log.info(f"The slice {self.slice.name} is billed until it is deleted: {self.slice.hint('delete')}")

    def _watch(self) -> _Ending:
        errors = 0
        while True:
            try:
                if ending := self._look():
                    return ending
                errors = 0
            except gcloud.GcloudError as error:
                errors += 1
                if errors >= self._patience():
                    raise
                if errors.bit_count() == 1:  # ever more rarely
                    log.warning(f"{error}\nTrying again ({errors} in a row).")
            time.sleep(self.policy.poll)

    def _patience(self) -> float:
        """How many calls to gcloud may fail in a row."""
        is_queued = self._exists and self._last_state != "READY"
        if self._has_started or (is_queued and self.policy.supervise):
            return math.inf  # an outage or an expired login is waited out, since nobody else would free the slice
        return _TRIES if self._exists else 1

    def _look(self) -> _Ending | None:
        seen = self.slice.look()
        if self._exists and (seen is None or seen.ended_by_user):
            self._exists = False
            raise UserError(f"Somebody deleted the slice {self.slice.name}, so it is not created again.")
        if seen is None:
            self._create()
            return None
        if seen.state != self._last_state:
            log.info(f"The slice {self.slice.name} is {seen.state}.")
            self._last_state = seen.state
        if seen.phase == "lost":
            self._replace(seen)
        elif seen.phase != "leaving" and not self._exists:
            self._adopt(seen)
        if seen.state == "STOPPED":
            raise UserError(f"The slice is stopped. Start it with `gcloud compute tpus tpu-vm start {seen.node}`.")
        workers = Workers(self.slice, seen.node, seen.addresses)
        if seen.illness and seen.phase in ("ready", "unusable") and not self._is_sound(seen, workers):
            self._nurse(seen)
            return None
        self._ill_looks = 0
        return self._tend(workers) if seen.phase == "ready" else None

    def _is_sound(self, seen: Sighting, workers: Workers) -> bool:
        """A run that goes on, or has come to its end, outweighs a report of bad health."""
        try:
            states = {report.state for report in workers.do("status")} if seen.phase == "ready" else {"idle"}
        except gcloud.GcloudError:
            return False
        return not states & {"idle", "failed", "interrupted", "stopped"}

    def _nurse(self, seen: Sighting) -> None:
        """Wait for an unhealthy slice to recover. After that, Google's remedy is to delete it and create it again."""
        self._ill_looks += 1
        if self._ill_looks == 1:
            log.warning(f"The slice is unhealthy ({seen.illness}). It is replaced unless it recovers.")
        if self._ill_looks < (_LOOKS_BEFORE_BLAME if seen.state == "UNKNOWN" else _LOOKS_TO_RECOVER):
            return
        if not self._is_own or not (self.job.outlives_slice or self._is_untouched) or self._holds_results:
            raise UserError(
                f"The slice stays unhealthy ({seen.illness}), and its disks may hold results, so it is not replaced. "
                f"To give it up: {self.slice.hint('delete --force')}"
            )
        log.info("Replacing the slice.")
        self.slice.delete()
        self._exists, self._ill_looks = False, 0
        self._create()

    def _create(self) -> None:
        log.info(f"Asking for the slice {self.slice.name}: {self.hardware.accelerator}, {self.hardware.tier}.")
        gcloud.run(self.slice.create_command(self.hardware, self.job.run_id))
        self._exists = self._is_own = self._is_untouched = self._must_start = True
        self._last_state, self._interruptions = "", 0

    def _adopt(self, seen: Sighting) -> None:
        wanted = self.hardware
        if (seen.accelerator, seen.tier) != (wanted.accelerator, wanted.tier):
            raise UserError(
                f"The slice {self.slice.name} exists as {seen.accelerator}, {seen.tier}, and you asked for "
                f"{wanted.accelerator}, {wanted.tier}. Ask for what it is, or name another with --slice."
            )
        self._exists, self._is_own = True, seen.created_for == self.job.run_id
        log.info("Reusing it." + ("" if self._is_own else " It was not created for this run, so it will not be freed."))
        if seen.runtime != wanted.runtime or wanted.flags or wanted.gives_notice:
            log.warning(
                f"It stays as it was created, with {seen.runtime}: --runtime, --create-flag and --maintenance-notice "
                "do not apply."
            )

    def _replace(self, seen: Sighting) -> None:
        was_in_use, self._exists = self._exists, False
        if seen.created_for is None and not self._is_own:
            raise UserError(
                f"The slice is {seen.state}, and launch did not create it. Delete it, and launch again: "
                + self.slice.hint("delete --force")
            )
        if self._has_started and not self.job.outlives_slice:
            raise UserError(
                f"The slice is {seen.state}, and the run's only folder was on it, so the run cannot go on. "
                "Launch it with --bucket to outlive that."
            )
        if was_in_use and seen.state == "FAILED":
            reason = gcloud.explain(seen.error, otherwise="The request for the slice failed.")
            if not self._has_started:
                self.slice.delete()  # a failed request still counts against the quota
                raise UserError(reason)
            log.warning(reason)
        elif was_in_use:
            self.preemptions += 1
            log.info(f"Preemption {self.preemptions}.")
        self.slice.delete()
        self._create()

    def _tend(self, workers: Workers) -> _Ending | None:
        reports = workers.do("status")
        states = {report.state for report in reports}
        self._holds_results = any(report.results for report in reports)
        for report in reports:
            if report.state == "running" and report.config_id != self.job.config_id:
                raise UserError(
                    f"The slice is running {report.name} with another config. Name another slice with --slice, or "
                    f"stop that run: {self.slice.hint('stop')}"
                )
        is_broken = bool(states & {"failed", "interrupted", "idle"})
        if "cancelled" in states and self._has_started:
            return _Ending("The run was stopped with `stop`.", workers, reports, frees=False)
        if self._must_start:
            is_going = "running" in states and not is_broken
            return self._take_over(workers, reports) if is_going else self._start(workers, reports)
        if is_broken:
            return self._mend(workers, reports)
        if "running" in states:
            return None
        if states == {"finished"}:
            return _Ending(f"The run has finished. Its folder is {self.job.run_dir}.", workers, reports)
        if any(report.detail.endswith(_TIME_LIMIT) for report in reports):
            return _Ending(f"The run reached {_TIME_LIMIT}. The same command goes on from there.", workers, reports)
        return self._mend(workers, reports)

    def _take_over(self, workers: Workers, reports: list[Report]) -> _Ending | None:
        if any(report.bundle_id != self.bundle_id for report in reports):
            log.warning("Your files have changed since the run was started. It gets the changes at its next start.")
        return self._note_running("The run is already going", workers, reports)

    def _mend(self, workers: Workers, reports: list[Report]) -> _Ending | None:
        self._broken_looks += 1
        if self._broken_looks < _LOOKS_BEFORE_BLAME:
            return None
        # The other workers fail when one is taken away.
        if outside := [report for report in reports if report.state in ("stopped", "interrupted", "idle")]:
            self._interruptions += 1
            log.info(f"The run was interrupted from outside: {outside[0]}.")
            if self._interruptions >= _MAX_INTERRUPTIONS:
                message = f"Something on this slice has ended the run {self._interruptions} times."
                return _Ending(f"{message}\n{outside[0].last_lines()}", workers, reports, is_failure=True)
        elif ending := self._count_failure(workers, reports):
            return ending
        return self._start(workers, reports)

    def _count_failure(self, workers: Workers, reports: list[Report]) -> _Ending | None:
        failed = most_talkative([report for report in reports if report.state == "failed"])
        message = f"The job failed on {failed}\n{failed.last_lines()}"
        self.failures += 1
        if self.policy.supervise and self.failures < self.policy.max_failures:
            log.warning(f"{message}\nThat is failure {self.failures} of {self.policy.max_failures}.")
            return None
        return _Ending(message, workers, reports, is_failure=True)

    def _start(self, workers: Workers, reports: list[Report]) -> _Ending | None:
        self._must_start = True
        if any(report.state == "running" for report in reports):
            workers.do("abort")
        log.info(f"Copying the files to {len(workers.addresses)} worker(s) and installing.")
        reports = workers.install(self.staging)
        if any(report.state == "failed" for report in reports):
            return self._count_failure(workers, reports)
        self._is_untouched = False
        reports = workers.start(self.job.order(self.bundle_id))
        if not self.policy.supervise and any(report.state == "failed" for report in reports):
            return self._count_failure(workers, reports)
        return self._note_running("Started the run", workers, reports)

    def _note_running(self, words: str, workers: Workers, reports: list[Report]) -> _Ending | None:
        self._has_started, self._must_start, self._broken_looks = True, False, 0
        message = f"{words}. To watch it: {self.slice.hint('logs --follow')}"
        if not self.policy.supervise:
            return _Ending(message, workers, reports)
        log.info(message)
        return None

    def _wind_up(self, ending: _Ending) -> None:
        if ending.is_failure and any(report.state == "running" for report in ending.reports):
            self._try(lambda: ending.workers.do("abort"), "Some workers may still be running")
        if results := [folder for report in ending.reports for folder in report.results]:
            log.info(f"The slice is kept, because it holds the only copy of {', '.join(results)}.")
        elif ending.frees and self._is_own and not self.policy.keep:
            self._try(lambda: self._save_logs(ending), "The logs were not saved")
            self._free()

    def _save_logs(self, ending: _Ending) -> None:
        failed = [report for report in ending.reports if report.state == "failed"]
        for number in sorted({most_talkative(group).number for group in (ending.reports, failed) if group}):
            file = _LOG_FOLDER / f"{self.slice.name}-{time.strftime('%Y%m%d-%H%M%S')}-worker-{number}.log"
            claim(locate(file), "The log's name", [], is_own=lambda _: False)  # it has the time in it, so it is new
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(gcloud.run(ending.workers.log_command(number, lines=None)), encoding="utf-8")
            log.info(f"The log of worker {number} is in {file}.")

    def _free(self) -> None:
        for tries_left in reversed(range(_TRIES)):
            try:
                self.slice.delete()
                break
            except gcloud.GcloudError as error:
                if not tries_left:
                    raise UserError(f"The slice could not be freed. {error}") from error
                time.sleep(self.policy.poll)
        self._exists = False
        log.info(f"Freed the slice {self.slice.name}.")

    @staticmethod
    def _try(action: Callable[[], object], consequence: str) -> None:
        """For what must not keep a slice from being freed."""
        try:
            action()
        except (UserError, OSError) as error:
            log.warning(f"{consequence}: {first_line(error)}")
