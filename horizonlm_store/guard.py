"""The overwrite guard, which a command calls before it replaces or deletes anything.

A command may change only what it or its run wrote, and never what it reads. No flag lifts the second rule.
"""

import contextlib
import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from horizonlm_base.errors import UserError
from horizonlm_base.location import Location, locate
from configs.keys import names_an_input

Input = str | Path | Location
"""A file, a folder or a glob that a command reads. A Hub id is allowed too, and matches no output."""
_MAX_PREFIX_BYTES = 2**20


def claim(output: Location, named_by: str, inputs: Iterable[Input], is_own: Callable[[Location], bool]) -> None:
    """Raise if `output` contains one of `inputs`, or has content that `is_own` does not recognise as the command's.

    Call it before the work. `named_by` is the flag or config key that chose `output`, for the error message.
    """
    for each in inputs:
        if any(_contains(output, location) for location in _expand(each)):
            raise UserError(
                f"{named_by} would write over {each}, an input of this command or of its run. Nothing was changed. "
                "Name another place."
            )
    if _has_content(real := real_location(output)) and not is_own(real):
        raise UserError(
            f"{named_by} leads to {output}, which holds something that this command did not write. Nothing was "
            "changed. Name another place, or move that away."
        )


def claim_file(file: Path | None, named_by: str, inputs: Iterable[Input], start: bytes) -> None:
    """Claim an optional local file. `start` is a regular expression for how the command's own files begin."""
    if file is None or file.is_char_device() or file.is_fifo():  # A stream such as /dev/stdout has nothing to lose.
        return
    if file.is_dir() or not file.parent.is_dir():
        raise UserError(f"Cannot write {named_by} {file}. Name a file in a folder that exists.")
    claim(locate(file.absolute()), named_by, inputs, begins_with(start))


def begins_with(start: bytes) -> Callable[[Location], bool]:
    """Make an `is_own` test for `claim` that accepts a file whose first bytes match a regular expression."""

    def is_own(file: Location) -> bool:
        is_a_file = file.path.is_file() if file.path else "" in file.files()
        return is_a_file and bool(re.match(start, file.read_range(0, min(file.size(), _MAX_PREFIX_BYTES))))

    return is_own


def input_keys(values: Any, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yield `(dotted key, section, name in the section)` for each value of a nested config that names an input."""
    for name, value in values.items() if isinstance(values, dict) else enumerate(values):
        if isinstance(value, dict | list):
            yield from input_keys(value, f"{prefix}{name}.")
        elif name == "model" and values.get("url"):  # A judge's model is at its server.
            continue
        elif isinstance(value, str) and names_an_input(key := f"{prefix}{name}") and value != "none":
            yield key, values, name


def inputs_of_config(config: dict[str, Any]) -> list[str]:
    """List the models, data, templates and code that a config names."""
    return [section[name] for _, section, name in input_keys(config)]


def inputs_within(folders: Sequence[Location], inputs: Iterable[Input]) -> list[Location]:
    """Keep only the inputs that lie in `folders`, so that repeated claims there need not search the others again."""
    locations = (location for each in inputs for location in _expand(each))
    return [location for location in locations if any(_contains(folder, location) for folder in folders)]


def real_location(location: Location) -> Location:
    """Resolve links and `..` to find where a write would land, even if the folders on the way do not exist yet."""
    return locate(os.path.realpath(location.path)) if location.path else location


def _contains(outer: Location, inner: Location) -> bool:
    """Tell whether `inner` is `outer` or lies in it, under any spelling and through any link. Neither need exist."""
    if not (outer.path and inner.path):
        return f"{inner.url}/".startswith(f"{outer.url}/")
    real_outer = Path(real_location(outer).url)
    for path in (Path(os.path.abspath(inner.path)), Path(real_location(inner).url)):
        for ancestor in (path, *path.parents):
            with contextlib.suppress(OSError):  # One of the two does not exist.
                if ancestor == real_outer or ancestor.samefile(real_outer):
                    return True
    return False


def _expand(name: Input) -> Iterator[Location]:
    """Yield what an input stands for: a glob's matches, or the input and any links in it, which may lead elsewhere."""
    try:
        location = locate(name)
    except (UserError, RuntimeError):  # No output can lie at an unsupported URL, or in an unknown user's `~`.
        return
    if location.path and not os.path.exists(location.path):
        yield from map(locate, glob.iglob(os.path.expanduser(str(name)), recursive=True))
        return
    yield location
    for folder, _, files in os.walk(location.path) if location.path else ():
        yield from map(locate, filter(os.path.islink, (os.path.join(folder, file) for file in files)))


def _has_content(location: Location) -> bool:
    if not location.path:
        return bool(location.files())
    if os.path.isfile(location.path):
        return location.size() > 0
    return bool(location.children()) if os.path.isdir(location.path) else os.path.exists(location.path)
