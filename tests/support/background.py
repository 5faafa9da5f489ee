"""A command in a process of its own, which a test can signal. It starts from one that has the slow imports done."""

import importlib
import multiprocessing
import os
import sys
import tempfile
from multiprocessing import forkserver


def start(module, arguments, out, err):
    """Run `module.main(arguments)` with the present environment, and its output in two files."""
    forkserver.set_forkserver_preload(["optax", "hydra", "httpx2", "pydantic.main"])
    for file in (out, err):
        file.write_text("")
    process = multiprocessing.get_context("forkserver").Process(
        target=_run, args=(module, [str(argument) for argument in arguments], dict(os.environ), out, err)
    )
    process.start()
    return process


def _run(module, arguments, environment, out, err):
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    for descriptor, file in enumerate((out, err), start=1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.exit(importlib.import_module(module).main(arguments))
