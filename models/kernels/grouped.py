"""The grouped product, which multiplies each group of rows by its own matrix, in both passes and by any kernel."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from models.stacks import Stack, is_stack

GROUPED_PRODUCT = "grouped_product"
"""The kernels' scope in a profile and in a compiled program."""
_TPU_ROWS, _TPU_LANES = 256, 128
_TPU_BLOCK_BYTES = 2**21  # A kernel holds several blocks of a matrix, and may have only 16 MiB.


class Products(NamedTuple):
    """One implementation. Groups have `sizes` rows, one after the other. Later rows may hold anything, even NaN."""

    multiply: Callable[..., jax.Array]
    """`(rows, matrices, sizes, first, transposed)`. Group `n` takes `matrices[first + n]`."""
    outer_sums: Callable[..., jax.Array]
    """`(left, right, sizes)` gives `left.T @ right` over each group's rows."""
    add_outer_sums: Callable[..., jax.Array] | None = None
    """`(left, right, sizes, totals, first)` adds those to `totals[first:]`, in a kernel that can."""
    alignment: int = 1
    """Each group's rows and both sides of a matrix must be multiples of this."""
    tile: int = 1
    """The number of all rows must be a multiple of this."""


def hopper_products(is_simulated: bool) -> Products:
    """Other devices get the same layout with `ragged_dot`, since Mosaic's interpreter cannot run a whole step."""
    from models.kernels import grouped_hopper as own  # Importing Mosaic takes time, and few runs need it.

    products = Products(own.multiply, own.outer_sums, own.add_outer_sums, own.ALIGNMENT, own.TILE)
    return Products(_ragged_multiply, _ragged_outer_sums, None, *products[3:]) if is_simulated else products


def megablox_products(is_simulated: bool) -> Products:
    from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm, tgmm

    def multiply(rows: jax.Array, matrices: jax.Array, sizes: jax.Array, first: Any, transposed: bool) -> jax.Array:
        of_all = jax.lax.dynamic_update_slice(jnp.zeros(len(matrices), sizes.dtype), sizes, [first])
        tiling = _tpu_tiling(rows, matrices.shape[1 if transposed else 2])
        return gmm(rows, matrices, of_all, rows.dtype, tiling, transpose_rhs=transposed, interpret=is_simulated)

    def outer_sums(left: jax.Array, right: jax.Array, sizes: jax.Array) -> jax.Array:
        return tgmm(left.T, right, sizes, left.dtype, _tpu_tiling(left, right.shape[1]), interpret=is_simulated)

    return Products(multiply, outer_sums, tile=_TPU_ROWS)


def grouped_product(products: Products, sizes: jax.Array, rows: jax.Array, matrices: jax.Array | Stack) -> jax.Array:
    """Maps `[rows, in]` to `[rows, out]` by `matrices` `[groups, in, out]`. A `Stack` is read where it lies."""
    if not isinstance(matrices, Stack):
        matrices = matrices.astype(rows.dtype)
    return _product(products, sizes, rows, matrices)


class GroupedProduct(NamedTuple):
    """`grouped_product` for groups of these sizes."""

    products: Products
    sizes: jax.Array

    def __call__(self, rows: jax.Array, matrices: jax.Array | Stack) -> jax.Array:
        return grouped_product(self.products, self.sizes, rows, matrices)

    def by_row(self, vectors: jax.Array, rows: int) -> jax.Array:
        """Gives each of `rows` its group's vector, such as a bias, from `[groups, out]`."""
        return _by_row(self.products, rows, self.sizes, vectors)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _by_row(products: Products, rows: int, sizes: jax.Array, vectors: jax.Array) -> jax.Array:
    return vectors[(jnp.cumsum(sizes)[:-1] <= jnp.arange(rows)[:, None]).sum(axis=1)]


def _by_row_backward(products: Products, rows: int, sizes: jax.Array, d_rows: jax.Array) -> tuple:
    """A scatter would add the rows one by one, and the unused ones too."""
    return None, _outer_sums(products, sizes, jnp.ones((rows, 1), d_rows.dtype), d_rows)[:, 0]


_by_row.defvjp(lambda *arguments: (_by_row(*arguments), arguments[2]), _by_row_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(products: Products, sizes: jax.Array, rows: jax.Array, matrices: Any) -> jax.Array:
    return _multiply(products, sizes, rows, matrices, transposed=False)


def _forward(products: Products, *arrays: Any) -> tuple[jax.Array, tuple]:
    return _product(products, *arrays), arrays


def _backward(products: Products, arrays: tuple, d_outputs: jax.Array) -> tuple:
    sizes, rows, matrices = arrays
    d_rows = _multiply(products, sizes, d_outputs, matrices, transposed=True)
    if not is_stack(matrices):
        return None, d_rows, _outer_sums(products, sizes, rows, d_outputs)
    return None, d_rows, matrices.gradient(matrices.total and _added(products, sizes, rows, d_outputs, matrices.total))


_product.defvjp(_forward, _backward)


def _multiply(products: Products, sizes: jax.Array, rows: jax.Array, matrices: Any, transposed: bool) -> jax.Array:
    stack, first = (matrices.bits.view(matrices.dtype), matrices.first) if is_stack(matrices) else (matrices, 0)
    width = stack.shape[1 if transposed else 2]
    if stack.dtype != rows.dtype or not _is_aligned(products, stack):  # Only these groups' matrices are copied.
        own = jax.lax.dynamic_slice_in_dim(stack, first, len(sizes))
        stack, first = _aligned(products, own.astype(rows.dtype)), 0
    rows = _aligned(products, rows)
    with jax.named_scope(GROUPED_PRODUCT):
        outputs = products.multiply(rows, stack, sizes, jnp.int32(first), transposed)
    return outputs[:, :width]


def _outer_sums(products: Products, sizes: jax.Array, left: jax.Array, right: jax.Array) -> jax.Array:
    sides = _aligned(products, left), _aligned(products, right)
    with jax.named_scope(GROUPED_PRODUCT):
        sums = products.outer_sums(*sides, sizes)
    return sums[:, : left.shape[1], : right.shape[1]]


def _added(products: Products, sizes: jax.Array, left: jax.Array, right: jax.Array, total: Stack) -> jax.Array:
    if products.add_outer_sums and _is_aligned(products, total.bits):
        with jax.named_scope(GROUPED_PRODUCT):
            return products.add_outer_sums(left, right, sizes, total.bits, jnp.int32(total.first))
    own = jax.lax.dynamic_slice_in_dim(total.bits, total.first, len(sizes)) + _outer_sums(products, sizes, left, right)
    return jax.lax.dynamic_update_slice_in_dim(total.bits, own, total.first, 0)


def _is_aligned(products: Products, array: jax.Array) -> bool:
    return not any(size % products.alignment for size in array.shape[1:])


def _aligned(products: Products, array: jax.Array) -> jax.Array:
    """Pads all axes but the first with zeros, as an adapter's low rank needs."""
    if _is_aligned(products, array):
        return array
    return jnp.pad(array, [(0, 0), *((0, -size % products.alignment) for size in array.shape[1:])])


def _tpu_tiling(rows: jax.Array, width: int) -> tuple[int, int, int]:
    """A block that spans the inputs is read once for all of its group's tiles, so the inputs are cut last."""
    entries = _TPU_BLOCK_BYTES // rows.dtype.itemsize
    depth = _tpu_block(rows.shape[1], entries // (2 * _TPU_ROWS))
    return _TPU_ROWS, depth, _tpu_block(width, min(entries // depth, entries // (2 * _TPU_ROWS)))


def _tpu_block(size: int, most: int) -> int:
    """Cuts `size` into the fewest blocks of at most `most`. Unless a block is the whole, it has whole lanes."""
    blocks = math.ceil(size / (most // _TPU_LANES * _TPU_LANES))
    return size if size <= most else _TPU_LANES * math.ceil(size / blocks / _TPU_LANES)


def _ragged_multiply(rows: jax.Array, matrices: jax.Array, sizes: jax.Array, first: Any, transposed: bool) -> jax.Array:
    own = jax.lax.dynamic_slice_in_dim(matrices, first, len(sizes))
    return jax.lax.ragged_dot(rows, own.mT if transposed else own, sizes, preferred_element_type=jnp.float32).astype(
        rows.dtype
    )


def _ragged_outer_sums(left: jax.Array, right: jax.Array, sizes: jax.Array) -> jax.Array:
    axes = jax.lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])
    return jax.lax.ragged_dot_general(left, right, sizes, axes, preferred_element_type=jnp.float32).astype(left.dtype)
