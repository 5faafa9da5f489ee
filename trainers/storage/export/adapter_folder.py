"""Writing a checkpoint's adapters as a folder that PEFT loads onto the base model."""

import dataclasses
import shlex
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from horizonlm_base.errors import UserError, log
from models.hf.names import FileTensor, list_file_tensors, list_tensors
from models.hf.safetensors_header import read_header
from models.hf.writer import file_content
from models.lora import PEFT_CONFIG, PEFT_WEIGHTS, AtOneScale, peft_config
from trainers.storage.checkpoints.checkpoint import COMMIT, Checkpoint
from trainers.storage.export.model_folder import write_companions
from trainers.storage.export.staging import staged
from trainers.storage.export.tokenizer_files import write_json
from trainers.storage.location import Location, locate
from trainers.storage.origins import open_origin
from trainers.storage.stored_model import StoredModel


def export_adapter(
    model: StoredModel, out: str | Path | Location, dtype: Any = None, overwrite: bool = False
) -> list[str]:
    """Gives the files' names."""
    checkpoint, dtype = _with_adapter(model, "--adapter"), jnp.dtype(dtype or jnp.float32)
    config, arrays = checkpoint.metadata["config"], checkpoint.arrays("params")
    if config["model"]["lora"]["also_train"] or config["model"]["extend_vocabulary"]:
        raise UserError(
            "This run changed its base too (model.lora.also_train or model.extend_vocabulary), and an adapter would "
            "lose that. Leave --adapter out, to get the merged model."
        )
    architecture = dataclasses.replace(model.architecture, adapters=model.adapters)
    tensors = [tensor for tensor in list_file_tensors(architecture) if tensor.parts[0].spec.role == "adapter"]
    if fused := [tensor.name for tensor in tensors if tensor.name != tensor.parts[0].name]:
        raise UserError(f"PEFT would take {fused[0]} for one adapter. Leave --adapter out, to get the merged model.")
    if architecture.has_reward_head:  # PEFT keeps it whole, under its name in the model that PEFT wraps
        (head,) = list_tensors(architecture, [architecture.head_path])
        tensors.append(FileTensor(f"base_model.model.{head.name}", (head,)))
    base, advice = _find_base(model, checkpoint.metadata, locate(out))
    weights = AtOneScale(arrays, architecture)
    with staged(locate(out), overwrite, marker=PEFT_CONFIG) as staging:
        write_companions(model, staging.local)
        write_json(staging.local / PEFT_CONFIG, peft_config(architecture, *base))
        (file := staging.weights / PEFT_WEIGHTS).write_stream(file_content(tensors, weights, dtype))
        found = read_header(file)
        for tensor in tensors:
            expected, start = tensor.read(weights).astype(dtype), found[tensor.name].offset
            if not np.isfinite(expected).all() or file.read_range(start, start + expected.nbytes) != expected.tobytes():
                raise UserError(f"{tensor.name} is not finite or reads back changed, so nothing was exported.")
    log.info(f"Exported the adapter of {model.label} to {out} in {dtype.name}, and verified every tensor.")
    if architecture.has_reward_head:
        log.info(f"Load its base as a classifier, with num_labels=1 and pad_token_id={architecture.pad_token_id}.")
    if advice:
        log.warning(advice)
    return staging.names


def without_adapter(model: StoredModel) -> StoredModel:
    """The frozen weights that a checkpoint's adapter goes on, in the type that the run held them in."""
    arrays = _with_adapter(model, "--base").arrays("params")
    arrays.types = {path: array for path, array in arrays.types.items() if path in model.architecture.parameters}
    return dataclasses.replace(
        model,
        label=f"the base of {model.label}",
        weights=lambda: arrays,
        checkpoint=None,
        adapters=(),
    )


def _with_adapter(model: StoredModel, flag: str) -> Checkpoint:
    if not (model.checkpoint and model.adapters):
        raise UserError(f"{model.label} was not trained with model.lora, so it has no adapter. Leave {flag} out.")
    return model.checkpoint


def _find_base(
    model: StoredModel, metadata: dict[str, Any], out: Location
) -> tuple[tuple[str, str | None], str | None]:
    """The name and revision under which PEFT loads the base, and what the user has to do first, if anything."""
    named, commit = metadata["config"]["initialization"], metadata["fingerprints"].get(COMMIT)
    try:
        origin = open_origin(metadata, check_weights=commit is None)
    except UserError as error:
        cause = None if commit else str(error)  # the Hub keeps a commit, and is only out of reach
    else:
        now = model.architecture
        same = dataclasses.replace(
            origin.architecture, pad_token_id=now.pad_token_id, has_reward_head=now.has_reward_head
        )
        is_loadable = commit or (not origin.checkpoint and Path(named, "config.json").exists())
        cause = f"Its base is {origin.label}, which PEFT cannot load." if not is_loadable else None
        if is_loadable and same != now:
            cause = f"The run changed the architecture of its base, {named}."
    if cause is None:
        return (named, commit), None
    folder = f"{out.path or out.name}-base"
    command = shlex.join(["python", "-m", "tools.export", model.label, "--base", "--out", folder])
    return (folder, None), f"{cause} The adapter loads once that base is exported: {command}"
