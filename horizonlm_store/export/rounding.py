"""Choosing an export's dtype by its rounding error, as a short run can change weights by less than bfloat16 holds."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from horizonlm_base.errors import UserError, log
from horizonlm_store.lineage import open_origin, quantized_as_in_run
from horizonlm_store.stored_model import StoredModel
from models.hf.names import list_tensors
from models.weight_views import ExtendedWeights
from models.weights import StoredArrays

MAX_ROUNDED_SHARE = 0.1
_ROWS_SAMPLED = 256


def choose_dtype(model: StoredModel, asked: Any) -> tuple[Any, float | None]:
    """Return the dtype to write, and the share of training's change that it rounds away, or None if that is unknown."""
    dtype = jnp.dtype(asked or model.default_export_dtype())
    share = _rounded_share(model, dtype)
    if share is not None and share <= MAX_ROUNDED_SHARE:
        return dtype, share
    if not asked:
        lost = "an unknown share (the initial weights are gone)" if share is None else f"{share:.0%}"
        log.info(f"Writing float32, since {dtype.name} would round away {lost} of what training changed.")
        return jnp.dtype("float32"), 0.0
    if share is not None:
        log.warning(f"{dtype.name} rounds away {share:.0%} of what training changed. --dtype float32 keeps all.")
    return dtype, share


def _rounded_share(model: StoredModel, dtype: Any) -> float | None:
    """Estimate `min(1, |rounding error| / |trained - initial weights|)` from the first rows of each matrix."""
    weights, specs = model.weights(), model.architecture.parameters
    wider = (path for path, array in weights.types.items() if jnp.promote_types(array.dtype, dtype) != dtype)
    paths = sorted(path for path in wider if not specs[path].is_precise)
    if not paths or (model.checkpoint and not model.checkpoint.metadata["config"].get("initialization")):
        return 0.0  # From scratch the whole weight is the change, and rounding takes under 1% of that.
    if (initial := _initial_weights(model)) is None:
        return None
    error_squares = change_squares = 0.0
    for tensor in list_tensors(model.architecture, paths):
        index = tensor.selection
        if tensor.spec.is_matrix:
            index = (*index[:-2], slice(min(_ROWS_SAMPLED, weights.types[tensor.path].shape[-2])), index[-1])
        trained = weights.read(tensor.path, index).astype(np.float64)
        scale = math.prod(tensor.shape) / trained.size
        error_squares += scale * np.square(trained - trained.astype(dtype).astype(np.float64)).sum()
        change_squares += scale * np.square(trained - initial.read(tensor.path, index).astype(np.float64)).sum()
    if error_squares < change_squares:
        return math.sqrt(error_squares / change_squares)
    return 1.0 if error_squares else 0.0


def _initial_weights(model: StoredModel) -> StoredArrays | None:
    if model.base and model.unmerged_architecture.also_trained:  # The adapter's whole modules are part of the change.
        return ExtendedWeights(model.base.weights(), model.architecture, 0)
    if not model.checkpoint:
        return model.unmerged.dequantized_weights() if model.unmerged and model.is_adapter else None
    metadata = model.checkpoint.metadata
    lora = metadata["config"]["model"].get("lora")
    if model.unmerged and lora and not lora["also_train"]:
        return model.unmerged.dequantized_weights()  # The frozen base still has its initial values.
    try:
        origin = quantized_as_in_run(open_origin(metadata), metadata)
        now, before = model.architecture.parameters, origin.architecture.parameters
        if any(now.get(path) != before[path] for path in origin.architecture.stacks):
            return None
        return ExtendedWeights(origin.weights(), model.architecture, metadata["config"].get("seed", 0))
    except UserError:
        return None
