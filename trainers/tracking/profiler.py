"""A profiler trace of the updates that `trainer.profile` names."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax

from horizonlm_base.errors import log
from trainers.storage.location import Location, locate


@contextlib.contextmanager
def traced(folder: Location) -> Iterator[None]:
    """Write an XProf and a Perfetto trace of what runs inside to `folder`."""
    with tempfile.TemporaryDirectory(prefix="horizonlm-") as scratch:
        with jax.profiler.trace(scratch, create_perfetto_trace=True):
            yield
        for name in locate(scratch).files():
            (folder / name).upload(Path(scratch, name))
    log.info(f"Wrote a trace to {folder}.")
