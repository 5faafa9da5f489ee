"""Choosing the attention back end."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from horizonlm_base.errors import UserError, log
from models.architecture import Architecture
from models.attention.blockwise import blockwise_attention
from models.attention.cudnn import cudnn_attention
from models.attention.layout import Attend, Backend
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
WIDEST_FUSED_HEAD = 256
"""A layer with wider heads takes the blockwise path, alone."""


def backend_for(name: str, platform: Platform) -> Backend:
    if name == "blockwise":
        return functools.partial(blockwise_attention, platform=platform)
    if name not in FUSED:
        return BACKENDS[name]
    kernel = functools.partial(BACKENDS[name], **(FUSED[name] if platform.is_simulated else {}))
    blockwise = backend_for("blockwise", platform)
    return lambda layout: Partial(_by_head_size, kernel(layout), blockwise(layout))


def describe_backend(name: str, architecture: Architecture) -> str:
    sizes = {each.head_dim for each in architecture.attentions}
    too_wide = sorted(size for size in sizes if size > WIDEST_FUSED_HEAD and name in FUSED)
    return f"{name} attention" + "".join(f" (blockwise in the layers with heads of {size})" for size in too_wide)


def _by_head_size(kernel: Attend, blockwise: Attend, query: jax.Array, *rest: Any) -> jax.Array:
    return (kernel if query.shape[-1] <= WIDEST_FUSED_HEAD else blockwise)(query, *rest)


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
