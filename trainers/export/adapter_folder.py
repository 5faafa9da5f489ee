"""Writing a checkpoint's adapters as a folder that PEFT loads onto the base model."""

import dataclasses
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import load_file

from configs.errors import UserError, log
from models.architecture import is_adapter
from models.hf.writer import list_tensors, write_file
from models.lora import PEFT_CONFIG, PEFT_WEIGHTS, peft_config
from trainers.checkpoints.checkpoint import COMMIT
from trainers.export.model_folder import write_companions
from trainers.export.staging import staged
from trainers.export.tokenizer_files import write_json
from trainers.storage.location import Location, locate
from trainers.stored_model import StoredModel


def export_adapter(
    model: StoredModel, out: str | Path | Location, dtype: Any = None, overwrite: bool = False
) -> list[str]:
    """Gives the files' names."""
    if not (model.checkpoint and model.adapters):
        raise UserError(f"{model.label} was not trained with model.lora, so it has no adapter. Leave --adapter out.")
    metadata, dtype = model.checkpoint.metadata, jnp.dtype(dtype or jnp.float32)
    config, arrays = metadata["config"], model.checkpoint.arrays("params")
    if config["model"]["lora"]["also_train"] or config["model"]["extend_vocabulary"]:
        raise UserError(
            "This run changed its base too (model.lora.also_train or model.extend_vocabulary), and an adapter would "
            "lose that. Leave --adapter out, to get the merged model."
        )
    architecture = dataclasses.replace(model.architecture, adapters=model.adapters)
    tensors = [tensor for tensor in list_tensors(arrays) if is_adapter(tensor.path)]
    with staged(locate(out), overwrite, marker=PEFT_CONFIG) as (staging, written):
        write_companions(model, staging)
        base = config["initialization"], metadata["fingerprints"].get(COMMIT)
        write_json(staging / PEFT_CONFIG, peft_config(architecture, *base))
        write_file(staging / PEFT_WEIGHTS, tensors, arrays, dtype)
        found = load_file(staging / PEFT_WEIGHTS)
        for tensor in tensors:
            expected = arrays.read(tensor.path, tensor.selection)[0].T.astype(dtype)
            if not (np.isfinite(expected).all() and np.array_equal(found[tensor.name], expected)):
                raise UserError(f"{tensor.name} is not finite or reads back changed, so nothing was exported.")
    log.info(f"Exported the adapter of {model.label} to {out} in {dtype.name}, and verified every tensor.")
    return written
