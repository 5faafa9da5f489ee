"""Writing a stored model as a folder that `transformers` loads, on the host alone, and checking the result."""

import shutil
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from horizonlm_base.errors import UserError, log
from collators.chat.template import ChatTemplate
from collators.chat.tokenizer import fingerprint_tokenizer, has_tokenizer, load_tokenizer
from configs.schema import CollatorConfig
from models.hf.config import architecture_from_hf, architecture_to_hf, read_json, with_text_model
from models.hf.names import Naming, list_tensors
from models.hf.reader import SafetensorsWeights
from models.hf.writer import MAX_FILE_BYTES, Entry, entries_of, safetensors_files
from trainers.storage.export.model_card import model_card
from trainers.storage.export.rounding import warn_of_rounding
from trainers.storage.export.staging import Staging, staged
from trainers.storage.export.surroundings import find_surroundings
from trainers.storage.export.tokenizer_files import generation_settings, write_json, write_tokenizer_files
from trainers.storage.location import Location, locate
from trainers.storage.stored_model import StoredModel, Surroundings


def export_model(
    model: StoredModel,
    out: str | Path | Location,
    dtype: Any = None,
    overwrite: bool = False,
    max_file_bytes: int = MAX_FILE_BYTES,
) -> list[str]:
    """Gives the files' names. `out` changes only once they are complete and verified."""
    return write_model(model, locate(out), dtype, overwrite, max_file_bytes).files


class Export(NamedTuple):
    files: list[str]
    rounded_away: float
    """The share of what training changed."""


def write_model(
    model: StoredModel, out: Location, dtype: Any = None, overwrite: bool = False, max_file_bytes: int = MAX_FILE_BYTES
) -> Export:
    dtype = jnp.dtype(dtype or model.natural_dtype())
    model.warn_of_unread_files()
    around = find_surroundings(model) or Surroundings(None, Naming(), {}, [])
    entries = entries_of(model.weights(), model.architecture, dtype, around.naming)
    entries |= {name: Entry(tensor.type, tensor.read) for name, tensor in around.tensors.items()}
    with staged(out, overwrite, marker="config.json") as staging:
        _write_small_files(model, staging.local, dtype, around)
        for name, content in safetensors_files(entries, max_file_bytes).items():
            (staging.weights / name).write_stream(content)
        _verify_weights(model, staging, around)
    log.info(f"Exported {model.label} to {out} in {dtype.name}, and verified every tensor.")
    return Export(staging.names, warn_of_rounding(model, dtype))


def write_companions(model: StoredModel, folder: Path) -> dict[str, Any]:
    """The tokenizer, the generation config and the model card. Gives the generation settings."""
    source, tokenizer, end_of_turn = model.tokenizer_folder(), None, None
    if has_tokenizer(source):
        tokenizer = load_tokenizer(source, model.label)
    else:
        log.warning(f"{model.label} has no tokenizer, so neither has the export. --tokenizer names one.")
    if tokenizer is not None and tokenizer.chat_template:
        end_of_turn = ChatTemplate(tokenizer, CollatorConfig().template_date, model.label).end_of_turn
    generation = generation_settings([*model.settings_folders(), source], tokenizer, end_of_turn)
    write_tokenizer_files(folder, tokenizer, generation)
    if tokenizer is not None and fingerprint_tokenizer(load_tokenizer(folder, "the export")) != fingerprint_tokenizer(
        tokenizer
    ):
        raise UserError(f"The tokenizer of {model.label} changes when it is saved and loaded, so nothing was exported.")
    metadata = model.checkpoint.metadata if model.checkpoint else None
    card = model_card(metadata, model.architecture.has_reward_head, model.note)
    if model.note:
        log.info(model.note)
    (folder / "README.md").write_text(card, encoding="utf-8")
    return generation


def _write_small_files(model: StoredModel, folder: Path, dtype: Any, around: Surroundings) -> None:
    generation = write_companions(model, folder)
    ids = {key: generation.get(key) for key in ("bos_token_id", "eos_token_id")}
    config = architecture_to_hf(model.architecture) | ids | {"torch_dtype": dtype.name}
    write_json(folder / "config.json", with_text_model(around.config, config) if around.config else config)
    for file in around.files:
        shutil.copyfile(file, folder / file.name)
    _warn_if_the_config_changes_the_tokenizer(model, folder)


def _warn_if_the_config_changes_the_tokenizer(model: StoredModel, folder: Path) -> None:
    """For some families, transformers 5 builds that family's tokenizer, whatever tokenizer.json says."""
    if has_tokenizer(folder):
        trained, served = (
            fingerprint_tokenizer(load_tokenizer(each, model.label)) for each in (model.tokenizer_folder(), folder)
        )
        if served != trained:
            log.warning("AutoTokenizer takes this tokenizer for another kind. Load it with PreTrainedTokenizerFast.")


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
