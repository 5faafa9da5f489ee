"""From `data.dataset` to a source."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import httpx2
import huggingface_hub

from collators.sources import json_files, local_files, orders
from collators.sources.base import IndexedSource, Source
from collators.sources.hf_datasets import wrap_dataset
from configs import hub
from configs.errors import UserError, first_line, suggest
from configs.schema import DatasetConfig


def open_source(config: DatasetConfig) -> Source:
    if _is_on_the_hub(config.path):
        return _open_hub(config)
    if config.name is not None or config.revision is not None:
        raise UserError(
            f"`name` and `revision` select within a Hub data set, and {config.path} is local. Leave them out."
        )
    if "://" in config.path:
        raise UserError(f"Cannot read data from {config.path}. Copy it to this machine, or give a Hub id.")
    split, is_sliced = config.split.partition("[")[0], "[" in config.split
    try:
        source = orders.generate_orders(split) if config.path == orders.PATH else _open_local(config, split)
    except OSError as error:
        raise UserError(f"Cannot read {config.path}: {first_line(error)}") from error
    return _slice(source, config.split) if is_sliced else source


def _is_on_the_hub(path: str) -> bool:
    return hub.is_hub_id(path) and Path(path).suffix.lower() not in local_files.FORMATS


def _open_local(config: DatasetConfig, split: str) -> Source:
    folder = Path(config.path).expanduser()
    if config.data_files is None and any((folder / name).exists() for name in ("state.json", "dataset_dict.json")):
        return _open_saved(folder, split, config.streaming)
    files = local_files.find_files(config.path, config.data_files, split)
    kind, fingerprint = local_files.format_of(files), local_files.fingerprint_files(files, sampled=config.streaming)
    if kind != "json":
        # `datasets` would take brackets in a file's name for a glob.
        names = [re.sub(r"([\[*?])", r"[\1]", str(file.resolve())) for file in files]
        dataset = _load(config.path, kind, data_files=names, split="train", streaming=config.streaming)
        return wrap_dataset(dataset, config.path, fingerprint)
    if not any(map(json_files.is_json_list, files)) and config.streaming:
        return json_files.JsonLinesStream(files, fingerprint)
    return json_files.index_json_files(files, fingerprint)


def _open_saved(folder: Path, split: str, streaming: bool) -> Source:
    """A `save_to_disk` folder. It is memory-mapped, so there is nothing to gain from streaming it."""
    import datasets

    saved = datasets.load_from_disk(str(folder))
    splits = saved if isinstance(saved, dict) else {"train": saved}
    if split not in splits:
        raise UserError(f"{folder} has no split {split!r}, only {', '.join(splits)}.{suggest(split, splits)}")
    files = [Path(file["filename"]) for file in splits[split].cache_files]
    return wrap_dataset(splits[split], str(folder), local_files.fingerprint_files(files, sampled=streaming))


def _open_hub(config: DatasetConfig) -> Source:
    with hub.explain_failures(config.path, "dataset"):
        commit, fingerprint = config.revision, f"offline:{config.path}@{config.revision}"
        if not huggingface_hub.is_offline_mode():
            commit = huggingface_hub.dataset_info(config.path, revision=config.revision, timeout=10).sha
            fingerprint = f"commit:{commit}"
            huggingface_hub.auth_check(config.path, repo_type="dataset")
    options = config.model_dump(include={"name", "data_files", "split", "streaming"})
    return wrap_dataset(_load(config.path, config.path, revision=commit, **options), config.path, fingerprint)


def _load(label: str, path: str, **options: Any) -> Any:
    import datasets

    try:
        return datasets.load_dataset(path, **options)
    except (OSError, ValueError, RuntimeError, httpx2.HTTPError, datasets.exceptions.DatasetsError) as error:
        raise UserError(f"Cannot load the data set {label}: {first_line(error.__cause__ or error)}") from error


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
