"""What XLA's CPU back end needs to reach the speed of the processor. All of it leaves other platforms alone."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

_MOVES_BFLOAT16_SLOWLY = jax.__version_info__ < (0, 12)


def multiplies_bfloat16() -> bool:
    """Whether this processor has instructions for it. Without them, float32 is faster."""
    description = Path("/proc/cpuinfo")
    return description.exists() and "bf16" in description.read_text()


def compiler_options(platform: str) -> dict[str, Any]:
    # By default reductions go to the same library as matrix products, where a norm's gradient takes milliseconds.
    options = {
        "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
        "xla_cpu_prefer_vector_width": 512,
    }
    return options if platform == "cpu" else {}


def is_compiling_for_cpu() -> bool:
    target = jax.sharding.get_abstract_mesh().abstract_device  # a CPU may be compiling for a TPU
    return (target.device_kind if target else jax.default_backend()) == "cpu"


def is_slow_to_move(array: jax.Array) -> bool:
    """Whether XLA would turn all of `array` into float32 to slice it, or to multiply by its transpose."""
    return _MOVES_BFLOAT16_SLOWLY and array.dtype == jnp.bfloat16 and is_compiling_for_cpu()


def as_bits(array: jax.Array) -> jax.Array:
    """The array in a type that is quick to store and slice. `.view(dtype)` undoes it."""
    return array.view(jnp.uint16) if is_slow_to_move(array) else array


def transposed(array: jax.Array) -> jax.Array:
    """`array.mT`, for the left side of a product."""
    if not is_slow_to_move(array):
        return array.mT
    # Flattened behind a barrier, so that the compiler cannot fold the transposition back into the product.
    return jax.lax.optimization_barrier(as_bits(array).mT.reshape(-1)).view(array.dtype).reshape(array.mT.shape)
