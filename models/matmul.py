"""Matrix products that take the compute type and accumulate in float32, in both passes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from models.quantization import dequantize
from sharding.platforms import Platform


def contract(subscripts: str, left: jax.Array, right: jax.Array, dtype: Any = jnp.float32) -> jax.Array:
    """An einsum with a result in `dtype`. Float32 inputs get full precision, unlike a TPU's or GPU's default."""
    precision = jax.lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, left, right, precision=precision, preferred_element_type=dtype)


def outer_sum(platform: Platform, left: jax.Array, right: jax.Array, dtype: Any = jnp.float32) -> jax.Array:
    """Multiplies `[tokens, a]` and `[tokens, b]` into `[a, b]`, as for a weight's gradient."""
    if not platform.is_slow_to_move(left):
        return contract("ta,tb->ab", left, right, dtype)
    if left.shape[1] > right.shape[1]:  # transpose the narrower side
        return jax.lax.optimization_barrier(outer_sum(platform, right, left, dtype)).T
    return contract("at,tb->ab", platform.transposed(left), right, dtype)


def product_type(platform: Platform, inputs: jax.Array) -> Any:
    """Returns the result type to ask of a product that is wanted in the type of `inputs`."""
    return inputs.dtype if platform.rounds_products else jnp.float32


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def project(platform: Platform, inputs: jax.Array, kernel: jax.Array) -> jax.Array:
    """Computes `[tokens, in] @ [in, out]` in the type of `inputs`.

    Autodiff would hand the backward products a float32 gradient, and they would leave the fast bfloat16 path.
    """
    return _project_forward(platform, inputs, kernel)[0]


def _project_forward(platform: Platform, inputs: jax.Array, kernel: jax.Array) -> tuple[jax.Array, tuple]:
    return contract("ti,io->to", inputs, kernel, product_type(platform, inputs)).astype(inputs.dtype), (inputs, kernel)


def _project_backward(platform: Platform, saved: tuple, gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
    inputs, kernel = saved
    dtype = product_type(platform, inputs)
    d_inputs = contract("to,io->ti", gradient, kernel, dtype)
    return d_inputs.astype(inputs.dtype), outer_sum(platform, inputs, gradient, dtype).astype(kernel.dtype)


project.defvjp(_project_forward, _project_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def project_quantized(platform: Platform, inputs: jax.Array, codes: jax.Array, scales: jax.Array) -> jax.Array:
    """`project` with a quantised kernel. Each pass dequantises it, so only the codes and scales are kept."""
    return project(platform, inputs, dequantize(codes, scales).astype(inputs.dtype))


def _quantized_forward(platform: Platform, inputs: jax.Array, *kernel: jax.Array) -> tuple[jax.Array, tuple]:
    return project_quantized(platform, inputs, *kernel), kernel


def _quantized_backward(platform: Platform, kernel: tuple, gradient: jax.Array) -> tuple[jax.Array, None, None]:
    d_inputs = contract(
        "to,io->ti", gradient, dequantize(*kernel).astype(gradient.dtype), product_type(platform, gradient)
    )
    return d_inputs.astype(gradient.dtype), None, None


project_quantized.defvjp(_quantized_forward, _quantized_backward)
