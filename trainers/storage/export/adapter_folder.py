"""Writing a checkpoint's adapters as a folder that PEFT loads onto the base model, and choosing that base."""

import dataclasses
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from horizonlm_base.errors import UserError, log
from models.hf.peft import PEFT_CONFIG, PEFT_WEIGHTS, peft_config, peft_entries
from models.hf.safetensors_header import read_header
from models.hf.writer import file_content
from models.weights import Combined
from trainers.storage.adapters import BEGAN_ADAPTED, keeps_adapters_apart
from trainers.storage.checkpoints.checkpoint import COMMIT, Checkpoint
from trainers.storage.export.model_card import public_name
from trainers.storage.export.model_files import ADAPTER_BASE
from trainers.storage.export.model_folder import stage_model, write_companions
from trainers.storage.export.staging import Staging, claim_folder, staged
from trainers.storage.export.surroundings import began_with_towers, find_surroundings
from trainers.storage.export.tokenizer_files import write_json
from trainers.storage.input_places import inputs_of_model
from trainers.storage.location import Location, locate
from trainers.storage.origins import BASE, INITIALIZATION, open_origin
from trainers.storage.stored_model import StoredModel


def export_adapter(
    model: StoredModel, out: str | Path | Location, dtype: Any = None, overwrite: bool = False, text_only: bool = False
) -> list[str]:
    """Gives the names of the adapter's files. A base that PEFT could not load is written into a folder among them."""
    claim_folder(out := locate(out), "--out", inputs_of_model(model), overwrite)
    checkpoint, dtype = _with_adapter(model, "--adapter"), jnp.dtype(dtype or jnp.float32)
    config, arrays = checkpoint.metadata["config"], checkpoint.arrays("params")
    if config["model"]["lora"]["also_train"] or config["model"]["extend_vocabulary"]:
        raise UserError(
            "This run changed its base too (model.lora.also_train or model.extend_vocabulary), and an adapter would "
            "lose that. Leave --adapter out, to get the merged model."
        )
    architecture, codec = model.held_architecture.unquantized, model.quantization
    note = (
        codec
        and f"The adapter was trained on its base in {codec}. On the original weights its results differ a little."
    )
    has_towers = began_with_towers(checkpoint.metadata)
    is_inside = has_towers and not text_only
    base = _loadable_base(model, checkpoint.metadata) if is_inside == has_towers else None
    entries = peft_entries(arrays, architecture, dtype, is_inside)
    with staged(out, marker=PEFT_CONFIG) as staging:
        if base is None:
            log.info(f"PEFT cannot load the model that the run began with, so the base goes to {out / ADAPTER_BASE}.")
            _stage_base(without_adapter(model), staging, text_only)
            base = str(out / ADAPTER_BASE), None
        write_companions(dataclasses.replace(model, note=note), staging.local)
        write_json(staging.local / PEFT_CONFIG, peft_config(architecture, *base, is_inside))
        (file := staging.weights / PEFT_WEIGHTS).write_stream(file_content(entries))
        for name, found in read_header(file).items():
            expected = entries[name].read().astype(dtype)
            if not np.isfinite(expected).all() or not np.array_equal(found.read(), expected):
                raise UserError(f"{name} is not finite or reads back changed, so nothing was exported.")
    log.info(f"Exported the adapter of {model.label} to {out} in {dtype.name}, and verified every tensor.")
    if architecture.has_reward_head:
        log.info(f"Load its base as a classifier, with num_labels=1 and pad_token_id={architecture.pad_token_id}.")
    elif is_inside:
        log.info("Load its base with AutoModelForImageTextToText, since the adapter names the whole model's modules.")
    return [name for name in staging.names if not name.startswith(f"{ADAPTER_BASE}/")]


def _stage_base(base: StoredModel, staging: Staging, text_only: bool) -> None:
    (local := staging.local / ADAPTER_BASE).mkdir()
    around = None if text_only else find_surroundings(base)
    stage_model(base, Staging(local, staging.weights / ADAPTER_BASE, []), base.natural_dtype(), around)


def without_adapter(model: StoredModel) -> StoredModel:
    """The frozen weights that a checkpoint's adapter goes on, in the type that the run held them in."""
    _with_adapter(model, "--base")
    assert model.held is not None
    arrays, codec = Combined(model.architecture.parameters, model.held.widened()), model.quantization
    return dataclasses.replace(
        model,
        label=f"the base of {model.label}",
        weights=lambda: arrays,
        surroundings=lambda: find_surroundings(model),
        checkpoint=None,
        held=None,
        note=codec and f"This is the {codec} base that training saw, widened, and not the original.",
    )


def merged_into(model: StoredModel, base: str) -> StoredModel:
    """A quantised run's model, on the `quantized` base that training saw or on the `original` kernels."""
    if not (model.checkpoint and model.quantization):
        raise UserError(
            f"{model.label} was not trained with model.quantize, so it has one base. Leave --merge-into out."
        )
    if base == "quantized":
        return model
    origin = open_origin(metadata := model.checkpoint.metadata)
    while keeps_adapters_apart(metadata) and origin.checkpoint and origin.quantization:  # it took over that state
        origin = open_origin(metadata := origin.checkpoint.metadata)
    kernels, held = origin.parts() if keeps_adapters_apart(metadata) else origin.weights(), model.held_architecture
    parts = Combined(held.unquantized.parameters, model.parts(), kernels)
    name = public_name((origin.base if origin.base and keeps_adapters_apart(metadata) else origin).label)
    note = f"The adapters are merged into the original weights of {name}. Training saw them in {held.quantization}."
    return dataclasses.replace(model.holding(held.unquantized, lambda: parts), note=note)


def _with_adapter(model: StoredModel, flag: str) -> Checkpoint:
    if not (model.checkpoint and model.adapters):
        raise UserError(f"{model.label} was not trained with model.lora, so it has no adapter. Leave {flag} out.")
    return model.checkpoint


def _loadable_base(model: StoredModel, metadata: dict[str, Any]) -> tuple[str, str | None] | None:
    """The name and revision under which PEFT loads the run's base, if it can."""
    named, commit = metadata["config"]["initialization"], metadata["fingerprints"].get(COMMIT)
    is_pinned = commit and BASE not in metadata.get("origins", {}).get(INITIALIZATION, {})
    try:
        origin = open_origin(metadata, check_weights=not is_pinned)
    except UserError:
        return (named, commit) if is_pinned else None  # the Hub keeps a commit, and is only out of reach
    if origin.base and metadata.get(BEGAN_ADAPTED, False):
        origin = origin.base
        named, commit = origin.label, origin.commit
    now = model.architecture
    same = dataclasses.replace(origin.architecture, pad_token_id=now.pad_token_id, has_reward_head=now.has_reward_head)
    is_loadable = commit or (not origin.checkpoint and Path(named, "config.json").exists())
    return (named, commit) if is_loadable and same == now else None
