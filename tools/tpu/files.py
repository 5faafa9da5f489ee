"""The local files that the workers need: the working tree, and the models and data that the config names."""

import glob
import itertools
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from horizonlm_base.errors import UserError
from horizonlm_base.hub import is_hub_id
from collators.sources.files import suffix_of
from collators.sources.finding import FORMATS
from configs.keys import names_an_input
from tools.launching import is_under
from tools.tpu import worker

_CHECKOUT_FILES = ("trainers/run.py", "scripts/setup")


def find_checkout() -> Path:
    root = _git(Path.cwd(), "rev-parse", "--show-toplevel").removesuffix("\n")
    if not root or not all(Path(root, name).is_file() for name in _CHECKOUT_FILES):
        raise UserError(
            f"launch ships the working tree that it is run in, and {Path.cwd()} is not in a git checkout of "
            "HorizonLM. Change to one, and check that git is installed."
        )
    return Path(root)


def head_commit(checkout: Path) -> str:
    """Empty before the first commit."""
    return _git(checkout, "rev-parse", "--verify", "HEAD").strip()


def working_tree(folder: Path, place: str = worker.CODE) -> dict[str, Path]:
    """The files that git tracks or would offer to, as they are now, by their place on a worker."""
    files = {}
    for name in filter(None, _git(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")):
        path = folder / name
        if name.partition("/")[0] == ".venv":  # the workers have their own
            continue
        if path.is_file():
            files[f"{place}/{name}"] = path
        elif (path / ".git").exists() and not path.is_symlink():
            files |= working_tree(path, f"{place}/{name.rstrip('/')}")
        elif path.is_symlink():
            raise UserError(f"Cannot ship {path}, a link that leads to no file. Remove it, or add it to .gitignore.")
    return files


def input_keys(values: Any, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each key that names a model or data: its full name, its section, and its name there."""
    for name, value in values.items() if isinstance(values, dict) else enumerate(values):
        if isinstance(value, dict | list):
            yield from input_keys(value, f"{prefix}{name}.")
        elif isinstance(value, str) and names_an_input(key := f"{prefix}{name}") and value != "none":
            yield key, values, name


def is_on_the_hub(text: str) -> bool:
    return is_hub_id(text) and suffix_of(text) not in (*FORMATS, ".jinja")


def relocate_inputs(values: dict[str, Any], mount: str | None) -> dict[str, Path]:
    """Point the config's local models and data at their places on a worker, and give the files for those places."""
    files: dict[str, Path] = {}
    moved: dict[str, str] = {}
    for key, section, name in input_keys(values):
        text, selection = section[name], section.get("data_files")
        if "://" in text and not text.startswith(("gs://", "s3://")):
            raise UserError(f"Cannot read {key}={text}. Give a local path, a Hub id, or a gs:// or s3:// bucket.")
        if "://" in text or text.startswith("builtin:") or is_on_the_hub(text) or is_under(text, mount):
            continue
        base, rest, found = _select(key, text, [selection] if isinstance(selection, str) else selection)
        # By key and not by path, so that the run is the same from another machine. A tokenizer stays with its model.
        place = moved.setdefault(str(base), f"{worker.SHIPPED}/inputs/{key}")
        files |= {f"{place}/{file.relative_to(base)}": file for file in found}
        section[name] = str(Path(place, rest))
    return files


def _select(key: str, text: str, patterns: list[str] | None) -> tuple[Path, str, list[Path]]:
    """Split a path or a glob into a folder and the rest, and find the files that it means."""
    path = Path(text).expanduser().absolute()
    if path.is_file():
        # Code may import the modules beside it.
        return path.parent, path.name, sorted(path.parent.glob("*.py")) if path.suffix == ".py" else [path]
    base, rest = path, ""
    if not path.is_dir():
        base = Path(*itertools.takewhile(lambda part: not glob.has_magic(part), Path(text).expanduser().parts))
        base = base.absolute()
        rest = str(path.relative_to(base))
    names = [name for one in patterns or [rest or "**"] for name in glob.glob(one, root_dir=base, recursive=True)]
    if any(os.path.isabs(name) or ".." in Path(name).parts for name in names):
        raise UserError(f"{key} selects files outside {base}, which cannot be shipped. Give a folder that holds them.")
    if not (found := sorted(base / name for name in names if (base / name).is_file())):
        raise UserError(
            f"{key}={text} matches no file here. Check the path; if it is on the workers' shared disk, add --mount."
        )
    return base, rest, found


def _git(folder: Path, *arguments: str) -> str:
    """Empty where git or the repository is missing."""
    try:
        return os.fsdecode(subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=True).stdout)
    except (OSError, subprocess.CalledProcessError):
        return ""
