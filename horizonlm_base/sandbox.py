"""A subprocess that limits the time and memory of calls on untrusted input, such as chat templates and patterns.

Nothing within a process can stop `'a' * 10**10` or `9**9**9`, and only its main thread takes signals. The kernel's
limits on another process hold for any operation, whichever thread makes the call.
"""

import atexit
import contextlib
import importlib
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

import psutil

from horizonlm_base import ROOT
from horizonlm_base.errors import UserError

T = TypeVar("T")
MEMORY_LIMIT = 2**30
_PYTHON_PATH = os.pathsep.join(str(entry or ROOT) for entry in sys.path)


class LimitExceeded(Exception):
    """A limit was passed. The message is a sentence without its subject, as in "is larger than the limit of …"."""


class Sandbox:
    """A subprocess that starts with the first call, and imports `modules` before any limit applies."""

    _running: tuple[subprocess.Popen, Connection] | None

    def __init__(self, *modules: str) -> None:
        self._modules = modules
        self._forget()
        os.register_at_fork(after_in_child=self._forget)
        atexit.register(self._stop)

    def call(self, seconds: float, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function` in the subprocess. The function, its arguments and its result must pickle.

        It gets `seconds` of processor time, and one more second for each MiB of its arguments.
        """
        request = pickle.dumps((function, arguments))
        seconds += len(request) / 2**20
        with self._lock:
            result, error = self._exchange(seconds, request)
        if error:
            raise error
        return result

    def _exchange(self, seconds: float, request: bytes) -> tuple[Any, Exception | None]:
        for _ in range(2):  # the system may have ended the process since the last call
            process, connection = self._running = self._running or self._start()
            try:
                connection.send_bytes(pickle.dumps((seconds, request)))
                return connection.recv()
            except (EOFError, OSError):
                status = process.wait()
                self._stop()
            except BaseException:  # after an interruption, the next call would get this one's reply
                self._stop()
                raise
            if status == -signal.SIGPROF:
                raise LimitExceeded(f"runs for longer than its limit of {seconds:.2g} s of processor time")
        raise LimitExceeded(f"has twice ended the process that limits its time and memory, with status {status}")

    def _start(self) -> tuple[subprocess.Popen, Connection]:
        ours, theirs = Pipe()
        command = [sys.executable, "-P", "-c", f"import {__name__} as m; m.serve({theirs.fileno()}, {self._modules})"]
        environment = os.environ | {"PYTHONPATH": _PYTHON_PATH, "OPENBLAS_NUM_THREADS": "1"}
        quiet: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        with theirs:
            try:
                return subprocess.Popen(command, pass_fds=[theirs.fileno()], env=environment, **quiet), ours
            except OSError as error:
                raise UserError(f"Cannot start {sys.executable}: {error}. Free some memory or processes.") from error

    def _stop(self) -> None:
        if self._running:
            (process, connection), self._running = self._running, None
            connection.close()
            process.kill()
            process.wait()

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._running = None


def serve(descriptor: int, modules: Sequence[str]) -> None:
    """Answer calls in the subprocess, until an `EOFError` shows that the parent is gone."""
    # Ctrl-C and a shutdown reach every process, and a run needs this one until it has saved.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for module in modules:
        importlib.import_module(module)
    with contextlib.suppress(ValueError, OSError):  # a lower limit holds already, or the system has none
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MEMORY_LIMIT,) * 2)
    connection = Connection(descriptor)
    while True:
        connection.send_bytes(_answer(*connection.recv()))


def restart_timer() -> None:
    """Give the current sandboxed call its whole time limit again, for a call that has several parts."""
    seconds = signal.getitimer(signal.ITIMER_PROF)[1]
    signal.setitimer(signal.ITIMER_PROF, seconds, seconds)


def _answer(seconds: float, request: bytes) -> bytes:
    try:
        function, arguments = pickle.loads(request)
        signal.setitimer(signal.ITIMER_PROF, seconds, seconds)
        return pickle.dumps((function(*arguments), None))
    except MemoryError:
        failure: Exception = LimitExceeded(f"needs more memory than the limit of {MEMORY_LIMIT // 2**30} GiB")
    except RecursionError:
        failure = LimitExceeded(
            f"is nested too deeply, or refers to itself: the limit is {sys.getrecursionlimit():,} calls"
        )
    except Exception as error:
        failure = error.with_traceback(None)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return pickle.dumps((None, failure))
