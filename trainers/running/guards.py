"""What ends a run from outside the loop: signals, the time limit, and the watchdog."""

import contextlib
import faulthandler
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

HANG_EXIT_STATUS = 3


@contextlib.contextmanager
def handling_signals(numbers: list[int], handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()  # only it may handle signals
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    handled = [number for number in numbers if is_main and not (under_nohup and number == signal.SIGHUP)]
    previous = {number: signal.signal(number, handler) for number in handled}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


class StopRequest:
    """Notes SIGTERM, SIGHUP, Ctrl-C and the time limit, for the loop to act on between updates."""

    def __init__(self, time_limit: float | None) -> None:
        self._deadline = None if time_limit is None else time.monotonic() + time_limit
        self._signal: str | None = None

    @property
    def reason(self) -> str | None:
        is_late = self._deadline is not None and time.monotonic() >= self._deadline
        return self._signal or ("trainer.time_limit" if is_late else None)

    def listening(self) -> contextlib.AbstractContextManager[None]:
        return handling_signals([signal.SIGINT, signal.SIGTERM, signal.SIGHUP], self._note)

    def _note(self, number: int, _: FrameType | None) -> None:
        self._signal = "Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        # Not through the log: the interrupted code may hold its lock.
        with contextlib.suppress(OSError):  # nobody may be reading any more
            os.write(2, f"\n{self._signal}: finishing this update and saving. Ctrl-C now exits at once.\n".encode())


class Watchdog:
    """Turns a wait without end into a stack dump and an exit, so that the job can be restarted."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._last_progress = time.monotonic()

    def note_progress(self) -> None:
        self._last_progress = time.monotonic()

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
        while not done.wait(self._last_progress + timeout - time.monotonic()):
            if time.monotonic() - self._last_progress >= timeout:
                faulthandler.dump_traceback(2)
                print(
                    f"error: No progress for {timeout:g} s while {activity}; the stacks are above. The same command "
                    "goes on from the last save. If it was only slow, raise trainer.watchdog_timeout.",
                    file=sys.__stderr__,
                    flush=True,
                )
                os._exit(HANG_EXIT_STATUS)
