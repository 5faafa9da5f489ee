"""DoRA (Liu et al., 2024): each output's adapted weights are rescaled to a trained length, its magnitude.

So an output is multiplied by its gain, the magnitude over the norm of its column of `kernel + scale * lora_a @ lora_b`.
As in PEFT, that norm gets no gradient. A magnitude of 0 stands for no DoRA, as factors of 0 do for no LoRA: its gain is
1, and it gets no gradient.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from models.architecture import Architecture
from models.matmul import contract
from models.parameters import GAIN, LORA_A, LORA_B, sibling_path
from models.quantization import CODES, KERNEL, SCALES, dequantize
from models.stacks import is_stack

NORMS = "dora_norms"
"""The `checkpoint_name` of the norms."""


def gains(magnitudes: Any, norms: Any) -> Any:
    """Takes NumPy or JAX arrays."""
    where, is_idle = magnitudes.__array_namespace__().where, (magnitudes == 0) | (norms == 0)
    return where(is_idle, 1, magnitudes / where(is_idle, 1, norms))


def column_norms(kernel: np.ndarray) -> np.ndarray:
    """Works on the host, where the adapted kernel is formed anyway."""
    return np.sqrt(np.square(kernel, dtype=np.float32).sum(axis=-2, dtype=np.float64)).astype(np.float32)


def with_gains(
    weights: Mapping[str, Any], architecture: Architecture, dtype: Any, tensor_axis: str | None
) -> dict[str, Any]:
    """Replaces the magnitudes among one device's weights of a layer by their gains."""
    result = dict(weights)
    for path in architecture.magnitudes:
        if path in weights:
            magnitudes = result.pop(path)
            matrices = {name: _entries(each, len(magnitudes)) for name, each in _matrices(weights, path).items()}
            squares = _squared_norms(jax.lax.stop_gradient(matrices), _scale(architecture, path), dtype)
            if tensor_axis and architecture.parameters[sibling_path(path, LORA_A)].tensor_axis is not None:
                squares = jax.lax.psum(squares, tensor_axis)  # Each device has some of the inputs.
            result[sibling_path(path, GAIN)] = gains(magnitudes, checkpoint_name(jnp.sqrt(squares), NORMS))
    return result


def norms_of(params: Mapping[str, jax.Array], architecture: Architecture, path: str, dtype: Any) -> jax.Array:
    """Returns the norms that belong to the magnitudes `path` in all layers, from the whole model's `params`."""
    return _norms_by_layer(_matrices(params, path), _scale(architecture, path), jnp.dtype(dtype))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _norms_by_layer(matrices: dict[str, jax.Array], scale: float, dtype: Any) -> jax.Array:
    return jnp.sqrt(jax.lax.map(lambda own: _squared_norms(own, scale, dtype), matrices))


def _squared_norms(matrices: Mapping[str, jax.Array], scale: float, dtype: Any) -> jax.Array:
    """Expands the square, so that the adapted kernel is never formed. That costs as much as `rank` more tokens."""
    kernel = matrices[KERNEL] if KERNEL in matrices else dequantize(matrices[CODES], matrices[SCALES])
    kernel, first = kernel.astype(dtype), matrices[LORA_A].astype(dtype)
    second = matrices[LORA_B].astype(dtype).astype(jnp.float32) * scale
    overlap, gram = (contract("...ir,...io->...ro", first, other) for other in (kernel, first))
    change = (second * (2 * overlap + contract("...rs,...so->...ro", gram, second))).sum(axis=-2)
    return jnp.maximum(jnp.square(kernel.astype(jnp.float32)).sum(axis=-2) + change, 0)


def _matrices(weights: Mapping[str, Any], path: str) -> dict[str, Any]:
    paths = {name: sibling_path(path, name) for name in (KERNEL, CODES, SCALES, LORA_A, LORA_B)}
    return {name: weights[own] for name, own in paths.items() if own in weights}


def _scale(architecture: Architecture, path: str) -> float:
    adapter = architecture.adapter_of(sibling_path(path, KERNEL))
    assert adapter is not None
    return adapter.scale


def _entries(array: Any, experts: int) -> jax.Array:
    """A layer's experts may still lie in the stack of all layers."""
    if not is_stack(array):
        return array
    return jax.lax.dynamic_slice_in_dim(jax.lax.stop_gradient(array.bits), array.first, experts).view(array.dtype)
