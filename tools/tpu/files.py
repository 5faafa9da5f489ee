"""The local files that the workers need: the working tree, and the models and data that the config names."""

import ast
import contextlib
import glob
import itertools
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from horizonlm_base.errors import UserError
from horizonlm_base.hub import is_hub_id
from collators.sources.files import suffix_of
from collators.sources.finding import FORMATS
from tools.launching import is_under
from tools.tpu import worker
from trainers.storage.export.model_files import PIECES, leads_outside, refuse_foreign_settings
from trainers.storage.input_places import input_keys

_CHECKOUT_FILES = ("trainers/run.py", "scripts/setup")


def find_checkout() -> Path:
    root = _git(Path.cwd(), "rev-parse", "--show-toplevel").removesuffix("\n")
    if not root or set(_listed(Path(root), "--cached", *_CHECKOUT_FILES)) != set(_CHECKOUT_FILES):
        raise UserError(
            f"launch ships the working tree that it is run in, and {Path.cwd()} is not in a git checkout of "
            "HorizonLM. Change to one, and check that git is installed."
        )
    return Path(root)


def head_commit(checkout: Path) -> str:
    """Empty before the first commit."""
    return _git(checkout, "rev-parse", "--verify", "HEAD").strip()


def working_tree(folder: Path, place: str = worker.CODE) -> dict[str, Path]:
    """The files that git tracks, as they are now, by their place on a worker."""
    files = {}
    for name in _listed(folder, "--cached"):
        path = folder / name
        if name.partition("/")[0] == ".venv":  # the workers have their own
            continue
        if path.is_file():
            files[f"{place}/{name}"] = path
        elif (path / ".git").exists() and not path.is_symlink():
            files |= working_tree(path, f"{place}/{name}")
        elif path.is_symlink():
            raise UserError(f"Cannot ship {path}, a link that leads to no file. Take it out with `git rm --cached`.")
    return files


def untracked(checkout: Path) -> list[str]:
    """Those that git does not ignore either. Raises if the config has needed one of them to load."""
    names = _listed(checkout, "--others", "--exclude-standard")
    loaded = {getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())}
    for path in (checkout / name for name in names):
        if str(path) in loaded and not path.is_relative_to(sys.prefix):
            raise UserError(f"The run imports {path}, and only what git tracks is shipped. Run `git add` on it.")
    return names


def task_files(checkout: Path, folders: Sequence[str]) -> dict[str, Path]:
    """Of the folders that the config names in the working tree, tracked or not."""
    inside = (Path(os.path.normpath(folder)) for folder in folders if is_under(folder, worker.CODE))
    texts = (str(checkout / folder.relative_to(worker.CODE)) for folder in inside)
    found = (file for text in texts for file in _select("trainer.tasks.include_path", text, None)[2])
    return {f"{worker.CODE}/{file.relative_to(checkout)}": file for file in found}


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
        return path.parent, path.name, _with_imports(path) if path.suffix == ".py" else [path]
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
    if not rest:  # on a worker, a link is a plain file that an export would take for the model's own
        refuse_foreign_settings(base)
    return base, rest, [file for file in found if file.name != PIECES or not leads_outside(file, file.parent)]


def _with_imports(code: Path) -> list[Path]:
    """With the modules beside it that it imports, and that those import."""
    found = [code]
    for file in found:
        with contextlib.suppress(SyntaxError, ValueError):  # the run says what is wrong with it
            nodes = list(ast.walk(ast.parse(file.read_bytes())))
            names = {each.name for node in nodes if isinstance(node, ast.Import) for each in node.names}
            names |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module}
            beside = (code.with_name(f"{name}.py") for name in sorted(names))
            found += [each for each in beside if each.is_file() and each not in found]
    return found


def _listed(folder: Path, *options: str) -> list[str]:
    return list(filter(None, _git(folder, "ls-files", "-z", *options).split("\0")))


def _git(folder: Path, *arguments: str) -> str:
    """Empty where git or the repository is missing."""
    try:
        return os.fsdecode(subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=True).stdout)
    except (OSError, subprocess.CalledProcessError):
        return ""
