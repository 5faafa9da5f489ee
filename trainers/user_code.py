"""The user's own Python files, with their rewards, tools and environments: running them, and naming their errors."""

import asyncio
import concurrent
import importlib.util
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from horizonlm_base import ROOT
from horizonlm_base.errors import UserError, first_few, first_line, suggest

_CALLERS = (
    "<frozen",
    *(f"{ROOT / package}/" for package in ("trainers", "horizonlm_base")),
    *(f"{package.__path__[0]}/" for package in (asyncio, concurrent)),
)


class UserFiles:
    """Each file runs once, so that its rewards, tools and environments share its state."""

    def __init__(self) -> None:
        self._modules: dict[Path, ModuleType] = {}

    def module(self, file: str) -> ModuleType:
        path = Path(file).expanduser()
        if path.resolve() not in self._modules:
            self._modules[path.resolve()] = _run_file(path)
        return self._modules[path.resolve()]

    def find(self, file: str, name: str, key: str, registered: Mapping[str, Any] = {}) -> Callable[..., Any]:
        """Return the function or class `name`, which `key` names. `registered` has further names of the file's."""
        module = self.module(file)
        if callable(found := {**registered, **vars(module)}.get(name)):
            return found
        own = [each for each, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        others = [*(each for each in own if not each.startswith("_")), *registered]
        raise UserError(
            f"{file} has no {'class' if 'environment' in key else 'function'} {name}.{suggest(name, others)} Name one "
            f"in {key}, as in {file}:NAME. It has {first_few(others, separator=', ') or 'none'}."
        )


def _run_file(path: Path) -> ModuleType:
    # The file may import its neighbours, by a relative import too. They come last, so that they hide nothing.
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)
    name = f"horizonlm_user_{path.stem}"
    spec: Any = importlib.util.spec_from_file_location(name, path, submodule_search_locations=[folder])
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise UserError(f"Cannot load {path}: {describe_error(error)}. Correct the file.") from error
    return module


def describe_error(error: BaseException) -> str:
    """Name an exception, and the outermost line of the user's code that it passed through."""
    theirs = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_CALLERS)]
    place = f" in line {theirs[0].lineno} of {theirs[0].filename}" if theirs else ""
    return f"{type(error).__name__}{place} ({first_line(error)})"
