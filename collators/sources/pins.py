"""Noticing that a file changes while a run reads it."""

import dataclasses
import os
from collections.abc import Iterable, Sequence
from typing import Any

from horizonlm_base.errors import UserError
from collators.sources.base import Cursor, IndexedSource, Record, Source, Window
from collators.sources.files import bucket_of, fingerprint_files, is_remote, reading


class Pins:
    """The files of a source as they were when their `fingerprint` was taken. Check a file after reading from it."""

    def __init__(self, files: Sequence[str], sampled: bool) -> None:
        self.files, self._stamps = files, {file: _stamp(file) for file in files}
        self.fingerprint = fingerprint_files(files, sampled)

    def check(self, files: Iterable[str]) -> None:
        for file in files:
            if _stamp(file) == self._stamps[file]:
                continue
            stamps = {each: _stamp(each) for each in self.files}
            if fingerprint_files(self.files, sampled=False) != self.fingerprint:
                raise UserError(
                    f"{file} has changed while the run was reading it. Restore it, or go on with what it holds now "
                    "by trainer.checkpoint.accept_changes=true."
                )
            self._stamps = stamps  # it was only touched, or written again as it was


def pinned(source: Source, pins: Pins) -> Source:
    """For a source that `datasets` reads in place, which does not tell the file that a row is from."""
    if not isinstance(source, IndexedSource):
        return _PinnedStream(source, pins, source.fingerprint)

    def record(index: int) -> Record:
        pins.check([pins.files[index % len(pins.files)]])  # first, since reading a shortened mapped file is fatal
        return source.record(index)

    return dataclasses.replace(source, record=record)


@dataclasses.dataclass
class _PinnedStream(Source):
    stream: Source
    pins: Pins
    fingerprint: str

    def window(self, cursor: Cursor, size: int) -> Window:
        try:
            return self.stream.window(cursor, size)
        finally:  # a file in a bucket costs a request, so those are checked once an epoch
            self.pins.check(file for file in self.pins.files if cursor is None or not is_remote(file))


def _stamp(file: str) -> Any:
    with reading(file):
        if is_remote(file):
            bucket_of(file).invalidate_cache(file)
            return fingerprint_files([file], sampled=False)
        status = os.stat(file)
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns
