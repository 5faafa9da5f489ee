"""The four compiled programs of an update: prepare, accumulate (once a micro-batch), apply, and evaluate.

Shapes are fixed, so the number of micro-batches changes from update to update and nothing is compiled again.
`accumulate` runs under `shard_map`: each device computes its own row, and gathers a layer's weights as it needs them.
"""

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
from models.architecture import is_stacked
from models.attention.layout import Attend, TokenLayout
from models.llama import LlamaForCausalLM, Params
from sharding.collectives import gather
from sharding.mesh import BATCH_AXES
from trainers.step.cross_entropy import Predictions
from trainers.step.state import StateLayout, shardings_of

Sums = dict[str, Any]
"""Totals over rows. An update's loss is `sums["loss"] / sums["divisor"]`."""

_ROWS = PartitionSpec(BATCH_AXES)


class Plan(NamedTuple):
    """The choices that change memory and speed, and not the result."""

    row_tokens: int
    recompute: Recompute
    logit_chunk: int


@dataclass(frozen=True)
class Programs:
    layout: StateLayout
    row_sums: Callable[[Predictions], Sums]
    attend: Attend
    max_grad_norm: float | None
    plan: Plan

    @functools.cached_property
    def prepare(self) -> Any:
        """`(params, previous result) -> (casts, zero gradients)`, written over the previous result."""
        result = self.layout.casts, self.layout.gradients

        def prepare(params: Params, _: Any) -> tuple[Params, Params]:
            casts = {path: params[path].astype(array.dtype) for path, array in self.layout.casts.items()}
            return casts, {path: jnp.zeros(array.shape) for path, array in self.layout.gradients.items()}

        jitted = jax.jit(prepare, donate_argnums=1, keep_unused=True, out_shardings=shardings_of(result))
        return jitted.lower(self.layout.params, result).compile()

    @functools.cached_property
    def accumulate(self) -> Any:
        """`(compute params, gradients, micro-batch) -> (gradients, sums)`"""
        selection = self.layout.selection

        def accumulate(params: Params, gradients: Params, batch: MicroBatch) -> tuple[Params, Sums]:
            def loss(trainable: Params) -> tuple[jax.Array, Sums]:
                sums = self._device_sums(params | trainable, batch)
                return sums["loss"], sums

            own, sums = jax.grad(loss, has_aux=True)({path: params[path] for path in selection.layers})
            gradients = {path: gradients[path] + part for path, part in selection.take(own).items()}
            return gradients, jax.lax.psum(sums, BATCH_AXES)

        out_specs = _specs_of(self.layout.gradients), PartitionSpec()
        arguments = self._compute_types, self.layout.gradients, self._batch_types
        return self._compile_per_device(accumulate, arguments, out_specs, donate=(1,))

    @functools.cached_property
    def evaluate(self) -> Any:
        """`(compute params, micro-batch) -> sums`"""

        def evaluate(params: Params, batch: MicroBatch) -> Sums:
            return jax.lax.psum(self._device_sums(params, batch), BATCH_AXES)

        return self._compile_per_device(evaluate, (self._compute_types, self._batch_types), PartitionSpec(), donate=())

    @functools.cached_property
    def apply(self) -> Any:
        """`(trainable params, optimizer state, gradients, divisor, rates) -> (params, state, gradient norm)`

        If the norm is not finite, the parameters and the state come back as they were.
        """
        layout = self.layout

        def apply(params: Params, state: Any, sums: Params, divisor: jax.Array, rates: Mapping[str, Any]) -> tuple:
            gradients = {path: per_replica.sum(axis=0) / divisor for path, per_replica in sums.items()}
            norm = optax.tree.norm(gradients)
            if self.max_grad_norm is not None:
                gradients = optax.tree.scale(jnp.minimum(1, self.max_grad_norm / norm), gradients)
            before = layout.selection.take(params), state
            after = layout.optimizer.update(gradients, state, before[0], rates)
            trained, state = optax.tree.where(jnp.isfinite(norm), after, before)
            return layout.selection.put(params, trained), state, norm

        scalar = jax.ShapeDtypeStruct((), jnp.float32, sharding=NamedSharding(layout.mesh, PartitionSpec()))
        state = {path: layout.params[path] for path in layout.selection.layers}, layout.optimizer_state
        jitted = jax.jit(apply, donate_argnums=(0, 1), out_shardings=shardings_of((*state, scalar)))
        return jitted.lower(*state, layout.gradients, scalar, dict.fromkeys(layout.optimizer.members, scalar)).compile()

    def _device_sums(self, shards: Params, batch: MicroBatch) -> Sums:
        """One device's share: its shards of the parameters, and one row `[1, row_tokens]`."""
        specs = _specs_of(self.layout.params)

        def gather_layer(layer: Params) -> Params:
            return {name: gather(shard, specs[f"layers/{name}"][1:]) for name, shard in layer.items()}

        model = LlamaForCausalLM(
            self.layout.architecture, self.layout.compute_dtype, self.attend, self.plan.recompute, gather_layer
        )
        params = {path: shard if is_stacked(path) else gather(shard, specs[path]) for path, shard in shards.items()}
        hidden, _ = model.decode(params, batch.tokens, TokenLayout(batch.positions, batch.segments, batch.branches))
        targets = jax.tree.map(lambda field: field[0], batch.targets)
        return self.row_sums(Predictions(hidden[0], model.head(params), targets, self.plan.logit_chunk))

    def _compile_per_device(self, function: Any, arguments: tuple, out_specs: Any, donate: tuple[int, ...]) -> Any:
        # Without `check_vma`, the gradient of a replicated parameter stays on its device, unreduced.
        mapped = jax.shard_map(
            function, mesh=self.layout.mesh, in_specs=_specs_of(arguments), out_specs=out_specs, check_vma=False
        )
        return jax.jit(mapped, donate_argnums=donate).lower(*arguments).compile()

    @property
    def _compute_types(self) -> Any:
        return self.layout.params | self.layout.casts

    @property
    def _batch_types(self) -> MicroBatch:
        rows = NamedSharding(self.layout.mesh, _ROWS)
        empty = MicroBatch.empty(self.layout.mesh.size, self.plan.row_tokens)
        return jax.tree.map(lambda field: jax.ShapeDtypeStruct(field.shape, field.dtype, sharding=rows), empty)


def _specs_of(types: Any) -> Any:
    return jax.tree.map(lambda array: array.sharding.spec, types)
