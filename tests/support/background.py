"""A command in a process of its own, which a test can signal. It starts from one that has the slow imports done."""

import atexit
import contextlib
import importlib
import multiprocessing
import os
import sys
import tempfile
from multiprocessing import forkserver
from pathlib import Path

_SLOW_IMPORTS = ["trainers.runner.lifecycle", "transformers.models.auto.tokenization_auto"]


def start(module, arguments, out, err, environment=None):
    """Run `module.main(arguments)` with the present environment, and its output in two files."""
    forkserver.set_forkserver_preload(_SLOW_IMPORTS)
    with contextlib.chdir(Path(__file__).parents[2]):  # and not in a test's own checkout
        forkserver.ensure_running()
    for file in (out, err):
        file.write_text("")
    process = multiprocessing.get_context("forkserver").Process(
        target=_run, args=(module, list(map(str, arguments)), dict(environment or os.environ), out, err)
    )
    process.start()
    return process


def _run(module, arguments, environment, out, err):
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    for descriptor, file in enumerate((out, err), start=1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_APPEND), descriptor)
    try:
        sys.exit(importlib.import_module(module).main(arguments))
    finally:
        atexit._run_exitfuncs()  # as at the end of a command; multiprocessing would leave them out


class Command:
    """As much of `subprocess.Popen` as the tests use, with both outputs together."""

    def __init__(self, module, arguments, environment):
        self._output = tempfile.NamedTemporaryFile("r")  # noqa: SIM115 (it lasts as long as this object)
        self._process = start(module, arguments, *[Path(self._output.name)] * 2, environment)
        self.pid, self.kill, self.stdout = self._process.pid, self._process.kill, self._output

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def send_signal(self, number):
        os.kill(self.pid, number)

    def wait(self, timeout=None):
        self._process.join(timeout)
        assert self.returncode is not None, self._output.read()
        return self.returncode

    def communicate(self, timeout=None):
        self.wait(timeout)
        return self._output.read(), None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.wait()
