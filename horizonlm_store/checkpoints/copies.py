"""Copies of checkpoints, made in the background: to the Hub and to `persist_root`. A failure never ends training."""

import threading
from collections.abc import Callable

from horizonlm_base.errors import UserError, log
from horizonlm_base.location import Location
from configs.schema import CheckpointConfig
from horizonlm_store.checkpoints.checkpoint import METADATA, Checkpoint, DamagedCheckpoint
from horizonlm_store.checkpoints.retention import Owner, best_first, scores_of


class Copier:
    """Copies checkpoints in order. One that fails stays pending, and is tried again with the next."""

    def __init__(
        self, copy: Callable[[Checkpoint], None], destination: object, newest_only: bool, verb: str = "copied to"
    ) -> None:
        self._copy, self._done, self._newest_only = copy, f"{verb} {destination}", newest_only
        self._pending: list[Checkpoint] = []
        self._lock = threading.Lock()
        self._worker: threading.Thread | None = None

    def submit(self, *checkpoints: Checkpoint) -> None:
        with self._lock:
            if self._newest_only:
                del self._pending[1 if self._worker else 0 :]
            self._pending += checkpoints[-1:] if self._newest_only else checkpoints
            if self._worker is None:
                self._worker = threading.Thread(target=self._work, name="checkpoint copies", daemon=True)
                self._worker.start()

    def pending(self) -> set[Location]:
        """List the checkpoints that are not yet copied, which must not be deleted."""
        with self._lock:
            return {checkpoint.location for checkpoint in self._pending}

    def finish(self, wait: bool) -> str | None:
        """Return a message if any checkpoint is still to be copied."""
        if wait and (worker := self._worker):
            worker.join()
        left = len(self.pending())
        return f"{left} checkpoint(s) have not been {self._done}. The same command catches up." if left else None

    def _work(self) -> None:
        while checkpoint := self._next():
            try:
                self._copy(checkpoint)
            except DamagedCheckpoint as error:
                log.warning(f"{error.finding} It is not {self._done}.")
            except Exception as error:  # whatever the cause, it is reported and training goes on
                reason = error if isinstance(error, UserError) else repr(error)
                log.warning(f"Step {checkpoint.step} was not {self._done}, and is kept. {reason}")
                with self._lock:
                    self._worker = None
                return
            with self._lock:
                self._pending.remove(checkpoint)

    def _next(self) -> Checkpoint | None:
        with self._lock:
            if not self._pending:
                self._worker = None
            return self._pending[0] if self._pending else None


def mirror_newest(
    parent: Location, owner: Owner, config: CheckpointConfig | None = None, before: Callable[[], None] = lambda: None
) -> Copier:
    """Make a copier that keeps the newest checkpoint in `parent`, and the best if `config` keeps that.

    The one before is removed only once the new one is complete.
    """
    ranking = config if config and config.keep_best else None

    def copy(checkpoint: Checkpoint) -> None:
        target = Checkpoint.at_step(parent, checkpoint.step)
        if target.is_committed() and (target.location / METADATA).read() == (checkpoint.location / METADATA).read():
            return
        checkpoint.verify()
        owner.claim(target, "trainer.checkpoint.persist_root")
        before()
        checkpoint.copy_to(target)
        own = owner.own(parent)
        best = best_first(scores_of(own, ranking), ranking)[:1] if ranking else []
        for other in own:
            if other.step < checkpoint.step and other.step not in best:
                other.remove()

    return Copier(copy, parent, newest_only=not ranking)
