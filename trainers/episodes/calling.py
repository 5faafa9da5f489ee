"""Calling the user's tools and environments: many at a time, whether plain or `async`, each within a time limit."""

import asyncio
import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, cast

from horizonlm_base.errors import log
from horizonlm_base.threads import Inbox, Worker, in_background
from horizonlm_base.watchdog import CallTimeout, call_within

T = TypeVar("T")
MAIN_THREAD_ADVICE = "Set trainer.tool_concurrency=1, which runs plain functions in the main thread."
_WRONG_THREAD = re.compile("signal only works in main thread|SQLite objects created in a thread|no current event loop")
_USES_THE_PROCESS = re.compile(r"SIGALRM|redirect_stdout|sys\.stdout\s*=[^=]|chdir\(|get_event_loop\(\)\.run_until")
"""Tools for TRL often limit their time by a signal or capture what is printed, which is safe in no other thread."""
_UNWINDING_SECONDS = 1.0


class Caller:
    """With a `limit` of 1, plain functions run in the main thread, which must be serving `inbox`."""

    def __init__(self, limit: int, seconds: float | None) -> None:
        self.inbox, self.seconds = Inbox(), seconds
        self._is_serial, self._slots = limit == 1, asyncio.Semaphore(limit)

    def wait_for(self, coroutine: Coroutine[Any, Any, T]) -> T:
        future = in_background(coroutine)
        try:
            return self.inbox.serve_until(future)
        finally:
            future.cancel()

    def thread_for(self, code: Callable[..., Any]) -> "CallThread":
        return CallThread(self.inbox if self._is_serial or _keeps_to_main_thread(inspect.getmodule(code)) else None)

    async def __call__(self, function: Callable[[], Any], thread: "CallThread") -> Any:
        """Return the function's result. Raise what it raises, or `CallTimeout`."""
        async with self._slots:
            try:
                is_async = inspect.iscoroutinefunction(function)
                result = function() if is_async else await thread.call(function, self.seconds)
                return await _within(self.seconds, result) if inspect.isawaitable(result) else result
            except asyncio.CancelledError as error:
                if cast(asyncio.Task, asyncio.current_task()).cancelling():
                    raise
                raise RuntimeError("something that it awaited was cancelled") from error


class CallThread:
    """Runs plain calls in one thread, which libraries such as SQLite demand of an object's methods."""

    def __init__(self, main: Inbox | None) -> None:
        self._main = main
        self._worker: Worker | None = None

    async def call(self, function: Callable[[], T], seconds: float | None) -> T:
        if self._main:
            return await asyncio.wrap_future(self._main.submit(functools.partial(call_within, seconds, function)))
        worker = self._worker = self._worker or Worker()
        try:
            return await _within(seconds, asyncio.wrap_future(worker.submit(function)))
        except (CallTimeout, asyncio.CancelledError):
            worker.interrupt()
            self._worker = None
            try:  # The thread is kept, unless the call is stuck outside Python.
                await _within(_UNWINDING_SECONDS, asyncio.wrap_future(worker.submit(lambda: None)))
                self._worker = worker
            finally:
                if self._worker is None:
                    worker.close()
            raise

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None


async def _within(seconds: float | None, pending: Any) -> Any:
    try:
        async with asyncio.timeout(seconds) as limit:
            return await pending
    except TimeoutError:
        if limit.expired():  # Otherwise the call has raised it, as for a socket.
            raise CallTimeout from None
        raise


def needs_main_thread(error: BaseException | None) -> bool:
    """A library may wrap Python's own complaint, as math-verify does."""
    return error is not None and (bool(_WRONG_THREAD.search(str(error))) or needs_main_thread(error.__context__))


@functools.cache
def _keeps_to_main_thread(module: Any) -> bool:
    with contextlib.suppress(OSError, TypeError):  # A notebook has no source.
        if found := _USES_THE_PROCESS.search(inspect.getsource(module)):
            log.info(f"The plain tools of {module.__file__} run one at a time, since it has `{found[0].strip()}`.")
            return True
    return False
