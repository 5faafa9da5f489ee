"""Choosing the attention back end, and checking a fused kernel before it is trusted."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from configs.errors import UserError, first_line, log
from models.architecture import Architecture
from models.attention.blockwise import blockwise_attention
from models.attention.cudnn import cudnn_attention
from models.attention.layout import Backend, TokenLayout
from models.attention.plain import plain_attention
from models.attention.splash import splash_attention

BACKENDS: dict[str, Backend] = {
    "plain": plain_attention,
    "blockwise": blockwise_attention,
    "splash": splash_attention,
    "cudnn": cudnn_attention,
}
FUSED = {"tpu": "splash", "gpu": "cudnn"}
LONGEST_MASKED_ROW = 8192
"""The fused kernels read a mask with an entry for each pair of a row's tokens, which sets a limit to the row."""

_CHECKED_SEGMENTS = (1,) * 150 + (2,) * 37 + (3,) * 190 + (0,) * 7
_TOLERANCE = 0.03  # of the largest value: some roundings in bfloat16, and far less than one leaked key


def preferred_backend(requested: str, platform: str, dtype: Any, max_length: int) -> str:
    if requested != "auto":
        return requested
    can_fuse = dtype == jnp.bfloat16 and max_length <= LONGEST_MASKED_ROW  # in float32 the kernels round or refuse
    return FUSED.get(platform, "blockwise") if can_fuse else "blockwise"


def choose_backend(requested: str, platform: str, architecture: Architecture, dtype: Any, max_length: int) -> str:
    """The preferred back end, once it has passed its check on this machine's devices."""
    name, fused = preferred_backend(requested, platform, dtype, max_length), FUSED.get(platform)
    if name not in FUSED.values():
        return name
    problem = (
        find_mismatch(BACKENDS[name], architecture, dtype) if name == fused else f"it does not run on a {platform}"
    )
    if problem is None:
        return name
    if requested != "auto":
        raise UserError(f"model.attention_backend={name} cannot be used: {problem}. Set it to auto or blockwise.")
    log.warning(f"Using the slower blockwise attention, not {name}: {problem}.")
    return "blockwise"


def find_mismatch(backend: Backend, architecture: Architecture, dtype: Any) -> str | None:
    """How `backend` differs from plain attention on a small packed row with this model's heads, in either pass."""
    segments = jnp.array([_CHECKED_SEGMENTS])
    layout = TokenLayout.unpacked(*segments.shape)._replace(segments=segments)
    heads, kv_heads, chance = (
        architecture.num_attention_heads,
        architecture.num_key_value_heads,
        np.random.default_rng(0),
    )
    *inputs, d_output = (
        jnp.asarray(chance.standard_normal((*segments.shape, count, architecture.head_dim)), dtype)
        for count in (heads, kv_heads, kv_heads, heads)
    )

    def both_passes(backend: Backend) -> list[np.ndarray]:
        def run(layout: TokenLayout, d_output: jax.Array, *inputs: jax.Array) -> list[jax.Array]:
            output, pullback = jax.vjp(backend(layout), *inputs)
            return [output, *pullback(d_output)]

        # Nothing reads what padding attends to.
        arrays = jax.jit(run)(layout, d_output * (segments > 0)[..., None, None], *inputs)
        return [np.asarray(array, np.float32)[np.asarray(segments) > 0] for array in arrays]

    try:
        results = both_passes(backend)
    except Exception as error:  # a kernel refuses a chip, a library version or a shape with any kind of error
        return f"it failed on a small input ({first_line(error)})"
    names = ("output", "query gradient", "key gradient", "value gradient")
    for name, found, expected in zip(names, results, both_passes(plain_attention), strict=True):
        if not np.abs(found - expected).max() <= _TOLERANCE * np.abs(expected).max():
            return f"its {name} differs from plain attention's on a small packed input"
    return None
