"""Sources that the `datasets` library reads: Hub data sets, Parquet and Arrow."""

import functools
import itertools
import sys
import time
from collections.abc import Iterator
from typing import Any

import httpx2

from horizonlm_base.errors import UserError, first_line, log
from horizonlm_base.hub import http_status, is_passing
from collators.sources.base import Cursor, IndexedSource, Record, Row, Source, Window

RETRY_WAITS = (1.0, 2.0, 5.0, 15.0, 30.0, 60.0)


def wrap_dataset(dataset: Any, label: str, fingerprint: str) -> Source:
    if not hasattr(dataset, "__len__"):
        return DatasetStream(dataset, label, fingerprint)

    def record(index: int) -> Record:
        return Record(f"{label}, row {index + 1}", lambda: _without_nulls(dataset[index]))

    return IndexedSource(range(len(dataset)), record, fingerprint)


class DatasetStream(Source):
    """A cursor is the row count and the stream's own state, which leads straight to the right shard."""

    def __init__(self, dataset: Any, label: str, fingerprint: str) -> None:
        self._dataset, self._label, self.fingerprint = dataset, label, fingerprint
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
                if not _is_passing(error) or (wait := next(waits, None)) is None:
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
        records = [Record(f"{self._label}, row {n}", functools.partial(_without_nulls, row)) for n, row in rows]
        if len(records) < size:
            return Window.of(records, None)
        following = {"rows": before + size, "state": self._dataset.state_dict()}
        self._open = following, iterator
        return Window.of(records, following)


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the fields of all others, so one tool's arguments would show up in another's call."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(item) for item in value]
    return value


def _is_passing(error: Exception) -> bool:
    if (status := http_status(error)) is not None:
        return is_passing(status)
    gcs = sys.modules.get("gcsfs.retry")
    is_broken_link = isinstance(error, ConnectionError | TimeoutError | httpx2.TransportError)
    return is_broken_link or bool(gcs and gcs.is_retriable(error))
