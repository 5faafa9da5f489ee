"""Ending a run, or a call, that hangs."""

import _thread
import contextlib
import faulthandler
import functools
import os
import signal
import sys
import threading
from collections.abc import Iterator

from horizonlm_base.errors import log
from horizonlm_base.interactive import is_interactive

HANG_EXIT_STATUS = 3
_TICKS, _LONGEST_TICK = 10, 1.0
_SECONDS_TO_EXIT = 5
_has_interrupted = threading.Event()


class Watchdog:
    """Turns a wait without end into a stack dump and an exit, so that the job can be restarted.

    A notebook is interrupted instead.
    """

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._idle_ticks = 0

    def note_progress(self) -> None:
        self._idle_ticks = 0

    @contextlib.contextmanager
    def watching(self, activity: str) -> Iterator[None]:
        done = threading.Event()
        self.note_progress()
        if self._timeout is not None:
            threading.Thread(target=self._watch, args=(activity, self._timeout, done), daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _watch(self, activity: str, timeout: float, done: threading.Event) -> None:
        # Time is counted in ticks and not by a clock, so that a suspended process has waited for one tick only.
        tick = min(_LONGEST_TICK, timeout / _TICKS)
        while not done.wait(tick):
            self._idle_ticks += 1
            if self._idle_ticks * tick >= timeout:
                faulthandler.dump_traceback(2)
                print(
                    f"error: No progress for {timeout:g} s while {activity}; the stacks are above. The same command "
                    "goes on from the last save. If it was only slow, raise trainer.watchdog_timeout.",
                    file=sys.__stderr__,
                    flush=True,
                )
                if is_interactive():
                    _thread.interrupt_main()
                    return
                os._exit(HANG_EXIT_STATUS)


class TimeIsUp(BaseException):
    """No `Exception`, which the code that hangs may catch."""


@contextlib.contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """Raises `TimeIsUp` inside the block. That stays on the main thread and keeps `SIGALRM`, which libraries use."""
    if seconds is None or threading.current_thread() is not threading.main_thread():
        if seconds is not None:
            _warn_of_no_limit()
        yield
        return
    done, main = threading.Event(), threading.get_ident()

    def interrupt(*_: object) -> None:
        if not done.is_set():
            _has_interrupted.set()
            raise TimeIsUp

    def wait() -> None:
        pause = seconds
        while not done.wait(pause):  # again and again, in case it is caught
            signal.pthread_kill(main, signal.SIGVTALRM)
            pause = _LONGEST_TICK

    before, timer = signal.signal(signal.SIGVTALRM, interrupt), threading.Thread(target=wait, daemon=True)
    timer.start()
    try:
        yield
    finally:
        done.set()
        timer.join()
        signal.signal(signal.SIGVTALRM, before)


def exit_soon(status: int) -> int:
    """For the end of a command. A call that timed out may have left threads, which Python would wait for."""
    if _has_interrupted.is_set():
        sys.stdout.flush()
        timer = threading.Timer(_SECONDS_TO_EXIT, os._exit, [status])
        timer.daemon = True
        timer.start()
    return status


@functools.cache
def _warn_of_no_limit() -> None:
    log.warning("Outside the main thread no call can be interrupted, so only trainer.watchdog_timeout limits one.")
