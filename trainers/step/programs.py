"""The compiled programs of an update: prepare, accumulate (once a micro-batch), reduce and apply; and evaluate.

Shapes are fixed, so the number of micro-batches changes from update to update and nothing is compiled again.
`accumulate` runs under `shard_map`: each device computes its own row, and gathers a layer's weights as it needs them.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec

from collators.examples import MicroBatch
from configs.schema import Recompute
from models.architecture import EMBEDDING, is_stacked
from models.attention.lanes import in_lanes
from models.attention.layout import Backend
from models.llama import Params
from sharding.mesh import AXES, ROW_AXES, SEQUENCE, count_rows
from trainers.step.answers import sum_by_answer
from trainers.step.cross_entropy import Predictions
from trainers.step.device_row import DeviceRow
from trainers.step.state import StateLayout, shardings_of

Sums = dict[str, Any]
"""Totals over rows. An update's loss is `sums["loss"] / sums["divisor"]`."""


class Plan(NamedTuple):
    """The choices that change memory and speed, and not the result."""

    row_tokens: int
    recompute: Recompute
    logit_chunk: int
    lanes: int = 1
    """Equal parts of a row, each of whole examples. Attention sees them as a batch, and all else as one row."""

    @property
    def lane_tokens(self) -> int:
        return self.row_tokens // self.lanes


@dataclass(frozen=True)
class Programs:
    layout: StateLayout
    row_sums: Callable[[Predictions], Sums]
    attention: Backend
    plan: Plan

    @functools.cached_property
    def prepare(self) -> Any:
        """`(params, previous result) -> (casts, zero gradients)`, written over the previous result."""
        result = self.layout.casts, self.layout.gradients

        def prepare(params: Params, _: Any) -> tuple[Params, Params]:
            casts = {path: params[path].astype(array.dtype) for path, array in self.layout.casts.items()}
            return casts, {path: jnp.zeros(array.shape) for path, array in self.layout.gradients.items()}

        jitted = jax.jit(prepare, donate_argnums=1, keep_unused=True, out_shardings=shardings_of(result))
        return self._compile(jitted, self.layout.params, result)

    @functools.cached_property
    def accumulate(self) -> Any:
        """`(compute params, gradients, micro-batch) -> (gradients, sums)`"""

        def accumulate(shards: Params, gradients: Params, batch: MicroBatch) -> tuple[Params, Sums]:
            row = DeviceRow(self.layout, in_lanes(self.attention, self.plan.lanes), shards, batch)
            hidden, layers_backward = row.layers(row.embed(), self.plan.recompute)
            top = {path: shards[path] for path in row.top_paths if path in gradients}
            (d_top, d_hidden), sums = jax.grad(self._loss, argnums=(1, 2), has_aux=True)(row, top, hidden)
            stacks = {path: total for path, total in gradients.items() if is_stacked(path)}
            d_hidden, stacks = layers_backward(d_hidden, stacks)
            totals = gradients | stacks | {path: gradients[path] + d_top[path] for path in top}
            if EMBEDDING in totals:
                totals[EMBEDDING] = row.add_embedding_gradient(totals[EMBEDDING], d_hidden)
            return totals, jax.lax.psum(sums, AXES)

        out_specs = _specs_of(self.layout.gradients), PartitionSpec()
        arguments = self._compute_types, self.layout.gradients, self._batch_types
        return self._compile(jax.jit(self._per_device(accumulate, arguments, out_specs), donate_argnums=1), *arguments)

    @functools.cached_property
    def evaluate(self) -> Any:
        """`(compute params, micro-batch) -> sums`"""

        def evaluate(shards: Params, batch: MicroBatch) -> Sums:
            row = DeviceRow(self.layout, in_lanes(self.attention, self.plan.lanes), shards, batch)
            hidden, _ = row.layers(row.embed(), self.plan.recompute)
            return jax.lax.psum(self._loss(row, {}, hidden)[1], AXES)

        arguments = self._compute_types, self._batch_types
        return self._compile(jax.jit(self._per_device(evaluate, arguments, PartitionSpec())), *arguments)

    @functools.cached_property
    def score(self) -> Any:
        """`(the reference's params, micro-batch) -> MicroBatch.reference`"""
        reference = self.layout.reference
        assert reference is not None
        layout = dataclasses.replace(self.layout, architecture=reference.architecture, shardings=reference.shardings)

        def score(shards: Params, batch: MicroBatch) -> jax.Array:
            row = DeviceRow(layout, in_lanes(self.attention, self.plan.lanes), shards, batch)
            hidden, _ = row.layers(row.embed(), self.plan.recompute)
            predictions = row.predictions({}, hidden, self.plan.logit_chunk)
            return sum_by_answer(predictions, -predictions.scores().nll)[None]

        types = self.reference_view(self._compute_types, self.layout.reference_params)
        arguments = types, self._batch_types._replace(reference=None)
        return self._compile(jax.jit(self._per_device(score, arguments, self.rows.spec)), *arguments)

    def reference_view(self, policy: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
        assert self.layout.reference is not None
        paths = self.layout.reference.architecture.parameter_shapes()
        return {path: own[path] if path in own else policy[path] for path in paths}

    @functools.cached_property
    def reduce(self) -> Any:
        """`gradients -> (their total, in every replica; its norm)`: the one exchange between replicas in an update."""

        def reduce(gradients: Params) -> tuple[Params, jax.Array]:
            totals = {path: per_replica.sum(axis=0) for path, per_replica in gradients.items()}
            copies = {path: jnp.broadcast_to(total, gradients[path].shape) for path, total in totals.items()}
            return copies, optax.tree.norm(totals)

        out_shardings = shardings_of((self.layout.gradients, self._scalar))
        return self._compile(jax.jit(reduce, donate_argnums=0, out_shardings=out_shardings), self.layout.gradients)

    @functools.cached_property
    def apply(self) -> Any:
        """`(trainable params, optimizer state, reduced gradients, their scale, rates) -> (params, state)`"""
        layout = self.layout
        own_copy = self._per_device(
            lambda copies: {path: copy[0] for path, copy in copies.items()},
            (layout.gradients,),
            _specs_of(layout.trainable),
        )

        def apply(params: Params, state: Any, copies: Params, scale: jax.Array, rates: Mapping[str, Any]) -> tuple:
            gradients = optax.tree.scale(scale, own_copy(copies))
            if layout.offloads_optimizer:
                state = jax.device_put(state, jax.memory.Space.Device)
            trained, state = layout.optimizer.update(gradients, state, layout.selection.take(params), rates)
            return layout.selection.put(params, trained), state

        state = {path: layout.params[path] for path in layout.selection.layers}, layout.optimizer_state
        jitted = jax.jit(apply, donate_argnums=(0, 1), out_shardings=shardings_of(state))
        rates = dict.fromkeys(layout.optimizer.members, self._scalar)
        return self._compile(jitted, *state, layout.gradients, self._scalar, rates)

    @property
    def rows(self) -> NamedSharding:
        """How a micro-batch lies on the mesh."""
        return NamedSharding(self.layout.mesh, PartitionSpec(ROW_AXES))

    def place(self, own_rows: Any) -> Any:
        """This host's rows, as its part of the micro-batch of all hosts."""
        shape = count_rows(self.layout.mesh), self.plan.row_tokens
        return jax.tree.map(lambda field: jax.make_array_from_process_local_data(self.rows, field, shape), own_rows)

    def _loss(self, row: DeviceRow, trainable: Params, hidden: jax.Array) -> tuple[jax.Array, Sums]:
        sums = self.row_sums(row.predictions(trainable, hidden, self.plan.logit_chunk))
        if self.layout.mesh.shape[SEQUENCE] > 1:  # the devices that share a row have the same sums, which count once
            sums = jax.tree.map(lambda total: jnp.where(jax.lax.axis_index(SEQUENCE) == 0, total, 0), sums)
        return sums["loss"], sums

    def _per_device(self, function: Any, arguments: tuple, out_specs: Any) -> Any:
        # Without `check_vma`, the gradient of a replicated parameter stays on its device, unreduced.
        return jax.shard_map(
            function, mesh=self.layout.mesh, in_specs=_specs_of(arguments), out_specs=out_specs, check_vma=False
        )

    def _compile(self, jitted: Any, *arguments: Any) -> Any:
        return jitted.lower(*arguments).compile(self.layout.compiler_options)

    @property
    def _scalar(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((), jnp.float32, sharding=NamedSharding(self.layout.mesh, PartitionSpec()))

    @property
    def _compute_types(self) -> Any:
        return self.layout.params | self.layout.casts

    @property
    def _batch_types(self) -> MicroBatch:
        empty = MicroBatch.empty(count_rows(self.layout.mesh), self.plan.row_tokens)
        empty = empty._replace(reference=empty.targets.weights if self.layout.reference else None)
        return jax.tree.map(lambda field: jax.ShapeDtypeStruct(field.shape, field.dtype, sharding=self.rows), empty)


def _specs_of(types: Any) -> Any:
    return jax.tree.map(lambda array: array.sharding.spec, types)
