"""Ending a run, or a call, that hangs."""

import _thread
import contextlib
import contextvars
import ctypes
import dis
import faulthandler
import functools
import os
import signal
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from types import FrameType
from typing import TypeVar

from horizonlm_base.interactive import is_interactive

HANG_EXIT_STATUS = 3
_TICKS, _LONGEST_TICK = 10, 1.0
_SHORTEST_PAUSE = 0.002
_SECONDS_TO_EXIT = 5
_has_interrupted = threading.Event()
T = TypeVar("T")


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


class TimeIsUp(Exception):
    """A call has outlasted its limit."""


class _Interrupt(BaseException):
    """No `Exception`, which the code that hangs is likelier to catch."""


def call_within(seconds: float | None, function: Callable[[], T]) -> T:
    """Raises `TimeIsUp` after that long, whatever the function catches. Limits may lie within each other."""
    if seconds is None:
        return function()
    is_main = threading.current_thread() is threading.main_thread()
    return _call_until_signalled(seconds, function) if is_main else _call_in_a_thread(seconds, function)


def _call_until_signalled(seconds: float, function: Callable[[], T]) -> T:
    """The function stays on the main thread and keeps `SIGALRM`, since libraries set their own limits with that."""
    done, is_late, main, tracer = threading.Event(), threading.Event(), threading.get_ident(), sys.gettrace()

    def signal_when_late() -> None:
        pause = seconds
        while not done.wait(pause):  # ever faster, as a function may try again from within its `except`
            is_late.set()
            signal.pthread_kill(main, signal.SIGVTALRM)
            pause = max(min(pause, _LONGEST_TICK) / 2, _SHORTEST_PAUSE)

    signal.signal(signal.SIGVTALRM, _interrupt)  # for good, since by default a late signal would end the process
    threading.Thread(target=signal_when_late, daemon=True).start()
    try:
        return _interruptible(function, is_late)
    finally:
        done.set()
        if is_late.is_set():
            sys.settrace(tracer)
            _has_interrupted.set()
            raise TimeIsUp from None  # also in place of what the function made of the interruption


def _interruptible(function: Callable[[], T], is_late: threading.Event) -> T:
    """Its frame tells `_interrupt` how much of the stack is late."""
    return function()


def _interrupt(_: int, frame: FrameType | None) -> None:
    stack = [each for each, _ in traceback.walk_stack(frame)]
    while stack and not (stack[-1].f_code is _interruptible.__code__ and stack[-1].f_locals["is_late"].is_set()):
        stack.pop()
    for late in stack:
        _trace(late)
    if stack:
        raise _Interrupt


def _trace(frame: FrameType) -> None:
    frame.f_trace = functools.partial(_interrupt_again)
    sys.settrace(lambda *_: None)


def _interrupt_again(frame: FrameType, event: str, _: object) -> None:
    """At the first line after the interruption was swallowed, as by a bare `except:`. Clean-ups run undisturbed."""
    enters_handler = dis.opname[frame.f_code.co_code[frame.f_lasti]] == "PUSH_EXC_INFO"
    if event == "line" and not enters_handler and not isinstance(sys.exception(), _Interrupt):
        weakref.finalize(frame.f_trace, _trace, frame)  # Python drops a tracer that raises
        raise _Interrupt


def _call_in_a_thread(seconds: float, function: Callable[[], T]) -> T:
    """No signal reaches the calling thread, so it waits for another one, which it can leave behind."""
    outcome: Future[T] = Future()

    def call() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=contextvars.copy_context().run, args=[call], daemon=True)
    thread.start()
    thread.join(seconds)
    if outcome.done():
        return outcome.result()
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(_Interrupt))
    _has_interrupted.set()
    raise TimeIsUp


def exit_soon(status: int) -> int:
    """For the end of a command. A call that timed out may have left threads, which Python would wait for."""
    if status and _has_interrupted.is_set():
        sys.stdout.flush()
        timer = threading.Timer(_SECONDS_TO_EXIT, os._exit, [status])
        timer.daemon = True
        timer.start()
    return status
