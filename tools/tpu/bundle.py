"""The archive that every worker gets: the working tree, and the local models and data that the config names.

It is written once, so later edits do not reach a supervised run.
"""

import ast
import contextlib
import glob
import gzip
import hashlib
import io
import itertools
import os
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from horizonlm_base.errors import UserError, first_line
from horizonlm_store.guard import input_keys
from horizonlm_store.model_files import SENTENCEPIECE_FILE, links_outside, refuse_outside_links
from tools.launching import is_on_the_hub, is_under
from tools.tpu import worker

_CHECKOUT_FILES = ("trainers/run.py", "scripts/setup")


def find_checkout() -> Path:
    root = _git(Path.cwd(), "rev-parse", "--show-toplevel").removesuffix("\n")
    if not root or set(_ls_files(Path(root), "--cached", *_CHECKOUT_FILES)) != set(_CHECKOUT_FILES):
        raise UserError(
            f"launch ships the working tree that it is run in, and {Path.cwd()} is not in a git checkout of "
            "HorizonLM. Change to one, and check that git is installed."
        )
    return Path(root)


def head_commit(checkout: Path) -> str:
    """Return the hash of `HEAD`, which is empty before the first commit."""
    return _git(checkout, "rev-parse", "--verify", "HEAD").strip()


def working_tree(folder: Path, place: str = worker.CODE) -> dict[str, Path]:
    """Map each path on a worker to the file that git tracks for it, uncommitted edits included."""
    files = {}
    for name in _ls_files(folder, "--cached"):
        path = folder / name
        if name.partition("/")[0] == ".venv":  # The workers make their own.
            continue
        if path.is_file():
            files[f"{place}/{name}"] = path
        elif (path / ".git").exists() and not path.is_symlink():
            files |= working_tree(path, f"{place}/{name}")
        elif path.is_symlink():
            raise UserError(f"Cannot ship {path}, a link that leads to no file. Take it out with `git rm --cached`.")
    return files


def untracked(checkout: Path) -> list[str]:
    """List the files that git neither tracks nor ignores. Raise an error if loading the config imported one."""
    names = _ls_files(checkout, "--others", "--exclude-standard")
    loaded = {getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())}
    for path in (checkout / name for name in names):
        if str(path) in loaded and not path.is_relative_to(sys.prefix):
            raise UserError(f"The run imports {path}, and only what git tracks is shipped. Run `git add` on it.")
    return names


def task_files(checkout: Path, folders: Sequence[str]) -> dict[str, Path]:
    """Find the files of the working tree's lm-eval task folders, whether git tracks them or not."""
    inside = (Path(os.path.normpath(folder)) for folder in folders if is_under(folder, worker.CODE))
    texts = (str(checkout / folder.relative_to(worker.CODE)) for folder in inside)
    found = (file for text in texts for file in _matching_files("trainer.tasks.include_path", text, None)[2])
    return {f"{worker.CODE}/{file.relative_to(checkout)}": file for file in found}


def relocate_inputs(values: dict[str, Any], mount: str | None) -> dict[str, Path]:
    """Point the config's local models and data at their paths on a worker, and return the files to put there."""
    files: dict[str, Path] = {}
    moved: dict[str, str] = {}
    for key, section, name in input_keys(values):
        text, selection = section[name], section.get("data_files")
        if "://" in text and not text.startswith(("gs://", "s3://")):
            raise UserError(f"Cannot read {key}={text}. Give a local path, a Hub id, or a gs:// or s3:// bucket.")
        if "://" in text or text.startswith("builtin:") or is_on_the_hub(text) or is_under(text, mount):
            continue
        base, rest, found = _matching_files(key, text, [selection] if isinstance(selection, str) else selection)
        # Naming the place by the key makes the config the same from any machine. A tokenizer stays with its model.
        place = moved.setdefault(str(base), f"{worker.SHIPPED}/inputs/{key}")
        files |= {f"{place}/{file.relative_to(base)}": file for file in found}
        section[name] = str(Path(place, rest))
    return files


def _matching_files(key: str, text: str, patterns: list[str] | None) -> tuple[Path, str, list[Path]]:
    """Split a path or a glob into a folder and the rest, and find the files that it matches."""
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
    if not rest:  # On a worker a link becomes a plain file, which an export would take for the model's own.
        refuse_outside_links(base)
    return (
        base,
        rest,
        [file for file in found if file.name != SENTENCEPIECE_FILE or not links_outside(file, file.parent)],
    )


def _with_imports(code: Path) -> list[Path]:
    """Return a Python file with the modules beside it that it imports, directly or not."""
    found = [code]
    for file in found:
        with contextlib.suppress(SyntaxError, ValueError):  # The run will report the error.
            nodes = list(ast.walk(ast.parse(file.read_bytes())))
            names = {each.name for node in nodes if isinstance(node, ast.Import) for each in node.names}
            names |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module}
            beside = (code.with_name(f"{name}.py") for name in sorted(names))
            found += [each for each in beside if each.is_file() and each not in found]
    return found


def _ls_files(folder: Path, *options: str) -> list[str]:
    return list(filter(None, _git(folder, "ls-files", "-z", *options).split("\0")))


def _git(folder: Path, *arguments: str) -> str:
    """Return git's output, which is empty if git or the repository is missing."""
    try:
        return os.fsdecode(subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=True).stdout)
    except (OSError, subprocess.CalledProcessError):
        return ""


def bundle_size(files: dict[str, Path], limit_gb: float) -> int:
    """Return the bytes that each worker gets before compression, and refuse more than the limit."""
    sizes = {path.resolve(): path.stat().st_size for path in files.values()}
    if (total := sum(sizes.values())) > limit_gb * 1e9:
        raise UserError(
            f"Each worker would be sent {total / 1e9:.3g} GB; the largest file is {max(sizes, key=sizes.__getitem__)}. "
            "Put large models and data on the Hub or under --mount, take out of git what the run does not need, or "
            "raise --max-upload-gb."
        )
    return total


def write_bundle(files: dict[str, Path], texts: dict[str, str], staging: Path) -> str:
    """Write the archive and the worker's script into `staging`. Return a hash of the archive as its id."""
    try:
        shutil.copyfile(worker.__file__, staging / worker.SCRIPT)
        with (
            gzip.GzipFile(staging / worker.BUNDLE, "wb", compresslevel=1, mtime=0) as compressed,
            tarfile.open(fileobj=compressed, mode="w") as archive,
        ):
            _add_files(archive, files)
            for name, text in texts.items():
                entry = tarfile.TarInfo(name)
                entry.size = len(content := text.encode())
                archive.addfile(entry, io.BytesIO(content))
        with (staging / worker.BUNDLE).open("rb") as bundle:
            return hashlib.file_digest(bundle, "sha256").hexdigest()[:16]
    except OSError as error:
        raise UserError(f"Cannot pack the files: {first_line(error)}. Check them, and the room in TMPDIR.") from error


def _add_files(archive: tarfile.TarFile, files: dict[str, Path]) -> None:
    first_names: dict[Path, str] = {}
    for name, path in sorted(files.items()):
        entry, status = tarfile.TarInfo(name), path.stat()
        entry.mode = 0o755 if status.st_mode & 0o100 else 0o644
        if (
            first := first_names.setdefault(path.resolve(), name)
        ) != name:  # A file that is shipped twice is stored once.
            entry.type, entry.linkname = tarfile.LNKTYPE, first
            archive.addfile(entry)
        else:
            entry.size = status.st_size
            with path.open("rb") as content:
                archive.addfile(entry, content)
