"""The bottom layer: errors and logging, file access, the Hub client, limits on untrusted input, and the watchdog.

Importing it checks that no other project shadows our top-level packages, so each entry point imports it first. Those
packages have common names, and have no `__init__.py` so that they shadow nobody else's in turn.
"""

import importlib.util
import os
import pkgutil
import sys
from collections.abc import Iterator
from pathlib import Path

PACKAGES = ("collators", "configs", "models", "sharding", "tools", "trainers")
ROOT = Path(__file__).resolve().parents[1]

_MODULE_RUN = getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", "")
if sys.argv[:1] == ["-m"]:  # Python is still importing the parents of that module
    _MODULE_RUN = sys.orig_argv[-len(sys.argv)]


def _shadowing_paths() -> Iterator[str]:
    """Yield the modules that Python would import in place of ours."""
    for package in PACKAGES:
        if (spec := importlib.util.find_spec(package)) is None:
            continue
        if spec.origin:
            yield spec.origin
            continue
        ours = {module.name for module in pkgutil.iter_modules([str(ROOT / package)])}
        for folder in spec.submodule_search_locations or ():
            if Path(folder).resolve() == ROOT / package:
                break
            yield from (f"{folder}/{each.name}" for each in pkgutil.iter_modules([folder]) if each.name in ours)


def _is_our_module(name: str) -> bool:
    path = ROOT.joinpath(*name.split("."))
    return name.partition(".")[0] in PACKAGES and (path.is_dir() or path.with_suffix(".py").exists())


# `python -m` looks in the working folder first, and our commands need nothing from there.
if _is_our_module(_MODULE_RUN) and sys.path[0] == os.getcwd() and Path.cwd().resolve() != ROOT:
    del sys.path[0]
if _shadowing := next(_shadowing_paths(), None):
    _message = (
        f"{_shadowing} hides a part of HorizonLM that has the same name. Rename it, or keep its folder off Python's "
        "path: run from another folder, or with `python -P`."
    )
    _is_command = _is_our_module(_MODULE_RUN) or Path(sys.argv[0]).name == "horizonlm"
    raise SystemExit(f"error: {_message}") if _is_command else ImportError(_message)
