"""What the Mosaic GPU kernels for Hopper's cards share."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu

plgpu: Any = mosaic_gpu  # The oldest supported JAX has other signatures, and never runs these kernels.
ROWS = 64  # A warpgroup multiplies this many rows at a time.


def require_mosaic() -> None:
    if jax.__version_info__ < (0, 11, 2):
        raise NotImplementedError("it needs JAX 0.11.2 or later, on Python 3.12")


def swizzled(dtype: Any) -> tuple[Any, ...]:
    """The layout in shared memory that the matrix units read, and that registers are written to without conflicts."""
    return plgpu.TilingTransform((8, 128 // jnp.dtype(dtype).itemsize)), plgpu.SwizzleTransform(128)


def shared_matrices(shape: tuple[int, ...], dtype: Any = jnp.bfloat16) -> Any:
    return plgpu.SMEM(shape, dtype, transforms=swizzled(dtype))


def product(left: Any, right: Any) -> jax.Array:
    """Returns `left @ right.T` in float32, for two matrices in shared memory."""

    def multiply(accumulator: Any) -> jax.Array:
        plgpu.wgmma(accumulator, left, right.transpose((1, 0)))
        return accumulator[...]

    return pl.run_scoped(multiply, plgpu.ACC((left.shape[0], right.shape[0]), jnp.float32))


def vector(axis: int, ref: Any) -> jax.Array:
    """Loads one number for each row (axis 0) or each column (axis 1) of a product."""
    return plgpu.load(ref, layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)


def along(axis: int, numbers: jax.Array, matrix: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(numbers, matrix.shape, [axis])


def filled(shape: tuple[int, ...], value: float) -> jax.Array:
    layout = plgpu.Layout.WGMMA if len(shape) == 2 else plgpu.Layout.WGMMA.reduce(1)
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def plus_product(total: jax.Array, left: jax.Array, right: Any, interpret: bool) -> jax.Array:
    """Returns `total + left @ right`, where only `right` is in shared memory."""
    left = left.astype(right.dtype)
    if interpret:  # The interpreter has no product whose left side and total are in registers.
        return total + jnp.dot(left, right[...], preferred_element_type=jnp.float32)
    return pl.run_state(lambda accumulator: plgpu.wgmma(accumulator, left, right))(plgpu.ACC.init(total))
