"""Opening the source that a `data.dataset` config describes: files, a Hub data set, or rows in memory."""

import dataclasses
import functools
import glob
import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import httpx2
import huggingface_hub
from PIL import Image

from horizonlm_base import hub
from horizonlm_base.errors import UserError, first_few, first_line
from horizonlm_base.location import filesystem
from collators.rows import QUERIES, READ_COLUMNS
from collators.sources.base import MAX_ROW_BYTES, BadRow, IndexedSource, Record, Row, Source
from collators.sources.builtin import BUILT_IN
from collators.sources.files import (
    FORMATS,
    FileSnapshot,
    MissingSplit,
    choose_split,
    find_files,
    format_of,
    is_compressed,
    is_remote,
    local_copy,
    read_errors,
    suffix_of,
)
from collators.sources.formats import CsvReader, TextReader, json_reader
from collators.sources.hf_datasets import checked_for_changes, wrap_dataset
from collators.sources.row_files import FileStream, MakeReader, index_files
from collators.sources.tables import TableOptions
from collators.sources.workbooks import open_workbooks
from collators.unused import DATA_FILE, UnusedInputs
from configs.schema import DatasetConfig
from configs.schema.data import IN_MEMORY

_COMMIT = re.compile("[0-9a-f]{40}")
_DESCRIBES_A_FOLDER = re.compile(r"(?i)(^|/)(readme|licen[cs]e|requirements|dataset_infos?|config|meta(data)?)\.")
_BYTES_A_TOKEN = 3
"""A low estimate for most text, so that a passage seldom has to be split again."""
_TABLES = ("csv", "workbook"), "CSV files and workbooks"
_FORMATS_OF_KEYS = {
    "text_rows": (("text", "hub"), ".txt files"),
    "quoted": (("csv",), ".csv and .tsv files"),
    "sheet": (("workbook",), "workbooks"),
    "header_row": _TABLES,
    "skip_totals": _TABLES,
}
"""The formats on which each of these keys has an effect, and what a message calls them."""
_ONLY_FOR_FILES = ("data_files", "streaming", *_FORMATS_OF_KEYS)
_HEADER_NAMES = {*READ_COLUMNS, *QUERIES, "label", "kto_tag", "contents", "episode_00", "episode_1"}


def open_source(
    config: DatasetConfig,
    max_length: int = 1024,
    unused_inputs: UnusedInputs | None = None,
    in_memory: Mapping[str, Any] | None = None,
    keeps_all_rows: bool = False,
) -> Source:
    """Open one split of a data set. `max_length` sets the size of a plain text's passages, in tokens.

    `unused_inputs` is told of a folder's other files. `in_memory` maps `memory:` paths to rows given from Python.
    With `keeps_all_rows`, a CSV file's header is its first row and all others are data, unless the config says more.
    """
    if _is_on_the_hub(config):
        _refuse_keys_of_other_formats(config, "hub")
        return _open_hub(config)
    if config.name is not None or config.revision is not None:
        raise UserError(
            f"`name` and `revision` select within a Hub data set, and {config.path} is local or in a bucket. "
            "Leave them out."
        )
    split, is_sliced = config.split.partition("[")[0], "[" in config.split
    if config.path in BUILT_IN:
        _refuse_keys_of_other_formats(config, "builtin")
        source: Source = BUILT_IN[config.path](split)
    elif config.path.startswith(IN_MEMORY):
        source = _open_in_memory(config, (in_memory or {}).get(config.path))
    else:
        source = _open_files(config, split, max_length, unused_inputs or UnusedInputs(), keeps_all_rows)
    return _slice(source, config.split) if is_sliced else source


def check_source_exists(config: DatasetConfig) -> None:
    """Refuse a path that leads to no data, without reading any."""
    if _is_on_the_hub(config):
        _find_commit(config)
    elif config.path not in BUILT_IN and not config.path.startswith(IN_MEMORY):
        root = os.path.expanduser(config.path)
        with read_errors(root):
            is_folder = filesystem(root).isdir(root)
        if config.data_files is not None or not is_folder:
            format_of(find_files(config.path, config.data_files, "train").files)


def _is_on_the_hub(config: DatasetConfig) -> bool:
    return hub.is_hub_id(config.path) and suffix_of(config.path) not in FORMATS


def _open_files(
    config: DatasetConfig, split: str, max_length: int, unused_inputs: UnusedInputs, keeps_all_rows: bool
) -> Source:
    folder = Path(config.path).expanduser()
    with read_errors(config.path):
        if config.data_files is None and any((folder / name).exists() for name in ("state.json", "dataset_dict.json")):
            return _open_saved(folder, split, config)
    found = find_files(config.path, config.data_files, split)
    alike = (name for name in found.in_no_split if suffix_of(name) in map(suffix_of, found.files[:1]))
    if split == "train" and (stray := [name for name in alike if not _DESCRIBES_A_FOLDER.search(name)]):
        raise UserError(
            f"{config.path} has {first_few(stray, separator=', ')}, whose name puts it in no split, so it would not be "
            "trained on. Choose the files with data.dataset.data_files, or give a glob as the path."
        )
    unused_inputs.add(config.path, DATA_FILE, [*found.in_other_splits, *found.in_no_split])
    _refuse_keys_of_other_formats(config, kind := format_of(found.files))
    if kind == "workbook":  # it can only be read whole, so there is nothing to gain from streaming it
        return open_workbooks(found.files, config.sheet, _table_options(config, keeps_all_rows=False))
    snapshot = FileSnapshot(found.files, sampled=config.streaming)
    fingerprint = snapshot.fingerprint
    make_reader: MakeReader
    if kind == "text":
        unit, size = config.text_rows or "passage", min(_BYTES_A_TOKEN * max_length, MAX_ROW_BYTES // 2)
        make_reader = functools.partial(TextReader, unit=unit, passage_bytes=size)
        fingerprint += f" by {size} bytes" if unit == "passage" else f" by {unit}"
    elif kind == "csv":
        make_reader = functools.partial(CsvReader, options=_table_options(config, keeps_all_rows), quoted=config.quoted)
    elif kind == "json":
        make_reader = json_reader
    else:
        return _open_columnar(config, kind, snapshot)
    if config.streaming:
        return FileStream(snapshot, make_reader, fingerprint)
    return index_files(snapshot, make_reader, fingerprint)


def _table_options(config: DatasetConfig, keeps_all_rows: bool) -> TableOptions:
    read = {name for path in config.column_paths for name in (path, path.partition(".")[0])}
    ignored = {name.strip().lower() for name in config.ignore_columns}
    header_row, skip_totals = config.header_row, config.skip_totals
    if keeps_all_rows:
        header_row, skip_totals = header_row or 1, bool(skip_totals)
    return TableOptions(frozenset((_HEADER_NAMES | read) - ignored), header_row, skip_totals)


def _refuse_keys_of_other_formats(config: DatasetConfig, kind: str) -> None:
    for key, (kinds, files) in _FORMATS_OF_KEYS.items():
        if getattr(config, key) is not None and kind not in kinds:
            raise UserError(f"`{key}` has an effect only on {files}, unlike {config.path}. Leave it out.")


def _open_columnar(config: DatasetConfig, kind: str, snapshot: FileSnapshot) -> Source:
    """Open Parquet or Arrow files. Without streaming, `datasets` reads a copy in its own cache."""
    paths = [file if config.streaming and not is_compressed(file) else local_copy(file) for file in snapshot.files]
    # `datasets` would take brackets in a file's name for a glob.
    names = [glob.escape(path if is_remote(path) else os.path.realpath(path)) for path in paths]
    with read_errors(config.path):
        dataset = _load(config.path, kind, data_files=names, split="train", streaming=config.streaming)
    is_one_folder = len(set(map(os.path.dirname, snapshot.files))) == 1
    source = wrap_dataset(dataset, config.path, snapshot.fingerprint, snapshot.files[0] if is_one_folder else None)
    return checked_for_changes(source, snapshot) if config.streaming else source


def _open_saved(folder: Path, split: str, config: DatasetConfig) -> Source:
    """Open a local `save_to_disk` folder. It is memory-mapped, so there is nothing to gain from streaming it."""
    import datasets

    _refuse_keys_of_other_formats(config, "arrow")
    saved = datasets.load_from_disk(str(folder))
    dataset = choose_split(saved if isinstance(saved, dict) else {"train": saved}, split, str(folder))
    snapshot = FileSnapshot([file["filename"] for file in dataset.cache_files], sampled=config.streaming)
    return checked_for_changes(wrap_dataset(dataset, str(folder), snapshot.fingerprint), snapshot)


def _find_commit(config: DatasetConfig) -> tuple[str | None, str]:
    """Return the commit of a Hub data set, and its fingerprint."""
    if huggingface_hub.is_offline_mode():
        return config.revision, f"offline:{config.path}@{config.revision}"
    with hub.explain_failures(config.path, "dataset"):
        commit = huggingface_hub.dataset_info(config.path, revision=config.revision, timeout=10).sha
    return commit, f"commit:{commit}"


def _open_hub(config: DatasetConfig) -> Source:
    """Open a Hub data set at one commit, which becomes its fingerprint."""
    commit, fingerprint = _find_commit(config)
    if not huggingface_hub.is_offline_mode():
        with hub.explain_failures(config.path, "dataset"):
            huggingface_hub.auth_check(config.path, repo_type="dataset")
    options = config.model_dump(include={"name", "data_files", "split", "streaming"})
    if config.text_rows == "passage":
        raise UserError(
            f"Text on the Hub is not read by passage. Choose another `text_rows`, or download {config.path}."
        )
    if config.text_rows is not None:  # `datasets` refuses this for any other format
        options["sample_by"] = "document" if config.text_rows == "file" else config.text_rows
    dataset = _load(config.path, config.path, revision=commit, **options)
    # When the Hub fails, `datasets` takes its newest cached copy, of whatever revision. The folder is named after it.
    if cached := next((Path(file["filename"]).parent.name for file in getattr(dataset, "cache_files", [])), None):
        if commit and _COMMIT.fullmatch(commit) and cached != commit:
            raise UserError(f"The Hub did not give {config.path} at {commit}, and the cache has {cached}. Try again.")
        fingerprint = f"commit:{cached}"
    return wrap_dataset(dataset, config.path, fingerprint)


def _load(label: str, path: str, **options: Any) -> Any:
    import datasets

    try:
        return datasets.load_dataset(path, **options)
    except (OSError, ValueError, RuntimeError, httpx2.HTTPError, datasets.exceptions.DatasetsError) as error:
        is_of_the_split = re.match("(Unknown|Bad) split", str(error))
        raise (MissingSplit if is_of_the_split else UserError)(
            f"Cannot load the data set {label}: {first_line(error.__cause__ or error)}"
        ) from error


def _slice(source: Source, split: str) -> Source:
    from datasets import ReadInstruction

    if not isinstance(source, IndexedSource):
        raise UserError(f"A stream cannot be sliced as {split}. Set streaming=false.")
    try:
        (part,) = ReadInstruction.from_spec(split).to_absolute({split.partition("[")[0]: len(source.rows)})
    except (ValueError, KeyError) as error:
        raise UserError(
            f"Cannot read the split {split!r}. Write one slice, such as train[:100] or train[90%:]."
        ) from error
    return dataclasses.replace(source, rows=source.rows[part.from_ : part.to])


def _open_in_memory(config: DatasetConfig, rows: Any) -> Source:
    """Make a source of a list of dicts or a `datasets.Dataset`. The same rows have the same fingerprint in both."""
    if rows is None:
        raise UserError(
            f"{config.path} stands for rows that a trainer is given from Python, and there are none. "
            "Pass them as rows=… or eval_rows=…, or name files in data.dataset.path."
        )
    unused = [key for key in _ONLY_FOR_FILES if getattr(config, key) != DatasetConfig.model_fields[key].default]
    if unused or config.split.partition("[")[0] != "train":
        raise (UserError if unused else MissingSplit)(
            f"`{[*unused, 'split'][0]}` has no effect on rows in memory. Leave it out."
        )
    if isinstance(rows, Sequence) and not isinstance(rows, str):
        records = [Record(f"{config.path}, row {n}", functools.partial(_as_row, row)) for n, row in enumerate(rows, 1)]
        source: Source = IndexedSource(range(len(records)), records.__getitem__, "")
    elif type(rows).__name__ == "Dataset" and hasattr(rows, "with_format"):
        source = wrap_dataset(rows := rows.with_format(None), config.path, "")
    else:
        raise UserError(f"Rows in memory must be a list of dicts or one datasets.Dataset, not a {type(rows).__name__}.")
    digest = hashlib.sha256()
    for row in rows:
        digest.update(json.dumps(_sorted_columns(row), default=_as_json).encode())
    source.fingerprint = f"sha256:{digest.hexdigest()[:32]}"
    return source


def _as_row(row: Any) -> Row:
    if not isinstance(row, Mapping):
        raise BadRow(f'a row must be a dict, such as {{"messages": […]}}, not a {type(row).__name__}.')
    return {str(name): value.tolist() if hasattr(value, "tolist") else value for name, value in row.items()}


def _sorted_columns(row: Any) -> Any:
    """Sort a row's columns and drop the null ones, since Arrow reorders columns and fills in missing ones."""
    if not isinstance(row, Mapping):
        return row
    return sorted(((str(name), value) for name, value in row.items() if value is not None), key=lambda item: item[0])


def _as_json(value: Any) -> Any:
    """Hash an array or an image by its values, and any other object by its type, as its `repr` may hold an address."""
    if isinstance(value, bytes | Image.Image):
        return hashlib.sha256(value if isinstance(value, bytes) else value.tobytes()).hexdigest()
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__
