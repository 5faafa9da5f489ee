"""The exports of a LoRA run: its adapter in PEFT's format, its frozen base, and the choice of base for a merge."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from horizonlm_base.errors import UserError, log
from horizonlm_base.limits import first_matching
from horizonlm_base.location import Location, locate
from horizonlm_store import lineage
from horizonlm_store.checkpoints.checkpoint import COMMIT, Checkpoint
from horizonlm_store.export.model_card import public_name
from horizonlm_store.export.model_folder import (
    Staging,
    stage_model,
    staged,
    write_image_settings,
    write_tokenizer_and_card,
)
from horizonlm_store.lineage import find_extras, inherited_adapters, open_origin
from horizonlm_store.model_files import ADAPTER_BASE, claim_model_folder, write_json
from horizonlm_store.stored_model import StoredModel
from models.architecture import Architecture
from models.hf.names import module_naming
from models.hf.peft import PEFT_CONFIG, PEFT_WEIGHTS
from models.hf.peft_writing import PeftFiles
from models.hf.safetensors_header import read_header
from models.hf.weights import file_content
from models.parameters import EMBEDDING, HEAD
from models.weight_views import ExtendedWeights
from models.weights import CombinedArrays


class _Base(NamedTuple):
    """The model that PEFT is to put the adapter on."""

    name: str
    revision: str | None = None
    outdated: tuple[str, ...] = ()
    """The run has other values for these parameters, even if it did not train them."""
    is_resized: bool = False


def export_adapter(
    model: StoredModel, out: str | Path | Location, dtype: Any = None, overwrite: bool = False, text_only: bool = False
) -> list[str]:
    """Write a LoRA run's adapter as a folder that PEFT loads, and return the names of its files.

    If PEFT could not load the run's base model, that is written too, into the subfolder `adapter_base`.
    """
    claim_model_folder(out := locate(out), "--out", lineage.inputs_of_model(model), overwrite)
    checkpoint, dtype = _require_adapter(model, "--adapter"), jnp.dtype(dtype or jnp.float32)
    assert model.unmerged is not None
    architecture, codec = model.unmerged_architecture.unquantized, model.quantization
    note = f"The adapter was trained on its base in {codec}. On the original weights its results differ a little."
    has_towers = lineage.began_with_towers(checkpoint.metadata)
    keeps_towers, tower = has_towers and not text_only, None if text_only else model.tower()
    if tower and checkpoint.metadata["config"]["model"]["train_vision"] != "none":
        raise UserError(
            f"{model.label} was trained with model.train_vision, and an adapter would lose what its projector has "
            "learnt. Leave out --adapter, for the merged model."
        )
    # The run's own base will not do if it has towers and the adapter is written for the text model alone.
    base = _loadable_base(model, checkpoint.metadata) if keeps_towers == has_towers else None
    naming = module_naming(architecture, keeps_towers)
    files = PeftFiles(architecture, [*_also_trained(architecture), *(base.outdated if base else ())], naming)
    entries = files.entries(model.unmerged.dequantized_weights(), dtype)
    with staged(out, last_file=PEFT_CONFIG) as staging:
        if base is None:
            log.info(f"PEFT cannot load the model that the run began with, so the base goes to {out / ADAPTER_BASE}.")
            _stage_base(without_adapter(model), staging, text_only)
            base = _Base(str(out / ADAPTER_BASE))
        write_tokenizer_and_card(dataclasses.replace(model, note=note if codec else None), staging.local)
        write_image_settings(tower, staging.local)
        write_json(staging.local / PEFT_CONFIG, files.config(base.name, base.revision))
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
    if base.is_resized:
        log.info(f"Before you load it, call resize_token_embeddings({architecture.vocab_size}) on its base.")
    return [name for name in staging.moved_files if not name.startswith(f"{ADAPTER_BASE}/")]


def _also_trained(architecture: Architecture) -> list[str]:
    specs, patterns = architecture.with_adapters(None).parameters, architecture.also_trained
    paths = (path for path, spec in specs.items() if spec.role != "constant")
    return [path for path in paths if first_matching(patterns, path, "model.lora.also_train") is not None]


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


def _loadable_base(model: StoredModel, metadata: dict[str, Any]) -> _Base | None:
    """Return the run's base as PEFT can load it, or None if it cannot."""
    name, commit = metadata["config"]["initialization"], metadata["fingerprints"].get(COMMIT)
    is_pinned = commit and lineage.BASE not in metadata["origins"].get(lineage.INITIALIZATION, {})
    trained = model.architecture
    tables = tuple(path for path in (EMBEDDING, HEAD) if path in trained.parameters)
    try:
        origin = open_origin(metadata, check_weights=not is_pinned)
    except UserError:  # The Hub still has that commit, though it is unreachable now.
        is_resized = metadata["config"]["model"]["extend_vocabulary"]
        return _Base(name, commit, tables * is_resized, is_resized) if is_pinned else None
    if began_adapted := origin.base is not None and metadata.get(lineage.BEGAN_WITH_ADAPTER, False):
        origin = origin.base or origin
        name, commit = origin.label, origin.commit
    is_loadable = commit or (not origin.checkpoint and Path(name, "config.json").exists())
    free = ("pad_token_id", "has_reward_head", "vocab_size", "tie_word_embeddings")  # PEFT's user can change these.
    if not is_loadable or dataclasses.replace(origin.architecture, **{k: getattr(trained, k) for k in free}) != trained:
        return None
    if origin.architecture.vocab_size != trained.vocab_size:
        return _Base(name, commit, tables, is_resized=True)
    if not began_adapted:
        return _Base(name, commit)
    # The first adapter may have brought its own embedding or head, without training them.
    before, now, whole = ExtendedWeights(origin.weights(), trained, 0), model.weights(), (slice(None),) * 2
    outdated = (path for path in tables if not np.array_equal(before.read(path, whole), now.read(path, whole)))
    return _Base(name, commit, tuple(outdated))
