"""Starting a job on a slice and, with `--supervise`, restarting it after preemptions and failures until it ends.

Each poll reads all that matters from the API and the workers, so a new launcher can take over from a dead one.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from horizonlm_base.errors import UserError, first_line, log
from horizonlm_base.location import locate
from horizonlm_store.guard import claim
from tools.tpu import gcloud
from tools.tpu.job import Job
from tools.tpu.remote import Workers, WorkerStatus, longest_log
from tools.tpu.slices import Hardware, Slice, SliceStatus

_TRIES = 5
_POLLS_BEFORE_RESTART = 3
"""A preemption can break the run a while before the API reports it, so a failure is not counted at once."""
_POLLS_TO_RECOVER = 40
"""An unhealthy slice gets this long. Google has given up on one that is `UNKNOWN`, so that is replaced sooner."""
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
class _Outcome:
    message: str
    workers: Workers
    reports: list[WorkerStatus]
    is_failure: bool = False
    frees_slice: bool = True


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
    """The slice was queued or running at the last poll."""
    _is_own: bool = field(default=False, init=False)
    _is_untouched: bool = field(default=False, init=False)
    """This process created the slice, and has started nothing on it."""
    _holds_results: bool = field(default=False, init=False)
    _has_started: bool = field(default=False, init=False)
    _must_start: bool = field(default=True, init=False)
    _broken_polls: int = field(default=0, init=False)
    _unhealthy_polls: int = field(default=0, init=False)
    _interruptions: int = field(default=0, init=False)
    _last_state: str = field(default="", init=False)

    def run(self) -> None:
        try:
            outcome = self._watch()
            (log.warning if outcome.is_failure else log.info)(outcome.message)
            if self.policy.supervise:
                log.info(f"Preemptions: {self.preemptions}. Failures of the job: {self.failures}.")
                self._clean_up(outcome)
            if outcome.is_failure:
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

    def _watch(self) -> _Outcome:
        errors = 0
        while True:
            try:
                if outcome := self._poll():
                    return outcome
                errors = 0
            except gcloud.GcloudError as error:
                errors += 1
                if errors >= self._allowed_errors():
                    raise
                if errors.bit_count() == 1:  # Warn at powers of two.
                    log.warning(f"{error}\nTrying again ({errors} in a row).")
            time.sleep(self.policy.poll)

    def _allowed_errors(self) -> float:
        """Return how many calls to gcloud may fail in a row."""
        is_queued = self._exists and self._last_state != "READY"
        if self._has_started or (is_queued and self.policy.supervise):
            return math.inf  # Wait out an outage or an expired login, since nobody else would free the slice.
        return _TRIES if self._exists else 1

    def _poll(self) -> _Outcome | None:
        """Take one step towards a ready slice with the job on it. Return an outcome once there is no more to do."""
        status = self.slice.describe()
        if self._exists and (status is None or status.ended_by_user):
            self._exists = False
            raise UserError(f"Somebody deleted the slice {self.slice.name}, so it is not created again.")
        if status is None:
            self._create()
            return None
        if status.state != self._last_state:
            log.info(f"The slice {self.slice.name} is {status.state}.")
            self._last_state = status.state
        if status.phase == "lost":
            self._replace(status)
        elif status.phase != "leaving" and not self._exists:
            self._reuse(status)
        if status.state == "STOPPED":
            raise UserError(f"The slice is stopped. Start it with `gcloud compute tpus tpu-vm start {status.node}`.")
        workers = Workers(self.slice, status.node, status.addresses)
        is_unhealthy = status.health_problem and status.phase in ("ready", "unusable")
        if is_unhealthy and not self._run_is_healthy(status, workers):
            self._await_recovery(status)
            return None
        self._unhealthy_polls = 0
        return self._check_run(workers) if status.phase == "ready" else None

    def _run_is_healthy(self, status: SliceStatus, workers: Workers) -> bool:
        """A run that is going or has finished outweighs the API's report of bad health."""
        try:
            states = {report.state for report in workers.run("status")} if status.phase == "ready" else {"idle"}
        except gcloud.GcloudError:
            return False
        return not states & {"idle", "failed", "interrupted", "stopped"}

    def _await_recovery(self, status: SliceStatus) -> None:
        """Wait for an unhealthy slice to recover. After that, Google's remedy is to delete it and create it again."""
        self._unhealthy_polls += 1
        if self._unhealthy_polls == 1:
            log.warning(f"The slice is unhealthy ({status.health_problem}). It is replaced unless it recovers.")
        if self._unhealthy_polls < (_POLLS_BEFORE_RESTART if status.state == "UNKNOWN" else _POLLS_TO_RECOVER):
            return
        if not self._is_own or not (self.job.outlives_slice or self._is_untouched) or self._holds_results:
            raise UserError(
                f"The slice stays unhealthy ({status.health_problem}), and its disks may hold results, so it is not "
                f"replaced. To give it up: {self.slice.hint('delete --force')}"
            )
        log.info("Replacing the slice.")
        self.slice.delete()
        self._exists, self._unhealthy_polls = False, 0
        self._create()

    def _create(self) -> None:
        log.info(f"Asking for the slice {self.slice.name}: {self.hardware.accelerator}, {self.hardware.tier}.")
        gcloud.run(self.slice.create_command(self.hardware, self.job.run_id))
        self._exists = self._is_own = self._is_untouched = self._must_start = True
        self._last_state, self._interruptions = "", 0

    def _reuse(self, status: SliceStatus) -> None:
        wanted = self.hardware
        if (status.accelerator, status.tier) != (wanted.accelerator, wanted.tier):
            raise UserError(
                f"The slice {self.slice.name} exists as {status.accelerator}, {status.tier}, and you asked for "
                f"{wanted.accelerator}, {wanted.tier}. Ask for what it is, or name another with --slice."
            )
        self._exists, self._is_own = True, status.created_for == self.job.run_id
        log.info("Reusing it." + ("" if self._is_own else " It was not created for this run, so it will not be freed."))
        if status.runtime != wanted.runtime or wanted.flags or wanted.gives_notice:
            log.warning(
                f"It stays as it was created, with {status.runtime}: --runtime, --create-flag and --maintenance-notice "
                "do not apply."
            )

    def _replace(self, status: SliceStatus) -> None:
        was_in_use, self._exists = self._exists, False
        if status.created_for is None and not self._is_own:
            raise UserError(
                f"The slice is {status.state}, and launch did not create it. Delete it, and launch again: "
                + self.slice.hint("delete --force")
            )
        if self._has_started and not self.job.outlives_slice:
            raise UserError(
                f"The slice is {status.state}, and the run's only folder was on it, so the run cannot go on. "
                "Launch it with --bucket to outlive that."
            )
        if was_in_use and status.state == "FAILED":
            reason = gcloud.explain(status.error, otherwise="The request for the slice failed.")
            if not self._has_started:
                self.slice.delete()  # A failed request still counts against the quota.
                raise UserError(reason)
            log.warning(reason)
        elif was_in_use:
            self.preemptions += 1
            log.info(f"Preemption {self.preemptions}.")
        self.slice.delete()
        self._create()

    def _check_run(self, workers: Workers) -> _Outcome | None:
        """On a ready slice, start, restart or keep watching the run, according to the workers' states."""
        reports = workers.run("status")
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
            return _Outcome("The run was stopped with `stop`.", workers, reports, frees_slice=False)
        if self._must_start:
            is_going = "running" in states and not is_broken
            return self._take_over(workers, reports) if is_going else self._start(workers, reports)
        if is_broken:
            return self._restart_broken_run(workers, reports)
        if "running" in states:
            return None
        if states == {"finished"}:
            return _Outcome(f"The run has finished. Its folder is {self.job.run_dir}.", workers, reports)
        if any(report.detail.endswith(_TIME_LIMIT) for report in reports):
            return _Outcome(f"The run reached {_TIME_LIMIT}. The same command goes on from there.", workers, reports)
        return self._restart_broken_run(workers, reports)

    def _take_over(self, workers: Workers, reports: list[WorkerStatus]) -> _Outcome | None:
        if any(report.bundle_id != self.bundle_id for report in reports):
            log.warning("Your files have changed since the run was started. It gets the changes at its next start.")
        return self._note_running("The run is already going", workers, reports)

    def _restart_broken_run(self, workers: Workers, reports: list[WorkerStatus]) -> _Outcome | None:
        self._broken_polls += 1
        if self._broken_polls < _POLLS_BEFORE_RESTART:
            return None
        # When one worker is interrupted, the others fail too. That is not the job's fault.
        if outside := [report for report in reports if report.state in ("stopped", "interrupted", "idle")]:
            self._interruptions += 1
            log.info(f"The run was interrupted from outside: {outside[0]}.")
            if self._interruptions >= _MAX_INTERRUPTIONS:
                message = f"Something on this slice has ended the run {self._interruptions} times."
                return _Outcome(f"{message}\n{outside[0].last_lines()}", workers, reports, is_failure=True)
        elif outcome := self._count_failure(workers, reports):
            return outcome
        return self._start(workers, reports)

    def _count_failure(self, workers: Workers, reports: list[WorkerStatus]) -> _Outcome | None:
        failed = longest_log([report for report in reports if report.state == "failed"])
        message = f"The job failed on {failed}\n{failed.last_lines()}"
        self.failures += 1
        if self.policy.supervise and self.failures < self.policy.max_failures:
            log.warning(f"{message}\nThat is failure {self.failures} of {self.policy.max_failures}.")
            return None
        return _Outcome(message, workers, reports, is_failure=True)

    def _start(self, workers: Workers, reports: list[WorkerStatus]) -> _Outcome | None:
        self._must_start = True
        if any(report.state == "running" for report in reports):
            workers.run("abort")
        log.info(f"Copying the files to {len(workers.addresses)} worker(s) and installing.")
        reports = workers.install(self.staging)
        if any(report.state == "failed" for report in reports):
            return self._count_failure(workers, reports)
        self._is_untouched = False
        reports = workers.start(self.job.start_settings(self.bundle_id))
        if not self.policy.supervise and any(report.state == "failed" for report in reports):
            return self._count_failure(workers, reports)
        return self._note_running("Started the run", workers, reports)

    def _note_running(self, words: str, workers: Workers, reports: list[WorkerStatus]) -> _Outcome | None:
        self._has_started, self._must_start, self._broken_polls = True, False, 0
        message = f"{words}. To watch it: {self.slice.hint('logs --follow')}"
        if not self.policy.supervise:
            return _Outcome(message, workers, reports)
        log.info(message)
        return None

    def _clean_up(self, outcome: _Outcome) -> None:
        if outcome.is_failure and any(report.state == "running" for report in outcome.reports):
            self._best_effort(lambda: outcome.workers.run("abort"), "Some workers may still be running")
        if results := [folder for report in outcome.reports for folder in report.results]:
            log.info(f"The slice is kept, because it holds the only copy of {', '.join(results)}.")
        elif outcome.frees_slice and self._is_own and not self.policy.keep:
            self._best_effort(lambda: self._save_logs(outcome), "The logs were not saved")
            self._free()

    def _save_logs(self, outcome: _Outcome) -> None:
        failed = [report for report in outcome.reports if report.state == "failed"]
        for number in sorted({longest_log(group).number for group in (outcome.reports, failed) if group}):
            file = _LOG_FOLDER / f"{self.slice.name}-{time.strftime('%Y%m%d-%H%M%S')}-worker-{number}.log"
            claim(locate(file), "The log's name", [], is_own=lambda _: False)  # The time in its name makes it new.
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(gcloud.run(outcome.workers.log_command(number, lines=None)), encoding="utf-8")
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
    def _best_effort(action: Callable[[], object], consequence: str) -> None:
        """Run an action whose failure must not keep the slice from being freed."""
        try:
            action()
        except (UserError, OSError) as error:
            log.warning(f"{consequence}: {first_line(error)}")
