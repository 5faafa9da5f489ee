"""How much of what training changed an export's type rounds away."""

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

NOTABLE_SHARE = 0.2
_ROWS_SAMPLED = 256


def warn_of_rounding(model: StoredModel, dtype: Any) -> float:
    """Gives the norm of the rounding error over that of the change from the initial weights, at most 1."""
    weights = model.weights()
    paths = {path for path, array in weights.types.items() if jnp.promote_types(array.dtype, dtype) != dtype}
    if not (paths and model.checkpoint and model.checkpoint.metadata["config"].get("initialization")):
        return 0.0
    try:
        initial = _initial_weights(model, model.checkpoint.metadata)
    except UserError as error:
        log.warning(
            f"How much of the training {dtype.name} rounds away is not known; --dtype float32 keeps all. {error}"
        )
        return 0.0
    error_squares = change_squares = 0.0
    for tensor in list_tensors(model.architecture, sorted(paths)):
        index = tensor.selection
        if tensor.spec.is_matrix:  # its first rows stand for a matrix
            index = (*index[:-2], slice(min(_ROWS_SAMPLED, weights.types[tensor.path].shape[-2])), index[-1])
        trained = weights.read(tensor.path, index)
        change = trained.astype(np.float64) - initial.read(tensor.path, index).astype(np.float64)
        lost = trained.astype(np.float64) - trained.astype(dtype).astype(np.float64)
        scale = math.prod(tensor.shape) / trained.size
        error_squares += scale * np.square(lost[change != 0]).sum()
        change_squares += scale * np.square(change).sum()
    if (share := min(1.0, math.sqrt(error_squares / change_squares)) if change_squares else 0.0) > NOTABLE_SHARE:
        log.warning(
            f"{dtype.name} rounds away {share:.0%} of what training changed in the initial weights, by norm. To keep "
            f"it, export with --dtype float32{', or with --adapter' * bool(model.adapters)}."
        )
    return share


def _initial_weights(model: StoredModel, metadata: dict[str, Any]) -> StoredArrays:
    lora = metadata["config"]["model"].get("lora")
    if model.held and lora and not lora["also_train"]:
        return model.held.widened()  # the base is frozen
    origin = as_the_run_held(open_origin(metadata), metadata)
    now, before = model.architecture.parameters, origin.architecture.parameters
    if any(now.get(path) != before[path] for path in origin.architecture.stacks):
        raise UserError(f"{origin.label} now has another shape.")
    return GrownWeights(origin.weights(), model.architecture, metadata["config"].get("seed", 0))
