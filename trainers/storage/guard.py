"""The one check that a command passes before it replaces or deletes anything.

A command changes only what it, or its run, wrote, and never what it reads. No flag lifts the second rule.
"""

import contextlib
import glob
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from horizonlm_base.errors import UserError
from trainers.storage.location import Location, locate

Input = str | Path | Location
"""A file, a folder or a glob that a command reads. A Hub id is no place here, so it matches no output."""


def claim(output: Location, named_by: str, inputs: Iterable[Input], is_own: Callable[[Location], bool]) -> None:
    """Refuse an `output` that the command may not replace or delete. Call it before the work.

    `named_by` is the flag or key that leads there. `is_own` is asked only where something is there already.
    """
    for each in inputs:
        if any(holds(output, place) for place in _places(each)):
            raise UserError(
                f"{named_by} would write over {each}, which this command reads. Nothing was changed. "
                "Name another place."
            )
    if _has_content(output) and not is_own(output):
        raise UserError(
            f"{named_by} leads to {output}, which holds something that this command did not write. Nothing was "
            "changed. Name another place, or move that away."
        )


def holds(outer: Location, inner: Location) -> bool:
    """Whether `inner` is `outer` or lies in it, under any spelling and through any link."""
    if not (outer.path and inner.path):
        return f"{inner.url}/".startswith(f"{outer.url}/")
    for way in (inner.path, inner.path.resolve()):
        for step in (way, *way.parents):
            with contextlib.suppress(OSError):  # one of the two does not exist
                if step.samefile(outer.path):
                    return True
    return False


def _places(named: Input) -> Iterator[Location]:
    with contextlib.suppress(UserError):  # an address of another kind is nothing that we could write to
        yield (place := locate(named))
        if place.path and not place.path.exists():
            yield from map(locate, glob.iglob(os.path.expanduser(str(named)), recursive=True))


def _has_content(place: Location) -> bool:
    if place.path:
        return bool(place.children()) if place.path.is_dir() else place.path.is_file() and place.size() > 0
    return bool(place.files())
