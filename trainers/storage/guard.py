"""The one check that a command passes before it replaces or deletes anything.

A command changes only what it, or its run, wrote, and never what it reads. No flag lifts the second rule.
"""

import contextlib
import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from horizonlm_base.errors import UserError
from trainers.storage.location import Location, locate

Input = str | Path | Location
"""A file, a folder or a glob that a command reads. A Hub id is no place here, so it matches no output."""
_BYTES_RECOGNISED = 2**20


def claim(output: Location, named_by: str, inputs: Iterable[Input], is_own: Callable[[Location], bool]) -> None:
    """Refuse an `output` that the command may not replace or delete. Call it before the work.

    `named_by` is the flag or key that leads there. `is_own` is asked only where something is there already.
    """
    for each in inputs:
        if any(holds(output, place) for place in _places(each)):
            raise UserError(
                f"{named_by} would write over {each}, an input of this command or of its run. Nothing was changed. "
                "Name another place."
            )
    if _has_content(real := resolved(output)) and not is_own(real):
        raise UserError(
            f"{named_by} leads to {output}, which holds something that this command did not write. Nothing was "
            "changed. Name another place, or move that away."
        )


def claim_file(file: Path | None, named_by: str, inputs: Iterable[Input], start: bytes) -> None:
    """`claim` for an optional local file. `start` is a regular expression for how the command's own files begin."""
    if file is None or file.is_char_device() or file.is_fifo():  # such as /dev/stdout, which keeps nothing
        return
    if file.is_dir() or not file.parent.is_dir():
        raise UserError(f"Cannot write {named_by} {file}. Name a file in a folder that exists.")
    claim(locate(file.absolute()), named_by, inputs, begins_with(start))


def begins_with(start: bytes) -> Callable[[Location], bool]:
    """An `is_own` for a file, from a regular expression."""

    def is_own(file: Location) -> bool:
        is_a_file = file.path.is_file() if file.path else "" in file.files()
        return is_a_file and bool(re.match(start, file.read_range(0, min(file.size(), _BYTES_RECOGNISED))))

    return is_own


def holds(outer: Location, inner: Location) -> bool:
    """Whether `inner` is `outer` or lies in it, under any spelling and through any link. Neither need exist."""
    if not (outer.path and inner.path):
        return f"{inner.url}/".startswith(f"{outer.url}/")
    real = Path(resolved(outer).url)
    for way in (Path(os.path.abspath(inner.path)), Path(resolved(inner).url)):
        for step in (way, *way.parents):
            with contextlib.suppress(OSError):  # one of the two does not exist
                if step == real or step.samefile(real):
                    return True
    return False


def inputs_within(folders: Sequence[Location], inputs: Iterable[Input]) -> list[Location]:
    """The only ones that a change within these folders can reach. For a command that claims many places there."""
    return [place for each in inputs for place in _places(each) if any(holds(folder, place) for folder in folders)]


def resolved(place: Location) -> Location:
    """Where a write would land. `new/../old` does not exist until the write has made `new`."""
    return locate(os.path.realpath(place.path)) if place.path else place


def _places(named: Input) -> Iterator[Location]:
    """Those that exist, with the files of a folder that are links, which may lead out of it."""
    try:
        place = locate(named)
    except (UserError, RuntimeError):  # another kind of address, or `~` of nobody, is nothing that we could write to
        return
    if place.path and not os.path.exists(place.path):
        yield from map(locate, glob.iglob(os.path.expanduser(str(named)), recursive=True))
        return
    yield place
    for folder, _, files in os.walk(place.path) if place.path else ():
        yield from map(locate, filter(os.path.islink, (os.path.join(folder, name) for name in files)))


def _has_content(place: Location) -> bool:
    if not place.path:
        return bool(place.files())
    if os.path.isfile(place.path):
        return place.size() > 0
    return bool(place.children()) if os.path.isdir(place.path) else os.path.exists(place.path)
