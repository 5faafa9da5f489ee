"""The exports of a LoRA run: its adapter in PEFT's format, its frozen base, and the choice of base for a merge."""

import dataclasses
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from horizonlm_base.errors import UserError, log
from horizonlm_base.location import Location, locate
from horizonlm_store import lineage
from horizonlm_store.checkpoints.checkpoint import COMMIT, Checkpoint
from horizonlm_store.export.model_card import public_name
from horizonlm_store.export.model_folder import Staging, stage_model, staged, write_tokenizer_and_card
from horizonlm_store.lineage import find_extras, inherited_adapters, open_origin
from horizonlm_store.model_files import ADAPTER_BASE, claim_model_folder, write_json
from horizonlm_store.stored_model import StoredModel
from models.hf.peft import PEFT_CONFIG, PEFT_WEIGHTS, peft_config, peft_entries
from models.hf.safetensors_header import read_header
from models.hf.weights import file_content
from models.weights import CombinedArrays


def export_adapter(
    model: StoredModel, out: str | Path | Location, dtype: Any = None, overwrite: bool = False, text_only: bool = False
) -> list[str]:
    """Write a LoRA run's adapter as a folder that PEFT loads, and return the names of its files.

    If PEFT could not load the run's base model, that is written too, into the subfolder `adapter_base`.
    """
    claim_model_folder(out := locate(out), "--out", lineage.inputs_of_model(model), overwrite)
    checkpoint, dtype = _require_adapter(model, "--adapter"), jnp.dtype(dtype or jnp.float32)
    config, arrays = checkpoint.metadata["config"], checkpoint.arrays("params")
    if config["model"]["lora"]["also_train"] or config["model"]["extend_vocabulary"]:
        raise UserError(
            "This run changed its base too (model.lora.also_train or model.extend_vocabulary), and an adapter would "
            "lose that. Leave --adapter out, to get the merged model."
        )
    architecture, codec = model.unmerged_architecture.unquantized, model.quantization
    note = f"The adapter was trained on its base in {codec}. On the original weights its results differ a little."
    has_towers = lineage.began_with_towers(checkpoint.metadata)
    keeps_towers = has_towers and not text_only
    # The run's own base will not do if it has towers and the adapter is written for the text model alone.
    base = _loadable_base(model, checkpoint.metadata) if keeps_towers == has_towers else None
    entries = peft_entries(arrays, architecture, dtype, keeps_towers)
    with staged(out, last_file=PEFT_CONFIG) as staging:
        if base is None:
            log.info(f"PEFT cannot load the model that the run began with, so the base goes to {out / ADAPTER_BASE}.")
            _stage_base(without_adapter(model), staging, text_only)
            base = str(out / ADAPTER_BASE), None
        write_tokenizer_and_card(dataclasses.replace(model, note=note if codec else None), staging.local)
        write_json(staging.local / PEFT_CONFIG, peft_config(architecture, *base, keeps_towers))
        (file := staging.weights / PEFT_WEIGHTS).write_stream(file_content(entries))
        for name, found in read_header(file).items():
            expected = entries[name].read().astype(dtype)
            if not np.isfinite(expected).all() or not np.array_equal(found.read(), expected):
                raise UserError(f"{name} is not finite or reads back changed, so nothing was exported.")
    log.info(f"Exported the adapter of {model.label} to {out} in {dtype.name}, and verified every tensor.")
    if architecture.has_reward_head:
        log.info(f"Load its base as a classifier, with num_labels=1 and pad_token_id={architecture.pad_token_id}.")
    elif keeps_towers:
        log.info("Load its base with AutoModelForImageTextToText, since the adapter names the whole model's modules.")
    return [name for name in staging.moved_files if not name.startswith(f"{ADAPTER_BASE}/")]


def _stage_base(base: StoredModel, staging: Staging, text_only: bool) -> None:
    (local := staging.local / ADAPTER_BASE).mkdir()
    extras = None if text_only else find_extras(base)
    stage_model(base, Staging(local, staging.weights / ADAPTER_BASE, []), base.default_export_dtype(), extras)


def without_adapter(model: StoredModel) -> StoredModel:
    """Return a LoRA checkpoint's frozen base, in the dtype that the run kept it in."""
    _require_adapter(model, "--base")
    assert model.unmerged is not None
    arrays, codec = (
        CombinedArrays(model.architecture.parameters, model.unmerged.dequantized_weights()),
        model.quantization,
    )
    return dataclasses.replace(
        model,
        label=f"the base of {model.label}",
        weights=lambda: arrays,
        extras=lambda: find_extras(model),
        checkpoint=None,
        unmerged=None,
        note=codec and f"This is the {codec} base that training saw, widened, and not the original.",
    )


def merged_into(model: StoredModel, base: str) -> StoredModel:
    """Merge a QLoRA run's adapters into the `quantized` base that training saw, or into the `original` weights."""
    if not (model.checkpoint and model.quantization):
        raise UserError(
            f"{model.label} was not trained with model.quantize, so it has one base. Leave --merge-into out."
        )
    if base == "quantized":
        return model
    origin = open_origin(metadata := model.checkpoint.metadata)
    while inherited_adapters(metadata) and origin.checkpoint and origin.quantization:  # Go back to unquantised weights.
        origin = open_origin(metadata := origin.checkpoint.metadata)
    inherits, unquantized = inherited_adapters(metadata), model.unmerged_architecture.unquantized
    kernels = origin.unmerged_weights() if inherits else origin.weights()
    weights = CombinedArrays(unquantized.parameters, model.unmerged_weights(), kernels)
    name = public_name((origin.base if origin.base and inherits else origin).label)
    note = f"The adapters are merged into the original weights of {name}. Training saw them in {model.quantization}."
    return dataclasses.replace(model.with_unmerged(unquantized, lambda: weights), note=note)


def _require_adapter(model: StoredModel, flag: str) -> Checkpoint:
    if not (model.checkpoint and model.adapters):
        raise UserError(f"{model.label} was not trained with model.lora, so it has no adapter. Leave {flag} out.")
    return model.checkpoint


def _loadable_base(model: StoredModel, metadata: dict[str, Any]) -> tuple[str, str | None] | None:
    """Return the name and revision under which PEFT can load the run's base, or None if it cannot."""
    name, commit = metadata["config"]["initialization"], metadata["fingerprints"].get(COMMIT)
    is_pinned = commit and lineage.BASE not in metadata["origins"].get(lineage.INITIALIZATION, {})
    try:
        origin = open_origin(metadata, check_weights=not is_pinned)
    except UserError:
        return (name, commit) if is_pinned else None  # The Hub still has that commit, though it is unreachable now.
    if origin.base and metadata.get(lineage.BEGAN_WITH_ADAPTER, False):
        origin = origin.base
        name, commit = origin.label, origin.commit
    trained = model.architecture
    head: dict[str, Any] = {"pad_token_id": trained.pad_token_id, "has_reward_head": trained.has_reward_head}
    is_loadable = commit or (not origin.checkpoint and Path(name, "config.json").exists())
    return (name, commit) if is_loadable and dataclasses.replace(origin.architecture, **head) == trained else None
