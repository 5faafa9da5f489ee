"""Writing a stored model as a folder that `transformers` loads, on the host alone, and checking the result."""

import shutil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from horizonlm_base.errors import UserError, log
from collators.chat.template import ChatTemplate
from collators.chat.tokenizer import fingerprint_tokenizer, has_tokenizer, load_tokenizer
from configs.schema import CollatorConfig
from models.hf.config import architecture_from_hf, architecture_to_hf, read_json, with_text_model
from models.hf.names import Naming, list_tensors
from models.hf.reader import SafetensorsWeights
from models.hf.writer import MAX_FILE_BYTES, Entry, entries_of, safetensors_files
from trainers.storage.export.model_card import model_card, published_note
from trainers.storage.export.model_files import PLAIN_TOKENIZER, refuse_foreign_settings
from trainers.storage.export.rounding import choose_dtype
from trainers.storage.export.staging import Staging, claim_folder, staged
from trainers.storage.export.surroundings import find_surroundings
from trainers.storage.export.tokenizer_files import (
    generation_settings,
    without_places,
    write_json,
    write_tokenizer_files,
)
from trainers.storage.input_places import inputs_of_model
from trainers.storage.location import Location, locate
from trainers.storage.stored_model import StoredModel, Surroundings

_PLAIN_CLASS = """from transformers import PreTrainedTokenizerFast


class PlainTokenizer(PreTrainedTokenizerFast):
    pass
"""


def export_model(
    model: StoredModel,
    out: str | Path | Location,
    dtype: Any = None,
    overwrite: bool = False,
    max_file_bytes: int = MAX_FILE_BYTES,
    text_only: bool = False,
) -> list[str]:
    """Gives the files' names. `out` changes only once they are complete and verified."""
    return write_model(model, locate(out), dtype, overwrite, max_file_bytes, text_only).files


class Export(NamedTuple):
    files: list[str]
    rounded_away: float | None
    """The share of what training changed, or `None` if that is not known."""


def write_model(
    model: StoredModel,
    out: Location,
    dtype: Any = None,
    overwrite: bool = False,
    max_file_bytes: int = MAX_FILE_BYTES,
    text_only: bool = False,
) -> Export:
    claim_folder(out, "--out", inputs_of_model(model), overwrite)
    model.warn_of_unread_files()
    around = None if text_only else find_surroundings(model)
    dtype, rounded_away = choose_dtype(model, dtype)
    with staged(out, marker="config.json") as staging:
        stage_model(model, staging, dtype, around, max_file_bytes)
    log.info(f"Exported {model.label} to {out} in {dtype.name}, and verified every tensor.")
    return Export(staging.names, rounded_away)


def stage_model(
    model: StoredModel, staging: Staging, dtype: Any, around: Surroundings | None, max_file_bytes: int = MAX_FILE_BYTES
) -> None:
    around = around or Surroundings(None, Naming(), {}, [])
    _write_small_files(model, staging.local, dtype, around)
    entries = entries_of(model.weights(), model.architecture, dtype, around.naming)
    entries |= {name: Entry(tensor.type, tensor.read) for name, tensor in around.tensors.items()}
    for name, content in safetensors_files(entries, max_file_bytes).items():
        (staging.weights / name).write_stream(content)
    _verify_weights(model, staging, around)


def open_tokenizer(model: StoredModel) -> Any:
    """For an export, which passes on what the model's folders say."""
    if not has_tokenizer(source := model.tokenizer_folder()):
        raise UserError(f"{model.label} has no tokenizer, which an export must hold. --tokenizer names one.")
    for folder in [*model.settings_folders(), source]:
        refuse_foreign_settings(folder)
    return load_tokenizer(source, model.label)


def write_companions(model: StoredModel, folder: Path) -> dict[str, Any]:
    """The tokenizer, the generation config and the model card. Gives the generation settings."""
    tokenizer, end_of_turn = open_tokenizer(model), None
    if tokenizer.chat_template:
        end_of_turn = ChatTemplate(tokenizer, CollatorConfig().template_date, model.label).end_of_turn
    generation = generation_settings([*model.settings_folders(), model.tokenizer_folder()], tokenizer, end_of_turn)
    write_tokenizer_files(folder, tokenizer, generation)
    if _fingerprint(folder) != fingerprint_tokenizer(tokenizer):
        raise UserError(f"The tokenizer of {model.label} changes when it is saved and loaded, so nothing was exported.")
    metadata = model.checkpoint.metadata if model.checkpoint else None
    card = model_card(metadata, model.architecture.has_reward_head, published_note(model))
    if model.note:
        log.info(model.note)
    (folder / "README.md").write_text(card, encoding="utf-8")
    return generation


def _write_small_files(model: StoredModel, folder: Path, dtype: Any, around: Surroundings) -> None:
    generation = write_companions(model, folder)
    trained = _fingerprint(folder)
    ids = {key: generation.get(key) for key in ("bos_token_id", "eos_token_id")}
    config = architecture_to_hf(model.architecture) | ids | {"torch_dtype": dtype.name}
    write_json(folder / "config.json", with_text_model(around.config, config) if around.config else config)
    for file in around.files:
        refuse_foreign_settings(file.parent)
        shutil.copyfile(file, folder / file.name)
        if (settings := read_json(file)) != without_places(settings):
            write_json(folder / file.name, settings)
    if _fingerprint(folder) != trained:
        _keep_own_tokenizer(folder)
        if _fingerprint(folder) != trained:
            raise UserError(
                f"transformers would load another tokenizer for a {model.architecture.model_type} model than that of "
                f"{model.label}. Name one of that family with --tokenizer, or export with --gguf."
            )


def _keep_own_tokenizer(folder: Path) -> None:
    """For some families transformers 5 builds that family's, whatever tokenizer.json says, unless a class is mapped.

    It then reads tokenizer.json as it is. Only `trust_remote_code=True` has it import the class.
    """
    (folder / f"{PLAIN_TOKENIZER}.py").write_text(_PLAIN_CLASS)
    mapped = {"auto_map": {"AutoTokenizer": [None, f"{PLAIN_TOKENIZER}.PlainTokenizer"]}}
    write_json(folder / "tokenizer_config.json", read_json(folder / "tokenizer_config.json") | mapped)


def _fingerprint(folder: Path) -> dict[str, str]:
    return fingerprint_tokenizer(load_tokenizer(folder, "the export"))


def _verify_weights(model: StoredModel, staging: Staging, around: Surroundings) -> None:
    architecture = architecture_from_hf(read_json(staging.local / "config.json"), "the export")
    written = SafetensorsWeights(staging.weights, architecture)
    for tensor in list_tensors(model.architecture):
        array = written.read(tensor.path, tensor.selection)
        if not np.isfinite(array).all():
            raise UserError(f"{tensor.name} is not finite in {array.dtype}. Export an earlier step, or in float32.")
        if not np.array_equal(
            array, model.weights().read(tensor.path, tensor.selection).astype(array.dtype, copy=False)
        ):
            raise UserError(f"{tensor.name} reads back changed, so nothing was exported. Check the disk.")
    for name, spare in around.tensors.items():
        if written.spare[name].read().tobytes() != spare.read().tobytes():
            raise UserError(f"{name} reads back changed, so nothing was exported. Check the disk.")
