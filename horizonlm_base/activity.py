"""What the process is doing and how far it is, so that no long wait is silent."""

import contextlib
import itertools
import logging
import sys
import threading
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

from horizonlm_base.errors import TO_STDERR, log, logging_in_notebook

SECONDS_BETWEEN_LINES = 20.0
BYTES = "bytes"
T = TypeVar("T")


@dataclass(eq=False)
class Activity:
    name: str
    unit: str | None = None
    """This is what `done` and `total` count. An activity that cannot tell how far it is has none."""
    total: int | None = None
    done: int = 0
    shows_itself: bool = False
    """The terminal shows its progress in another way, which a line would disturb."""
    has_bar: bool = False

    def __str__(self) -> str:
        if self.unit is None:
            return self.name
        counts = (self.done, self.total) if self.total else (self.done,)
        if self.unit == BYTES:
            return f"{self.name} ({' of '.join(f'{count / 1e6:,.0f}' for count in counts)} MB)"
        return f"{self.name} ({' of '.join(f'{count:,}' for count in counts)} {self.unit})"


_under_way: list[Activity] = []


@contextlib.contextmanager
def doing(name: str, unit: str | None = None, total: int | None = None, has_bar: bool = False) -> Iterator[Activity]:
    """Log a line now and then for as long as the block takes. The line also names the activities within it.

    With `has_bar`, a terminal shows a progress bar instead.
    """
    activity, has_ended = Activity(name, unit, total, has_bar=has_bar), threading.Event()
    if not _under_way:
        threading.Thread(target=_report, args=[has_ended], daemon=True).start()
    _under_way.append(activity)
    try:
        with logging_in_notebook(), _drawing_bar(activity) if has_bar else contextlib.nullcontext():
            yield activity
    finally:
        has_ended.set()
        if activity in _under_way:  # After an error, a generator within it may still be open.
            del _under_way[_under_way.index(activity) :]


def counted(items: Collection[T], name: str, unit: str) -> Iterator[T]:
    """Yield the items as one activity, in which each counts as done when the next is asked for."""
    with doing(name, unit, len(items)) as activity:
        for item in items:
            yield item
            activity.done += 1


def describe_activities() -> str:
    """Name all that is under way, from the outermost activity to the innermost."""
    return ": ".join(map(str, _under_way.copy()))


class ActivityBar:
    """For `rich`, this draws the activity that has a bar, if one is under way, and those within it."""

    is_taken_over = False
    """While a run shows its own progress, no other display is started."""

    def __rich__(self) -> Any:
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        line = Table.grid(padding=(0, 1))
        if shown := list(itertools.dropwhile(lambda each: not each.has_bar, _under_way.copy())):
            line.add_row(ProgressBar(shown[0].total, shown[0].done, width=20), Text(": ".join(map(str, shown))))
        return line


@contextlib.contextmanager
def _drawing_bar(activity: Activity) -> Iterator[None]:
    if ActivityBar.is_taken_over or not (sys.stderr.isatty() and log.isEnabledFor(logging.INFO)):
        yield
        return
    from rich.console import Console
    from rich.live import Live

    activity.shows_itself = True
    with Live(ActivityBar(), console=Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty()):
        yield


def _report(has_ended: threading.Event) -> None:
    began = time.monotonic()
    while not has_ended.wait(SECONDS_BETWEEN_LINES):
        if not any(activity.shows_itself for activity in _under_way):
            elapsed = timedelta(seconds=round(time.monotonic() - began))
            log.info(f"After {elapsed}, still {describe_activities()}.", extra={TO_STDERR: True})
