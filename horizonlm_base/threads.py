"""Handing calls to one particular thread, and coroutines to the process's event loop."""

import asyncio
import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from horizonlm_base.watchdog import interrupt

T = TypeVar("T")


class Inbox:
    """Calls from any thread, which run in turn in the thread that serves them."""

    def __init__(self) -> None:
        self._calls = queue.SimpleQueue[Callable[[], object] | Future]()

    def post(self, call: Callable[[], object]) -> None:
        """What `call` raises ends `serve_until`."""
        self._calls.put(call)

    def submit(self, call: Callable[[], T]) -> Future[T]:
        future = Future[T]()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except StopIteration as error:  # asyncio's futures refuse to hold this one.
                    future.set_exception(RuntimeError(repr(error)).with_traceback(error.__traceback__))
                except (Exception, SystemExit) as error:
                    future.set_exception(error)

        self.post(run)
        return future

    def serve_until(self, future: Future[T]) -> T:
        """Run the calls that arrive before `future` is done, and return its result."""
        future.add_done_callback(self._calls.put)
        while (call := self._calls.get()) is not future:
            if callable(call):  # Otherwise it is the future of an earlier wait that was broken off.
                call()
        return future.result()


class Worker(Inbox):
    """An inbox with a thread of its own. Unlike a pool's thread, one that hangs cannot keep the process alive."""

    def __init__(self) -> None:
        super().__init__()
        self._closed = Future[None]()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def interrupt(self) -> None:
        """Unwind the call that is running. The thread then goes on with the next."""
        interrupt(self._thread)

    def close(self) -> None:
        self._closed.set_result(None)

    def _serve(self) -> None:
        while not self._closed.done():
            with contextlib.suppress(BaseException):
                self.serve_until(self._closed)


def in_background(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(coroutine, _event_loop())


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One event loop serves the run, as a client's connections need. It has a thread, as a notebook has a loop too."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with contextlib.suppress(SystemExit):  # A task that exits passes it on to its awaiter, and ends the loop.
                loop.run_forever()

    threading.Thread(target=run, daemon=True).start()
    return loop
