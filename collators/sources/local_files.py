"""Finding a local source's files, and fingerprinting them."""

import glob
import hashlib
from collections.abc import Sequence
from pathlib import Path

from configs.errors import UserError, suggest

FORMATS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".parquet": "parquet", ".arrow": "arrow"}
_BLOCK = 2**20
_SAMPLED_BLOCKS = 64


def find_files(path: str, data_files: str | list[str] | None, split: str) -> list[Path]:
    """The files of one split. A file, a glob or `data_files` is the split `train`; a folder may hold several."""
    root = Path(path).expanduser()
    if data_files is not None and not root.is_dir():
        raise UserError(f"data_files selects within a folder or a Hub data set, and {path} is neither. Leave it out.")
    if data_files is not None:
        patterns = [data_files] if isinstance(data_files, str) else data_files
        splits = {"train": [file for pattern in patterns for file in _matching(pattern, root)]}
    elif root.is_dir():
        splits = _splits_in(root)
    else:
        splits = {"train": [root] if root.exists() else _matching(str(root), Path())}
    if split not in splits:
        raise UserError(f"{path} has no split {split!r}, only {', '.join(splits)}.{suggest(split, splits)}")
    return splits[split]


def format_of(files: Sequence[Path]) -> str:
    formats = {FORMATS.get(file.suffix.lower(), "") for file in files}
    if "" in formats:
        unknown = next(file for file in files if file.suffix.lower() not in FORMATS)
        raise UserError(f"Cannot tell how to read {unknown}. Data files must end in {', '.join(FORMATS)}.")
    if len(formats) > 1:
        raise UserError(f"The data mixes {' and '.join(sorted(formats))} files. Choose one kind with a glob.")
    return formats.pop()


def fingerprint_files(files: Sequence[Path], sampled: bool) -> str:
    """A hash of the files' contents. With `sampled`, a large file counts by its size and 64 evenly spread blocks."""
    digest = hashlib.sha256()
    for file in files:
        size = file.stat().st_size
        stride = max(_BLOCK, size // _SAMPLED_BLOCKS) if sampled else _BLOCK
        digest.update(size.to_bytes(8, "little"))
        with file.open("rb") as stream:
            for offset in range(0, size, stride):
                stream.seek(offset)
                digest.update(stream.read(_BLOCK))
    return f"sha256:{digest.hexdigest()[:32]}"


def _matching(pattern: str, folder: Path) -> list[Path]:
    found = sorted(folder / name for name in glob.glob(pattern, root_dir=folder, recursive=True))
    if not (files := [file for file in found if file.is_file()]):
        raise UserError(f"No data file matches {folder / pattern}. Check the path; the working folder is {Path.cwd()}.")
    return files


def _splits_in(folder: Path) -> dict[str, list[Path]]:
    from datasets.data_files import DataFilesDict, EmptyDatasetError, get_data_patterns

    base = glob.escape(str(folder.resolve()))
    try:
        splits = DataFilesDict.from_patterns(get_data_patterns(base), base_path=base)
    except (EmptyDatasetError, FileNotFoundError) as error:
        raise UserError(f"{folder} holds no data files. They must end in {', '.join(FORMATS)}.") from error
    return {
        str(name): [Path(file) for file in files if not file.lower().endswith(".md")] for name, files in splits.items()
    }
