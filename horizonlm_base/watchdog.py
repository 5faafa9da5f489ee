"""Timeouts: a watchdog that ends a run that hangs, and a time limit for a single call."""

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
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from types import FrameType
from typing import TypeVar

from horizonlm_base.activity import describe_activities, doing
from horizonlm_base.errors import is_interactive

HANG_EXIT_STATUS = 3
_TICKS, _LONGEST_TICK = 10, 1.0
_BUSY_SHARE = 0.1  # This much of one core is more than the background threads of a waiting process take.
_LONGEST_COMPUTATION = 3600  # A host that waits for another may keep a core busy too.
_SHORTEST_PAUSE = 0.002
_SECONDS_TO_EXIT = 5
_ADVICE = "The same command goes on from the last save. If it was only slow, raise trainer.watchdog_timeout."
_has_interrupted = threading.Event()
T = TypeVar("T")


class Watchdog:
    """Dumps all stacks and exits if a watched activity makes no progress, so that the job can be restarted.

    It is progress when an activity within it begins, ends or gets further. A notebook is interrupted and not ended.
    """

    def __init__(self, timeout: float | None, advice: str = _ADVICE) -> None:
        self._timeout, self._advice = timeout, advice
        self._idle_ticks = 0

    def note_progress(self) -> None:
        self._idle_ticks = 0

    @contextlib.contextmanager
    def watching(self, activity: str, computes: bool = False) -> Iterator[None]:
        """If the block `computes`, as a compiler does, a busy processor counts as progress for up to an hour."""
        done = threading.Event()
        self.note_progress()
        with doing(activity):
            if self._timeout is not None:
                arguments = self._timeout, _LONGEST_COMPUTATION * computes, done
                threading.Thread(target=self._watch, args=arguments, daemon=True).start()
            try:
                yield
            finally:
                done.set()

    def _watch(self, timeout: float, longest_computation: float, done: threading.Event) -> None:
        # Time is counted in ticks and not by a clock, so that a suspended process has waited for one tick only.
        tick = min(_LONGEST_TICK, timeout / _TICKS)
        state, busy_ticks, cpu_time = describe_activities(), 0, time.process_time()
        while not done.wait(tick):
            last_state, state = state, describe_activities()
            last_cpu_time, cpu_time = cpu_time, time.process_time()
            if state != last_state:
                self._idle_ticks = busy_ticks = 0
            elif cpu_time - last_cpu_time > _BUSY_SHARE * tick and busy_ticks * tick < longest_computation:
                self._idle_ticks, busy_ticks = 0, busy_ticks + 1
            else:
                self._idle_ticks += 1
            if self._idle_ticks * tick >= timeout:
                faulthandler.dump_traceback(2)
                message = f"error: No progress for {timeout:g} s while {state}; the stacks are above. {self._advice}"
                print(message, file=sys.stderr if is_interactive() else sys.__stderr__, flush=True)
                if is_interactive():
                    _thread.interrupt_main()
                    return
                os._exit(HANG_EXIT_STATUS)


class CallTimeout(Exception):
    """A call took longer than its limit."""


class _Interrupt(BaseException):
    """Unwinds a call that has timed out. It is a `BaseException`, so that `except Exception` does not catch it."""


def call_within(seconds: float | None, function: Callable[[], T]) -> T:
    """Call `function`, and raise `CallTimeout` after `seconds`, whatever it catches. Such calls may be nested."""
    if seconds is None:
        return function()
    is_main = threading.current_thread() is threading.main_thread()
    return _call_until_signalled(seconds, function) if is_main else _call_in_a_thread(seconds, function)


def _call_until_signalled(seconds: float, function: Callable[[], T]) -> T:
    """Interrupt the call with `SIGVTALRM`. It keeps the main thread and `SIGALRM`, which libraries use themselves."""
    done, is_late, main, tracer = threading.Event(), threading.Event(), threading.get_ident(), sys.gettrace()

    def signal_when_late() -> None:
        pause = seconds
        while not done.wait(pause):  # signal ever faster, as the function may retry inside its `except`
            is_late.set()
            signal.pthread_kill(main, signal.SIGVTALRM)
            pause = max(min(pause, _LONGEST_TICK) / 2, _SHORTEST_PAUSE)

    signal.signal(signal.SIGVTALRM, _interrupt)  # never restored, since a late signal would then end the process
    threading.Thread(target=signal_when_late, daemon=True).start()
    try:
        return _interruptible(function, is_late)
    finally:
        done.set()
        if is_late.is_set():
            sys.settrace(tracer)
            _has_interrupted.set()
            raise CallTimeout from None  # this replaces whatever the function raised or returned


def _interruptible(function: Callable[[], T], is_late: threading.Event) -> T:
    """Call `function`. This frame shows `_interrupt` where the timed call begins on the stack."""
    return function()


def _interrupt(_: int, frame: FrameType | None) -> None:
    """Handle the signal: raise `_Interrupt` within a call that is late, and trace its frames in case they catch it."""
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
    """Raise again at the first line after a bare `except:` has swallowed the interrupt. Clean-ups run undisturbed."""
    enters_handler = dis.opname[frame.f_code.co_code[frame.f_lasti]] == "PUSH_EXC_INFO"
    if event == "line" and not enters_handler and not isinstance(sys.exception(), _Interrupt):
        weakref.finalize(frame.f_trace, _trace, frame)  # Python drops a tracer that raises
        raise _Interrupt


def _call_in_a_thread(seconds: float, function: Callable[[], T]) -> T:
    """Run the call in a thread that can be abandoned, since signals reach only the main thread."""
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
    interrupt(thread)
    raise CallTimeout


def interrupt(thread: threading.Thread) -> None:
    """Unwind a thread that is given up, as soon as it runs Python code again."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(_Interrupt))
    _has_interrupted.set()


def exit_soon(status: int) -> int:
    """Make sure that a failed command exits, even if a call that timed out has left threads. Return `status`."""
    if status and _has_interrupted.is_set():
        sys.stdout.flush()
        timer = threading.Timer(_SECONDS_TO_EXIT, os._exit, [status])
        timer.daemon = True
        timer.start()
    return status
