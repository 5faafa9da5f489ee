"""The compiled programs of an update: prepare, accumulate (once a micro-batch), reduce and apply; and evaluate.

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
from models.attention.layout import Backend, TokenLayout
from models.llama import Context, LlamaForCausalLM, Params
from sharding.collectives import gather
from sharding.cpu import compiler_options
from sharding.mesh import BATCH_AXES
from trainers.step.cross_entropy import Predictions
from trainers.step.layer_scan import scan_layers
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
            row = _Row(self, shards, batch)
            ends = {path: shards[path] for path in gradients if not is_stacked(path)}
            hidden, embed_backward = jax.vjp(row.embed, ends)
            hidden, layers_backward = row.layers(hidden)
            (d_head, d_hidden), sums = jax.grad(row.loss, argnums=(0, 1), has_aux=True)(ends, hidden)
            stacks = {path: total for path, total in gradients.items() if is_stacked(path)}
            d_hidden, stacks = layers_backward(d_hidden, stacks)
            (d_embed,) = embed_backward(d_hidden)
            totals = stacks | {path: gradients[path] + d_head[path] + d_embed[path] for path in ends}
            return totals, jax.lax.psum(sums, BATCH_AXES)

        out_specs = _specs_of(self.layout.gradients), PartitionSpec()
        arguments = self._compute_types, self.layout.gradients, self._batch_types
        return self._compile(jax.jit(self._per_device(accumulate, arguments, out_specs), donate_argnums=1), *arguments)

    @functools.cached_property
    def evaluate(self) -> Any:
        """`(compute params, micro-batch) -> sums`"""

        def evaluate(shards: Params, batch: MicroBatch) -> Sums:
            row = _Row(self, shards, batch)
            hidden, _ = row.layers(row.embed({}))
            return jax.lax.psum(row.loss({}, hidden)[1], BATCH_AXES)

        arguments = self._compute_types, self._batch_types
        return self._compile(jax.jit(self._per_device(evaluate, arguments, PartitionSpec())), *arguments)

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
            trained, state = layout.optimizer.update(gradients, state, layout.selection.take(params), rates)
            return layout.selection.put(params, trained), state

        state = {path: layout.params[path] for path in layout.selection.layers}, layout.optimizer_state
        jitted = jax.jit(apply, donate_argnums=(0, 1), out_shardings=shardings_of(state))
        rates = dict.fromkeys(layout.optimizer.members, self._scalar)
        return self._compile(jitted, *state, layout.gradients, self._scalar, rates)

    def _per_device(self, function: Any, arguments: tuple, out_specs: Any) -> Any:
        # Without `check_vma`, the gradient of a replicated parameter stays on its device, unreduced.
        return jax.shard_map(
            function, mesh=self.layout.mesh, in_specs=_specs_of(arguments), out_specs=out_specs, check_vma=False
        )

    def _compile(self, jitted: Any, *arguments: Any) -> Any:
        return jitted.lower(*arguments).compile(compiler_options(self.layout.platform))

    @property
    def _scalar(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((), jnp.float32, sharding=NamedSharding(self.layout.mesh, PartitionSpec()))

    @property
    def _compute_types(self) -> Any:
        return self.layout.params | self.layout.casts

    @property
    def _batch_types(self) -> MicroBatch:
        rows = NamedSharding(self.layout.mesh, _ROWS)
        empty = MicroBatch.empty(self.layout.mesh.size, self.plan.row_tokens)
        return jax.tree.map(lambda field: jax.ShapeDtypeStruct(field.shape, field.dtype, sharding=rows), empty)


class _Row:
    """The model's stages on one device: its shards of the parameters, and one packed row `[1, row_tokens]`."""

    def __init__(self, programs: Programs, shards: Params, batch: MicroBatch) -> None:
        layout = programs.layout
        self._programs, self._shards, self._batch, self._specs = programs, shards, batch, _specs_of(layout.params)
        self._model = LlamaForCausalLM(layout.architecture, layout.compute_dtype, programs.attention)

    def embed(self, trainable: Params) -> jax.Array:
        return self._model.embed(self._gather_ends(trainable), self._batch.tokens)

    def layers(self, hidden: jax.Array) -> tuple[jax.Array, Callable[..., tuple[jax.Array, Params]]]:
        layout = TokenLayout(self._batch.positions, self._batch.segments, self._batch.branches)

        def layer(shards: Params, hidden: jax.Array, context: Context) -> jax.Array:
            weights = {path: gather(shard, self._specs[path][1:]) for path, shard in shards.items()}
            return self._model.layer(weights, hidden, context)[0]

        stacks = {path: shard for path, shard in self._shards.items() if is_stacked(path)}
        selection, recompute = self._programs.layout.selection, self._programs.plan.recompute
        return scan_layers(layer, stacks, hidden, self._model.context(layout), selection, recompute)

    def loss(self, trainable: Params, hidden: jax.Array) -> tuple[jax.Array, Sums]:
        params, targets = self._gather_ends(trainable), jax.tree.map(lambda field: field[0], self._batch.targets)
        hidden, head = self._model.final_norm(params, hidden)[0], self._model.head(params)
        sums = self._programs.row_sums(Predictions(hidden, head, targets, self._programs.plan.logit_chunk))
        return sums["loss"], sums

    def _gather_ends(self, trainable: Params) -> Params:
        """The parameters outside the layers, whole. Those in `trainable` are the ones being differentiated."""
        shards = self._shards | trainable
        return {path: gather(shard, self._specs[path]) for path, shard in shards.items() if not is_stacked(path)}


def _specs_of(types: Any) -> Any:
    return jax.tree.map(lambda array: array.sharding.spec, types)
