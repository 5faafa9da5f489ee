"""Temporary folders that a killed process does not leave behind for ever."""

import contextlib
import fcntl
import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Self

_EXCLUSIVE = fcntl.LOCK_EX | fcntl.LOCK_NB


class Scratch:
    """A temporary folder that its process keeps locked. Making one removes the unlocked ones with the same `prefix`."""

    def __init__(self, parent: Path | None = None, prefix: str = "horizonlm-scratch-") -> None:
        parent = parent or Path(tempfile.gettempdir())
        for folder in parent.glob(f"{prefix}*"):
            with contextlib.suppress(OSError):  # it is in use, gone already or another user's, or nothing can tell
                descriptor = os.open(folder, os.O_RDONLY)
                try:
                    fcntl.flock(descriptor, _EXCLUSIVE)
                    shutil.rmtree(folder)
                finally:
                    os.close(descriptor)
        # It gets its name only once it is held, or another process could take it for an abandoned one.
        unnamed = Path(tempfile.mkdtemp(prefix=".", dir=parent))
        descriptor = os.open(unnamed, os.O_RDONLY)
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, _EXCLUSIVE)
        self.path = unnamed.rename(parent / f"{prefix}{unnamed.name[1:]}")
        self.remove = weakref.finalize(self, _remove, self.path, descriptor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def _remove(folder: Path, descriptor: int) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    os.close(descriptor)
