"""Choosing the attention back end."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from horizonlm_base.errors import UserError, log
from models.attention.blockwise import blockwise_attention
from models.attention.cudnn import cudnn_attention
from models.attention.layout import Backend
from models.attention.plain import plain_attention
from models.attention.splash import splash_attention
from sharding.platforms import Platform

BACKENDS: dict[str, Backend] = {
    "plain": plain_attention,
    "blockwise": blockwise_attention,
    "splash": splash_attention,
    "cudnn": cudnn_attention,
}
FUSED: dict[str, dict[str, Any]] = {"splash": {"interpret": True}, "cudnn": {"implementation": "xla"}}
"""The fused kernels, and the arguments that give each one's portable form."""
LONGEST_MASKED_ROW = 8192
"""The fused kernels read a mask with an entry for each pair of a lane's tokens, which sets a limit to the lane."""


def backend_for(name: str, platform: Platform) -> Backend:
    if name == "blockwise":
        return functools.partial(blockwise_attention, platform=platform)
    return functools.partial(BACKENDS[name], **FUSED.get(name, {})) if platform.is_simulated else BACKENDS[name]


def preferred_backend(requested: str, platform: Platform, dtype: Any, max_length: int) -> str:
    if requested in FUSED and requested != platform.kernel:
        raise UserError(f"model.attention_backend={requested} does not run on a {platform.name}. Set it to auto.")
    if requested != "auto":
        return requested
    can_fuse = dtype == jnp.bfloat16 and max_length <= LONGEST_MASKED_ROW  # in float32 the kernels round or refuse
    return platform.kernel if can_fuse else "blockwise"


def choose_backend(
    requested: str, platform: Platform, dtype: Any, max_length: int, find_problem: Callable[[Backend], str | None]
) -> str:
    """The preferred back end. A fused kernel is trusted only once `find_problem` has found none."""
    name = preferred_backend(requested, platform, dtype, max_length)
    if name not in FUSED or (problem := find_problem(backend_for(name, platform))) is None:
        return name
    if requested != "auto":
        raise UserError(f"model.attention_backend={name} cannot be used: {problem}. Set it to auto or blockwise.")
    log.warning(f"Using the slower blockwise attention, not {name}: {problem}.")
    return "blockwise"
