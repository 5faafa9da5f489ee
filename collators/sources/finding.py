"""Finding the files of a source on a disk or in a bucket, and their format."""

import glob
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from horizonlm_base.errors import UserError, suggest
from collators.sources.files import COMPRESSIONS, bucket_of, is_remote, reading, suffix_of

FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    ".txt": "text",
    ".parquet": "parquet",
    ".arrow": "arrow",
}
_ENDINGS = f"must end in {', '.join(FORMATS)}, and then perhaps in {', '.join(COMPRESSIONS)}"
_Split = TypeVar("_Split")


class MissingSplit(UserError):
    """The source has no split of that name."""


class Found(NamedTuple):
    files: list[str]
    of_other_splits: Sequence[str] = ()
    of_no_split: Sequence[str] = ()
    """Like those of other splits, by their names within the folder."""


def find_files(path: str, data_files: str | list[str] | None, split: str) -> Found:
    """The files of one split. A file, a glob or `data_files` is the split `train`; a folder may hold several."""
    root = os.path.expanduser(path).rstrip("/") or "/"
    with reading(root):
        if is_remote(root):
            bucket_of(root).invalidate_cache()
        is_folder = bucket_of(root).isdir(root) if is_remote(root) else os.path.isdir(root)
        if data_files is not None and not is_folder:
            raise UserError(
                f"data_files selects within a folder or a Hub data set, and {path} is neither. Leave it out."
            )
        if data_files is not None:
            patterns = [data_files] if isinstance(data_files, str) else data_files
            splits = {"train": [file for pattern in patterns for file in _matching(pattern, root)]}
        elif is_folder:
            return _in_folder(root, split, path)
        else:
            splits = {"train": [root] if _exists(root) else _matching(root)}
    return Found(choose_split(splits, split, path))


def choose_split(splits: Mapping[str, _Split], split: str, path: str) -> _Split:
    if split not in splits:
        raise MissingSplit(f"{path} has no split {split!r}, only {', '.join(splits)}.{suggest(split, splits)}")
    return splits[split]


def format_of(files: Sequence[str]) -> str:
    if unknown := [file for file in files if suffix_of(file) not in FORMATS]:
        raise UserError(f"Cannot tell how to read {unknown[0]}. Data files {_ENDINGS}.")
    formats = {FORMATS[suffix_of(file)] for file in files}
    if len(formats) > 1:
        raise UserError(f"The data mixes {' and '.join(sorted(formats))} files. Choose one kind with a glob.")
    return formats.pop()


def _exists(file: str) -> bool:
    return bucket_of(file).exists(file) if is_remote(file) else os.path.exists(file)


def _matching(pattern: str, folder: str = "") -> list[str]:
    whole = os.path.join(glob.escape(folder), pattern)
    if is_remote(whole):
        found = bucket_of(whole).glob(whole, detail=True)
        files = [f"{whole.partition('://')[0]}://{name}" for name, info in found.items() if info["type"] == "file"]
    else:
        files = list(filter(os.path.isfile, glob.glob(whole, recursive=True)))
    if not files:
        hint = " and your access to it" if is_remote(whole) else f"; the working folder is {os.getcwd()}"
        raise UserError(f"No data file matches {os.path.join(folder, pattern)}. Check the path{hint}.")
    return sorted(files, key=lambda file: file.split("/"))


def _in_folder(folder: str, split: str, label: str) -> Found:
    splits = _splits_in(folder)
    own, base = choose_split(splits, split, label), folder if is_remote(folder) else os.path.realpath(folder)

    def names(files: Iterable[str]) -> set[str]:
        return {file.removeprefix(f"{base}/") for file in files}

    listed = names(itertools.chain(*splits.values()))
    is_saved = _exists(f"{folder}/state.json") or _exists(f"{folder}/dataset_dict.json")  # the rest describes it
    rest = set() if is_saved else names(_matching("**/*", base)) - listed
    return Found(own, sorted(listed - names(own)), sorted(name for name in rest if "/." not in f"/{name}"))


def _splits_in(folder: str) -> dict[str, list[str]]:
    from datasets.data_files import DataFilesDict, EmptyDatasetError, get_data_patterns

    if _exists(f"{folder}/state.json"):
        return {"train": _matching("data-*.arrow", folder)}
    if _exists(f"{folder}/dataset_dict.json"):
        parts = [state.removesuffix("/state.json") for state in _matching("*/state.json", folder)]
        return {os.path.basename(part): _splits_in(part)["train"] for part in parts}
    base = glob.escape(folder if is_remote(folder) else os.path.realpath(folder))
    try:
        splits = DataFilesDict.from_patterns(get_data_patterns(base), base_path=base)
    except (EmptyDatasetError, FileNotFoundError) as error:
        raise UserError(f"{folder} holds no data files. They {_ENDINGS}.") from error
    return {str(name): [file for file in files if not file.lower().endswith(".md")] for name, files in splits.items()}
