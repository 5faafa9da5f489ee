"""Sources that the `datasets` library reads: Hub data sets, Parquet and Arrow."""

import copy
import dataclasses
import functools
import itertools
import sys
import time
from collections.abc import Iterator
from typing import Any

import httpx2

from horizonlm_base.errors import UserError, first_line, log
from horizonlm_base.hub import http_status, is_transient
from collators.sources.base import Cursor, IndexedSource, Record, Row, Source, Window
from collators.sources.files import FileSnapshot, is_remote

RETRY_WAITS = (1.0, 2.0, 5.0, 15.0, 30.0, 60.0)


def wrap_dataset(dataset: Any, label: str, fingerprint: str, file: str | None = None) -> Source:
    """Make a source of a `datasets.Dataset` or a `datasets.IterableDataset`, which was read from beside `file`."""
    # `datasets` would decode an image whenever its row is read, and before its size could be checked.
    has_transform = getattr(dataset, "format", {}).get("type") == "custom"
    if any(_images_in(dataset.features)) and not has_transform:
        dataset = copy.deepcopy(dataset)  # This shares the rows, and leaves the caller's data set as it is.
        for image in _images_in(dataset.info.features):
            image.decode = False
    if not hasattr(dataset, "__len__"):
        return DatasetStream(dataset, label, fingerprint, file)

    def record(index: int) -> Record:
        return Record(f"{label}, row {index + 1}", lambda: _without_nulls(dataset[index]), file)

    return IndexedSource(range(len(dataset)), record, fingerprint)


def _images_in(feature: Any) -> Iterator[Any]:
    if type(feature).__name__ == "Image":
        yield feature
    elif isinstance(feature, dict):
        for inner in feature.values():
            yield from _images_in(inner)
    elif hasattr(feature, "feature"):
        yield from _images_in(feature.feature)


class DatasetStream(Source):
    """A streamed data set, with retries. A cursor is the row count and the library's state, which names the shard."""

    def __init__(self, dataset: Any, label: str, fingerprint: str, file: str | None = None) -> None:
        self._dataset, self._label, self.fingerprint, self._file = dataset, label, fingerprint, file
        self._start = dataset.state_dict()
        self._open: tuple[Cursor, Iterator[Row]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_open": None}

    def window(self, cursor: Cursor, size: int) -> Window:
        waits = iter(RETRY_WAITS)
        while True:
            try:
                return self._read(cursor, size)
            except Exception as error:  # each cloud's client has its own exceptions, with no common base
                if not _is_transient_error(error) or (wait := next(waits, None)) is None:
                    raise UserError(
                        f"Cannot read {self._label}: {first_line(error)}. Once that is mended, run the command again."
                    ) from error
                log.warning(f"Reading {self._label} failed ({first_line(error)}); trying again in {wait:g} s.")
                time.sleep(wait)

    def _read(self, cursor: Cursor, size: int) -> Window:
        opened, self._open = self._open, None
        if opened and opened[0] == cursor:
            iterator = opened[1]
        else:
            self._dataset.load_state_dict(cursor["state"] if cursor else self._start)
            iterator = iter(self._dataset)
        before = cursor["rows"] if cursor else 0
        rows = enumerate(itertools.islice(iterator, size), before + 1)
        records = [
            Record(f"{self._label}, row {n}", functools.partial(_without_nulls, row), self._file) for n, row in rows
        ]
        if len(records) < size:
            return Window.of(records, None)
        following = {"rows": before + size, "state": self._dataset.state_dict()}
        self._open = following, iterator
        return Window.of(records, following)


def checked_for_changes(source: Source, snapshot: FileSnapshot) -> Source:
    """Watch the files of a source that `datasets` reads in place, which does not tell which file a row is from."""
    if not isinstance(source, IndexedSource):
        return _CheckedStream(source, snapshot, source.fingerprint)

    def record(index: int) -> Record:
        # The check comes before the read, because a truncated memory map would crash the process.
        snapshot.check([snapshot.files[index % len(snapshot.files)]])
        return source.record(index)

    return dataclasses.replace(source, record=record)


@dataclasses.dataclass
class _CheckedStream(Source):
    stream: Source
    snapshot: FileSnapshot
    fingerprint: str

    def window(self, cursor: Cursor, size: int) -> Window:
        try:
            return self.stream.window(cursor, size)
        finally:  # checking a file in a bucket costs a request, so that is done once an epoch
            self.snapshot.check(file for file in self.snapshot.files if cursor is None or not is_remote(file))


def _without_nulls(value: Any) -> Any:
    """Drop null fields. Arrow gives each object the fields of all others, which would mix up tools' arguments."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(item) for item in value]
    return value


def _is_transient_error(error: Exception) -> bool:
    if (status := http_status(error)) is not None:
        return is_transient(status)
    gcs = sys.modules.get("gcsfs.retry")
    is_broken_link = isinstance(error, ConnectionError | TimeoutError | httpx2.TransportError)
    return is_broken_link or bool(gcs and gcs.is_retriable(error))
