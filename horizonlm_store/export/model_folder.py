"""The export to a Hugging Face folder. Files go to a staging area, are read back, and only then move into place."""

import contextlib
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from horizonlm_base.errors import UserError, log
from horizonlm_base.location import Location, disk_errors, in_parallel, locate, sync_tree
from collators.chat.template import ChatTemplate
from collators.chat.tokenizer import fingerprint_tokenizer, has_tokenizer, load_tokenizer
from collators.images.processing import IMAGE_PROCESSOR, SETTINGS_FILE, WHOLE_PROCESSOR_FILE
from configs.schema import CollatorConfig
from horizonlm_store import model_files
from horizonlm_store.export.model_card import model_card, public_note
from horizonlm_store.export.rounding import choose_dtype
from horizonlm_store.lineage import find_extras, inputs_of_model
from horizonlm_store.model_files import MODEL_FILE, PLAIN_TOKENIZER, STAGING_PREFIX, SWAP_MARKER, write_json
from horizonlm_store.scratch import Scratch
from horizonlm_store.stored_model import HfExtras, StoredModel
from horizonlm_store.stored_tower import StoredTower
from models.hf.config import architecture_from_hf, architecture_to_hf, read_json, with_text_model
from models.hf.names import Naming, list_tensors
from models.hf.peft import PEFT_CONFIG
from models.hf.tower import tower_entries
from models.hf.weights import MAX_FILE_BYTES, Entry, SafetensorsWeights, entries_of, safetensors_files
from models.weights import byte_size

_PLAIN_TOKENIZER_CODE = """from transformers import PreTrainedTokenizerFast


class PlainTokenizer(PreTrainedTokenizerFast):
    pass
"""


class Export(NamedTuple):
    """The files written, and the share of training's change that their dtype rounds away, if that is known."""

    files: list[str]
    rounded_away: float | None


class Staging(NamedTuple):
    """Where an export's files wait: small ones in `local`, and weights on the destination's own disk or bucket."""

    local: Path
    weights: Location
    moved_files: list[str]  # filled once the files are in place


def export_model(
    model: StoredModel,
    out: str | Path | Location,
    dtype: Any = None,
    overwrite: bool = False,
    max_file_bytes: int = MAX_FILE_BYTES,
    text_only: bool = False,
) -> list[str]:
    """Write a folder that `transformers` loads, with any adapters merged, and return the names of its files."""
    return write_model(model, locate(out), dtype, overwrite, max_file_bytes, text_only).files


def write_model(
    model: StoredModel,
    out: Location,
    dtype: Any = None,
    overwrite: bool = False,
    max_file_bytes: int = MAX_FILE_BYTES,
    text_only: bool = False,
) -> Export:
    model_files.claim_model_folder(out, "--out", inputs_of_model(model), overwrite)
    model.warn_of_unread_files()
    extras = None if text_only else find_extras(model)
    dtype, rounded_away = choose_dtype(model, dtype)
    with staged(out, last_file="config.json") as staging:
        stage_model(model, staging, dtype, extras, max_file_bytes)
    log.info(f"Exported {model.label} to {out} in {dtype.name}, and verified every tensor.")
    return Export(staging.moved_files, rounded_away)


def stage_model(
    model: StoredModel, staging: Staging, dtype: Any, extras: HfExtras | None, max_file_bytes: int = MAX_FILE_BYTES
) -> None:
    """Write all of a model's files to `staging`, and verify them."""
    extras = extras or HfExtras(None, Naming(), {}, [])
    _write_small_files(model, staging.local, dtype, extras)
    entries = entries_of(model.weights(), model.architecture, dtype, extras.naming)
    others = {name: Entry(tensor.type, tensor.read) for name, tensor in extras.tensors.items()}
    if tower := extras.tower:
        table = tower.spec.parameters(model.architecture.hidden_size)
        others |= tower_entries(tower.spec, table, tower.weights(), extras.tensors, dtype)
    entries |= others
    largest_file = min(sum(byte_size(entry.type) for entry in entries.values()), max_file_bytes)
    for name, content in safetensors_files(entries, max_file_bytes).items():
        (staging.weights / name).write_stream(content, largest_file)
    _verify_weights(model, staging, others)


def open_tokenizer(model: StoredModel) -> Any:
    """Load a model's tokenizer for an export, after checking that its settings files are safe to publish."""
    if not has_tokenizer(source := model.tokenizer_folder()):
        raise UserError(f"{model.label} has no tokenizer, which an export must hold. --tokenizer names one.")
    for folder in [*model.settings_folders(), source]:
        model_files.refuse_outside_links(folder)
    return load_tokenizer(source, model.label)


def write_tokenizer_and_card(model: StoredModel, folder: Path) -> dict[str, Any]:
    """Write the tokenizer, the generation config and the model card, and return the generation config."""
    tokenizer, end_of_turn = open_tokenizer(model), None
    if tokenizer.chat_template:
        end_of_turn = ChatTemplate(tokenizer, CollatorConfig().template_date, model.label).end_of_turn
    sources = [*model.settings_folders(), model.tokenizer_folder()]
    generation = model_files.generation_settings(sources, tokenizer, end_of_turn)
    model_files.write_tokenizer_files(folder, tokenizer, generation)
    if _tokenizer_fingerprint(folder) != fingerprint_tokenizer(tokenizer):
        raise UserError(f"The tokenizer of {model.label} changes when it is saved and loaded, so nothing was exported.")
    metadata = model.checkpoint.metadata if model.checkpoint else None
    card = model_card(metadata, model.architecture.has_reward_head, public_note(model))
    if model.note:
        log.info(model.note)
    (folder / "README.md").write_text(card, encoding="utf-8")
    return generation


def _write_small_files(model: StoredModel, folder: Path, dtype: Any, extras: HfExtras) -> None:
    generation = write_tokenizer_and_card(model, folder)
    trained = _tokenizer_fingerprint(folder)
    ids = {key: generation.get(key) for key in ("bos_token_id", "eos_token_id")}
    config = architecture_to_hf(model.architecture) | ids | {"torch_dtype": dtype.name}
    write_json(folder / "config.json", with_text_model(extras.config, config) if extras.config else config)
    for file in extras.files:
        model_files.refuse_outside_links(file.parent)
        shutil.copyfile(file, folder / file.name)
        if (settings := read_json(file)) != model_files.without_local_paths(settings):
            write_json(folder / file.name, settings)
    write_image_settings(extras.tower, folder)
    if _tokenizer_fingerprint(folder) != trained:
        _pin_tokenizer_class(folder)
        if _tokenizer_fingerprint(folder) != trained:
            raise UserError(
                f"transformers would load another tokenizer for a {model.architecture.model_type} model than that of "
                f"{model.label}. Name one of that family with --tokenizer, or export with --gguf."
            )


def write_image_settings(tower: StoredTower | None, folder: Path) -> None:
    """Write the image processor's settings that a run trained with, in each place where transformers looks."""
    if tower is None:
        return
    write_json(folder / SETTINGS_FILE, settings := read_json(tower.settings_folder() / SETTINGS_FILE))
    if (file := folder / WHOLE_PROCESSOR_FILE).exists() and IMAGE_PROCESSOR in (whole := read_json(file)):
        write_json(file, whole | {IMAGE_PROCESSOR: settings})


def _pin_tokenizer_class(folder: Path) -> None:
    """Make transformers 5 read tokenizer.json as it is, where it would build the model family's usual tokenizer.

    An `auto_map` entry is enough for that. The class itself is imported only with `trust_remote_code=True`.
    """
    (folder / f"{PLAIN_TOKENIZER}.py").write_text(_PLAIN_TOKENIZER_CODE)
    auto_map = {"auto_map": {"AutoTokenizer": [None, f"{PLAIN_TOKENIZER}.PlainTokenizer"]}}
    write_json(folder / "tokenizer_config.json", read_json(folder / "tokenizer_config.json") | auto_map)


def _tokenizer_fingerprint(folder: Path) -> dict[str, str]:
    return fingerprint_tokenizer(load_tokenizer(folder, "the export"))


def _verify_weights(model: StoredModel, staging: Staging, others: Mapping[str, Entry]) -> None:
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
    for name, entry in others.items():
        if written.spare[name].read().tobytes() != entry.read().astype(entry.type.dtype, copy=False).tobytes():
            raise UserError(f"{name} reads back changed, so nothing was exported. Check the disk.")


@contextlib.contextmanager
def staged(out: Location, last_file: str) -> Iterator[Staging]:
    """Provide a staging area, and replace the model in `out` with its files if the block succeeds.

    `last_file` is the config without which the folder does not load, so half an export cannot pass for a model.
    """
    with disk_errors(out), contextlib.ExitStack() as stack:
        if out.path:
            out.path.mkdir(parents=True, exist_ok=True)
        local = stack.enter_context(Scratch(out.path, STAGING_PREFIX)).path
        staging = Staging(local, locate(local) if out.path else out / f"{STAGING_PREFIX}weights", [])
        if not out.path:
            staging.weights.remove()
            stack.callback(staging.weights.remove)
        yield staging
        sync_tree(local)
        (staging.weights / SWAP_MARKER).write(b"")
        (staging.weights / SWAP_MARKER).move_to(out / SWAP_MARKER)
        for name in ["config.json", PEFT_CONFIG, *filter(MODEL_FILE.fullmatch, out.children())]:
            (out / name).remove()
        staging.moved_files.extend(_move_files({locate(local), staging.weights}, out, last_file))
        (out / SWAP_MARKER).remove()


def _move_files(folders: set[Location], out: Location, last_file: str) -> list[str]:
    files = {name: (folder / name, size) for folder in folders for name, size in folder.files().items()}
    others = sorted(files.keys() - {last_file})
    in_parallel(lambda name: files[name][0].move_to(out / name), others)
    if lost := [name for name in others if (out / name).size() != files[name][1]]:
        raise UserError(f"{out} does not hold {lost[0]} as it was written. Export again.")
    files[last_file][0].move_to(out / last_file)
    return [*others, last_file]
