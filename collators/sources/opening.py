"""From `data.dataset` to a source."""

import dataclasses
import functools
import glob
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import httpx2
import huggingface_hub

from horizonlm_base import hub
from horizonlm_base.errors import UserError, first_few, first_line
from collators.account import DATA_FILE, Account
from collators.sources import orders, sums
from collators.sources.base import MAX_ROW_BYTES, IndexedSource, Source
from collators.sources.csv_files import CsvReader
from collators.sources.files import is_compressed, is_remote, local_copy, reading, suffix_of
from collators.sources.finding import FORMATS, MissingSplit, choose_split, find_files, format_of
from collators.sources.hf_datasets import wrap_dataset
from collators.sources.json_files import json_reader
from collators.sources.memory import open_rows
from collators.sources.pins import Pins, pinned
from collators.sources.row_files import FileStream, MakeReader, index_files
from collators.sources.text_files import TextReader
from configs.schema import DatasetConfig
from configs.schema.data import IN_MEMORY

_COMMIT = re.compile("[0-9a-f]{40}")
_DESCRIBES_A_FOLDER = re.compile(r"(?i)(^|/)(readme|licen[cs]e|requirements|dataset_infos?|config|meta(data)?)\.")
_BYTES_A_TOKEN = 3
"""Low for most text, so that a passage seldom has to be split again."""
_BUILT_IN = {orders.PATH: orders.generate_orders, sums.PATH: sums.generate_sums}


def open_source(
    config: DatasetConfig,
    max_length: int = 1024,
    account: Account | None = None,
    in_memory: Mapping[str, Any] | None = None,
) -> Source:
    """`max_length` sizes the passages of a plain text. `account` gets the files of a folder that are not read.

    `in_memory` has the rows that were given from Python, by their paths.
    """
    if hub.is_hub_id(config.path) and suffix_of(config.path) not in FORMATS:
        _refuse_quoted(config)
        return _open_hub(config)
    if config.name is not None or config.revision is not None:
        raise UserError(
            f"`name` and `revision` select within a Hub data set, and {config.path} is local or in a bucket. "
            "Leave them out."
        )
    split, is_sliced = config.split.partition("[")[0], "[" in config.split
    if config.path in _BUILT_IN:
        _refuse_text_rows(config)
        _refuse_quoted(config)
        source: Source = _BUILT_IN[config.path](split)
    elif config.path.startswith(IN_MEMORY):
        source = open_rows(config, (in_memory or {}).get(config.path))
    else:
        source = _open_files(config, split, max_length, account or Account())
    return _slice(source, config.split) if is_sliced else source


def _open_files(config: DatasetConfig, split: str, max_length: int, account: Account) -> Source:
    folder = Path(config.path).expanduser()
    with reading(config.path):
        if config.data_files is None and any((folder / name).exists() for name in ("state.json", "dataset_dict.json")):
            return _open_saved(folder, split, config)
    found = find_files(config.path, config.data_files, split)
    alike = (name for name in found.of_no_split if suffix_of(name) in map(suffix_of, found.files[:1]))
    if split == "train" and (stray := [name for name in alike if not _DESCRIBES_A_FOLDER.search(name)]):
        raise UserError(
            f"{config.path} has {first_few(stray, separator=', ')}, whose name puts it in no split, so it would not be "
            "trained on. Choose the files with data.dataset.data_files, or give a glob as the path."
        )
    account.add(config.path, DATA_FILE, [*found.of_other_splits, *found.of_no_split])
    kind, pins = format_of(found.files), Pins(found.files, sampled=config.streaming)
    fingerprint = pins.fingerprint
    if kind != "csv":
        _refuse_quoted(config)
    make_reader: MakeReader
    if kind == "text":
        unit, size = config.text_rows or "passage", min(_BYTES_A_TOKEN * max_length, MAX_ROW_BYTES // 2)
        make_reader = functools.partial(TextReader, unit=unit, passage_bytes=size)
        fingerprint += f" by {size} bytes" if unit == "passage" else f" by {unit}"
    else:
        _refuse_text_rows(config)
        if kind in ("parquet", "arrow"):
            return _open_columnar(config, kind, pins)
        read_table = functools.partial(CsvReader, quoted=config.quoted)
        make_reader = read_table if kind == "csv" else json_reader
    if config.streaming:
        return FileStream(pins, make_reader, fingerprint)
    return index_files(pins, make_reader, fingerprint)


def _refuse_text_rows(config: DatasetConfig) -> None:
    if config.text_rows is not None:
        raise UserError(f"`text_rows` has an effect only on .txt files, and {config.path} has none. Leave it out.")


def _refuse_quoted(config: DatasetConfig) -> None:
    if config.quoted is not None:
        raise UserError(f"`quoted` has an effect only on .csv and .tsv files, unlike {config.path}. Leave it out.")


def _open_columnar(config: DatasetConfig, kind: str, pins: Pins) -> Source:
    """Without streaming, `datasets` reads a copy in its own cache."""
    paths = [file if config.streaming and not is_compressed(file) else local_copy(file) for file in pins.files]
    # `datasets` would take brackets in a file's name for a glob.
    names = [glob.escape(path if is_remote(path) else os.path.realpath(path)) for path in paths]
    with reading(config.path):
        dataset = _load(config.path, kind, data_files=names, split="train", streaming=config.streaming)
    source = wrap_dataset(dataset, config.path, pins.fingerprint)
    return pinned(source, pins) if config.streaming else source


def _open_saved(folder: Path, split: str, config: DatasetConfig) -> Source:
    """A local `save_to_disk` folder. It is memory-mapped, so there is nothing to gain from streaming it."""
    import datasets

    _refuse_text_rows(config)
    _refuse_quoted(config)
    saved = datasets.load_from_disk(str(folder))
    dataset = choose_split(saved if isinstance(saved, dict) else {"train": saved}, split, str(folder))
    pins = Pins([file["filename"] for file in dataset.cache_files], sampled=config.streaming)
    return pinned(wrap_dataset(dataset, str(folder), pins.fingerprint), pins)


def _open_hub(config: DatasetConfig) -> Source:
    with hub.explain_failures(config.path, "dataset"):
        commit, fingerprint = config.revision, f"offline:{config.path}@{config.revision}"
        if not huggingface_hub.is_offline_mode():
            commit = huggingface_hub.dataset_info(config.path, revision=config.revision, timeout=10).sha
            fingerprint = f"commit:{commit}"
            huggingface_hub.auth_check(config.path, repo_type="dataset")
    options = config.model_dump(include={"name", "data_files", "split", "streaming"})
    if config.text_rows == "passage":
        raise UserError(
            f"Text on the Hub is not read by passage. Choose another `text_rows`, or download {config.path}."
        )
    if config.text_rows is not None:  # `datasets` refuses this for any other format
        options["sample_by"] = "document" if config.text_rows == "file" else config.text_rows
    dataset = _load(config.path, config.path, revision=commit, **options)
    # When the Hub fails, `datasets` takes its newest cached copy, of whatever revision. The folder's name tells.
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
