"""Matrix products that take the compute type and accumulate in float32, in both passes."""

import jax
import jax.numpy as jnp

from sharding.cpu import is_slow_to_move, transposed


def contract(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    """An einsum with a float32 result. Float32 inputs get full precision, which is not a TPU's or GPU's default."""
    precision = jax.lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, left, right, precision=precision, preferred_element_type=jnp.float32)


def outer_sum(left: jax.Array, right: jax.Array) -> jax.Array:
    """`[tokens, a]` and `[tokens, b]` -> `[a, b]`: a weight's gradient."""
    if not is_slow_to_move(left):
        return contract("ta,tb->ab", left, right)
    if left.shape[1] > right.shape[1]:  # transpose the narrower side
        return jax.lax.optimization_barrier(outer_sum(right, left)).T
    return contract("at,tb->ab", transposed(left), right)


@jax.custom_vjp
def project(inputs: jax.Array, kernel: jax.Array) -> jax.Array:
    """`[tokens, in] @ [in, out]` in the inputs' type.

    Autodiff would hand the backward products a float32 gradient, and they would leave the fast bfloat16 path.
    """
    return contract("ti,io->to", inputs, kernel).astype(inputs.dtype)


def _project_forward(inputs: jax.Array, kernel: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    return contract("ti,io->to", inputs, kernel).astype(inputs.dtype), (inputs, kernel)


def _project_backward(saved: tuple[jax.Array, jax.Array], gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
    inputs, kernel = saved
    d_inputs = contract("to,io->ti", gradient, kernel)
    return d_inputs.astype(inputs.dtype), outer_sum(inputs, gradient).astype(kernel.dtype)


project.defvjp(_project_forward, _project_backward)
