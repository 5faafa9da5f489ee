"""The compiled programs of an update: prepare, accumulate (once a micro-batch), reduce and apply.

`accumulate` runs under `shard_map`: each device computes its own row, and gathers a layer's weights as it needs them.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec

from collators.examples import MicroBatch
from models.decoder import Params
from sharding.collectives import own_part
from sharding.mesh import AXES, SEQUENCE
from trainers.step import balancing
from trainers.step.forward import ForwardPrograms, specs_of, temporary_bytes
from trainers.step.layout import shardings_of
from trainers.step.predictions import Sums
from trainers.step.state import StateLayout


@dataclass(frozen=True)
class Programs(ForwardPrograms):
    layout: StateLayout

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
        """`(weights, gradients, micro-batch) -> (gradients, sums)`"""

        def accumulate(shards: Params, gradients: Params, batch: MicroBatch) -> tuple[Params, Sums]:
            row = self._row(self.layout, shards, batch)
            stream, backward = row.forward(self.plan.recompute)
            top = {path: shards[path] for path in row.top_paths if path in gradients}
            (d_top, d_hidden), sums = jax.grad(self._loss, argnums=(1, 2), has_aux=True)(row, top, stream.hidden)
            totals = backward(d_hidden, gradients | {path: gradients[path] + d_top[path] for path in top})
            return totals, jax.lax.psum(sums | row.routing_sums(stream), AXES)

        out_specs = specs_of(self.layout.gradients), PartitionSpec()
        weights = self._weight_types | ({balancing.WEIGHT: self._scalar} if self.layout.balancing_weight else {})
        batch = self._batch_types
        if self.layout.architecture.adapter_dropout:
            batch = batch._replace(dropout_keys=batch.tokens.update(dtype=jnp.uint32))
        arguments = weights, self.layout.gradients, batch
        return self._compile(jax.jit(self._per_device(accumulate, arguments, out_specs), donate_argnums=1), *arguments)

    @functools.cached_property
    def tally(self) -> Any:
        """`(weights, micro-batch) -> its divisor and its tokens`. No layer runs, since neither depends on the model."""

        def tally(shards: Params, batch: MicroBatch) -> Sums:
            outputs = {
                name: jnp.zeros((1, *each.shape[1:]), each.dtype) for name, each in self.companion_outputs.items()
            }
            row = self._row(self.layout, shards, batch._replace(companions=outputs))
            segments = own_part(batch.segments, 1, SEQUENCE)
            hidden = jnp.zeros((*segments.shape, self.layout.architecture.hidden_size), self.layout.compute_dtype)
            sums = {"divisor": self._loss(row, {}, hidden)[1]["divisor"], "tokens": (segments > 0).sum()}
            return jax.lax.psum(sums, AXES)

        arguments = self._weight_types, self._plain_batch_types
        return self._compile(jax.jit(self._per_device(tally, arguments, PartitionSpec())), *arguments)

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
            specs_of(layout.trainable),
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

    def activation_bytes(self) -> int:
        others = map(temporary_bytes, (self.accumulate, self.reduce, *self.accompany.values()))
        return max(*others, temporary_bytes(self.apply) + self.layout.unplaced_bytes())

    @property
    def _scalar(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((), jnp.float32, sharding=NamedSharding(self.layout.mesh, PartitionSpec()))
