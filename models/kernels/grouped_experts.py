"""Dropless expert dispatch by grouped products.

Each choice gets a row, the rows are sorted by expert, and each projection is one grouped product over all of them.
Tokens are gathered into rows and rows into tokens, in both passes, so no features are scattered.

Along an expert axis a device expects its share of the choices, but might get them all. So it computes a round of a
little more than its share, and loops over further rounds only while rows are left.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from models.kernels.experts import EXPERT_LOOP, EXPERT_RESIDUALS, Expert, known
from models.kernels.grouped import GroupedProduct, Products
from models.stacks import is_stack, take_rows

_HEADROOM = 1.25  # A round holds this many times a device's even share.


class Grouping(NamedTuple):
    """How the choices are laid out in rows, and the rows in rounds."""

    products: Products
    experts: int  # on this device
    choices: int
    """How many choices all tokens make together."""
    devices: int = 1
    """How many devices split the experts."""

    @property
    def rows(self) -> int:
        """The rows of one round, with room to align each group."""
        return self._rows_for(min(self.choices, math.ceil(_HEADROOM * self.choices / self.devices)))

    @property
    def most_rounds(self) -> int:
        return math.ceil(self._rows_for(self.choices) / self.rows)

    @property
    def expected_rows(self) -> float:
        """The rows that one product multiplies when the loads scatter around their mean. Its tiles are whole."""
        load = self.choices / self.devices / self.experts
        if self.products.alignment == 1:  # A tile that two groups share is computed for both.
            return self.experts * (load + min(1, load) * self.products.tile)
        return self.experts * max(load + self.products.tile / 2, min(1, load) * self.products.tile)

    def _rows_for(self, choices: int) -> int:
        padding = min(choices, self.experts) * (self.products.alignment - 1)
        return math.ceil((choices + padding) / self.products.tile) * self.products.tile


class _Sorting(NamedTuple):
    order: jax.Array
    """Indices into the flattened choices of all tokens, sorted by expert."""
    starts: jax.Array
    """Where each expert's choices begin in `order`, and where the last one's end."""
    first_rows: jax.Array
    """Where each expert's rows begin, counted over all rounds, and where the last one's end."""
    rows: jax.Array
    """Each choice's row, `[tokens, chosen]`. It is negative if the choice is skipped."""


class _Round(NamedTuple):
    product: GroupedProduct
    choices: jax.Array
    """Each row's index into the flattened choices. That of an empty row is out of range."""
    rows: jax.Array
    """Each choice's row, `[tokens, chosen]`. It is out of range if the choice is not in this round."""

    def spread(self, by_token: Any) -> Any:
        """Gives each row its token's features. Empty rows get zeros, and so add nothing to a weight's gradient."""
        return jax.tree.map(lambda array: take_rows(array, self.choices // self.rows.shape[1]), by_token)

    def collect(self, by_row: jax.Array) -> jax.Array:
        """Sums each token's rows. The rows that no product wrote are never read into a sum."""
        return take_rows(by_row, self.rows).sum(axis=1, dtype=jnp.float32).astype(by_row.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def apply_grouped(
    grouping: Grouping, expert: Expert, weights: Any, inputs: Any, shares: jax.Array, choices: jax.Array
) -> jax.Array:
    """Takes and returns what `apply_experts` does. Of the `inputs`, only the hidden states get a gradient."""
    return _forward(grouping, expert, weights, inputs, shares, choices)[0]


def _forward(
    grouping: Grouping, expert: Expert, weights: Any, inputs: Any, shares: jax.Array, choices: jax.Array
) -> tuple[jax.Array, tuple]:
    sorting = _sort(grouping, choices)

    def compute(number: Any) -> tuple[jax.Array, Any]:
        own = _round(grouping, sorting, number)
        rows = own.spread(inputs)
        inner = expert.up(weights, rows, grouped=own.product)
        outputs = expert.down(weights, rows, inner, take_rows(shares.ravel(), own.choices), grouped=own.product)
        return own.collect(outputs), inner

    total, inner = compute(0)
    total = _further_rounds(grouping, sorting, lambda number, total: total + compute(number)[0], total)
    # Choices that were computed again could round another way, and would not be those of the kept features.
    kept = checkpoint_name((sorting, inner if expert.keeps_inner else None), EXPERT_RESIDUALS)
    return total, (weights, inputs, shares, *kept)


def _backward(grouping: Grouping, expert: Expert, arrays: tuple, d_output: jax.Array) -> tuple:
    """The compiler drops the gradients that nothing uses, such as those of frozen weights, and their products."""
    weights, inputs, shares, sorting, kept = arrays
    (hidden, *others), structure = jax.tree.flatten(inputs)

    def gradients(number: Any, weights: Any, kept: Any = None) -> tuple:
        own = _round(grouping, sorting, number)

        def outputs(weights: Any, hidden_rows: jax.Array, own_shares: jax.Array) -> jax.Array:
            rows = jax.tree.unflatten(structure, [hidden_rows, *own.spread(others)])
            inner = expert.up(weights, rows, grouped=own.product)
            inner = inner if kept is None else jax.tree.map(known, inner, kept)
            return expert.down(weights, rows, inner, own_shares, grouped=own.product)

        _, pullback = jax.vjp(outputs, weights, own.spread(hidden), take_rows(shares.ravel(), own.choices))
        d_weights, d_rows, d_shares = pullback(own.spread(d_output))
        d_weights = jax.tree.map(_gradient_of, weights, d_weights, is_leaf=is_stack)
        # Inside the gather, one thread would sum each row's features, after another kernel has read them all.
        return d_weights, own.collect(d_rows), take_rows(jax.lax.optimization_barrier(d_shares), own.rows)

    def add_round(number: jax.Array, sums: tuple) -> tuple:
        news = gradients(number, jax.tree.map(_with_total, weights, sums[0], is_leaf=is_stack))
        return jax.tree.map(lambda old, new: new if is_stack(old) else old + new, sums, news, is_leaf=is_stack)

    d_weights, d_hidden, d_shares = _further_rounds(grouping, sorting, add_round, gradients(0, weights, kept))
    return d_weights, jax.tree.unflatten(structure, [d_hidden, *[None] * len(others)]), d_shares, None


apply_grouped.defvjp(_forward, _backward)


def _gradient_of(weight: Any, gradient: Any) -> Any:
    """Leaves out the zeros that JAX gives for a whole stack and for integers, which a loop would carry."""
    if is_stack(weight):
        return weight.gradient(weight.total and gradient.total.bits)
    return gradient if jnp.issubdtype(weight.dtype, jnp.floating) else None


def _with_total(weight: Any, gradient: Any) -> Any:
    """Lets a stack go on from the total that an earlier round left."""
    if not (is_stack(weight) and weight.total):
        return weight
    return dataclasses.replace(weight, total=dataclasses.replace(weight.total, bits=gradient.total.bits))


def _further_rounds(grouping: Grouping, sorting: _Sorting, add_round: Callable[..., Any], sums: Any) -> Any:
    if grouping.most_rounds == 1:
        return sums
    with jax.named_scope(EXPERT_LOOP):
        return jax.lax.fori_loop(1, -(-sorting.first_rows[-1] // grouping.rows), add_round, sums)


def _sort(grouping: Grouping, choices: jax.Array) -> _Sorting:
    experts, alignment, numbers = grouping.experts, grouping.products.alignment, jnp.arange(choices.size)
    by_expert, order = jax.lax.sort_key_val(choices.ravel(), numbers)
    starts = jnp.searchsorted(by_expert, jnp.arange(experts + 1), method="scan_unrolled")
    first_rows = jnp.cumulative_sum(-(-jnp.diff(starts) // alignment) * alignment, include_initial=True)
    is_own = (by_expert >= 0) & (by_expert < experts)
    rows = jnp.where(is_own, numbers + (first_rows - starts)[by_expert], -1)
    rows = jnp.zeros_like(rows).at[order].set(rows, unique_indices=True)
    return _Sorting(order, starts, first_rows, rows.reshape(choices.shape))


def _round(grouping: Grouping, sorting: _Sorting, number: Any) -> _Round:
    first, length = number * grouping.rows, grouping.rows
    sizes = jnp.diff(jnp.clip(sorting.first_rows - first, 0, length))
    numbers = first + jnp.arange(length)
    experts = (sorting.first_rows[1:-1] <= numbers[:, None]).sum(axis=1)
    places = numbers + (sorting.starts - sorting.first_rows)[experts]  # in `order`
    choices = jnp.where(places < sorting.starts[experts + 1], sorting.order[places], len(sorting.order))
    rows = jnp.where(sorting.rows >= first, sorting.rows - first, length)
    return _Round(GroupedProduct(grouping.products, sizes), choices, rows)
