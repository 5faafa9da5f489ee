"""How much of what training changed an export's type rounds away, and a type that keeps it."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from horizonlm_base.errors import UserError, log
from models.growth import GrownWeights
from models.hf.names import list_tensors
from models.weights import StoredArrays
from trainers.storage.adapters import as_the_run_held
from trainers.storage.origins import open_origin
from trainers.storage.stored_model import StoredModel

NOTABLE_SHARE = 0.1
_ROWS_SAMPLED = 256


def choose_dtype(model: StoredModel, asked: Any) -> tuple[Any, float | None]:
    """The type to write, and the share of the training that it rounds away, if that is known."""
    dtype = jnp.dtype(asked or model.natural_dtype())
    share = _rounded_share(model, dtype)
    if share is not None and share <= NOTABLE_SHARE:
        return dtype, share
    if not asked:
        lost = "an unknown share (the initial weights are gone)" if share is None else f"{share:.0%}"
        log.info(f"Writing float32, since {dtype.name} would round away {lost} of what training changed.")
        return jnp.dtype("float32"), 0.0
    if share is not None:
        log.warning(f"{dtype.name} rounds away {share:.0%} of what training changed. --dtype float32 keeps all.")
    return dtype, share


def _rounded_share(model: StoredModel, dtype: Any) -> float | None:
    """The norm of the rounding error over that of the change from the initial weights, at most 1."""
    weights, specs = model.weights(), model.architecture.parameters
    wider = (path for path, array in weights.types.items() if jnp.promote_types(array.dtype, dtype) != dtype)
    paths = sorted(path for path in wider if not specs[path].is_precise)
    if not paths or (model.checkpoint and not model.checkpoint.metadata["config"].get("initialization")):
        return 0.0  # from scratch, the whole of each weight is training, and rounding takes under 1% of that
    if (initial := _initial_weights(model)) is None:
        return None
    error_squares = change_squares = 0.0
    for tensor in list_tensors(model.architecture, paths):
        index = tensor.selection
        if tensor.spec.is_matrix:  # its first rows stand for a matrix
            index = (*index[:-2], slice(min(_ROWS_SAMPLED, weights.types[tensor.path].shape[-2])), index[-1])
        trained = weights.read(tensor.path, index).astype(np.float64)
        scale = math.prod(tensor.shape) / trained.size
        error_squares += scale * np.square(trained - trained.astype(dtype).astype(np.float64)).sum()
        change_squares += scale * np.square(trained - initial.read(tensor.path, index).astype(np.float64)).sum()
    if error_squares < change_squares:
        return math.sqrt(error_squares / change_squares)
    return 1.0 if error_squares else 0.0


def _initial_weights(model: StoredModel) -> StoredArrays | None:
    if not model.checkpoint:
        return model.held.widened() if model.held and model.is_adapter else None
    metadata = model.checkpoint.metadata
    lora = metadata["config"]["model"].get("lora")
    if model.held and lora and not lora["also_train"]:
        return model.held.widened()  # the base is frozen
    try:
        origin = as_the_run_held(open_origin(metadata), metadata)
        now, before = model.architecture.parameters, origin.architecture.parameters
        if any(now.get(path) != before[path] for path in origin.architecture.stacks):
            return None
        return GrownWeights(origin.weights(), model.architecture, metadata["config"].get("seed", 0))
    except UserError:
        return None
