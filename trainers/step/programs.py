"""The compiled programs. An update runs `prepare`, `accumulate` for each micro-batch, `reduce` and `apply`.

`accumulate` and the forward-only programs run under `shard_map`: each device computes its own row, and gathers a
layer's weights as it needs them. Shapes are fixed, so nothing is compiled again when the number of micro-batches
changes. The gradient totals are `[replicas, *shape]`. Each program's docstring is its signature.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec

from horizonlm_base.activity import counted, doing
from collators.examples import MicroBatch
from configs.schema import Recompute
from models.decoder import Params
from models.kernels.attention import Backend
from models.vision.placement import ImageInputs
from sharding.collectives import own_part
from sharding.mesh import AXES, ROW_AXES, SEQUENCE, count_rows
from trainers.step.device_pass import BALANCE_WEIGHT, IMAGE_GRADIENT, DevicePass
from trainers.step.image_encoder import tower_programs
from trainers.step.layout import ModelLayout, shardings_of
from trainers.step.predictions import Predictions, Sums
from trainers.step.state import StateLayout


class Plan(NamedTuple):
    """The choices that change memory and speed, but not the result."""

    row_tokens: int
    recompute: Recompute
    logit_chunk: int
    lanes: int = 1
    """How many equal parts of whole examples a row has. Attention sees them as a batch, and all else as one row."""

    @property
    def lane_tokens(self) -> int:
        return self.row_tokens // self.lanes


@dataclass(frozen=True)
class ForwardPrograms:
    """The programs without gradients: evaluation, and each companion's forward pass."""

    layout: ModelLayout
    row_sums: Callable[[Predictions], Sums]
    attention: Backend
    plan: Plan
    target_extras: tuple[str, ...] = ()

    @functools.cached_property
    def evaluate(self) -> Any:
        """`(weights, micro-batch) -> sums`"""

        def evaluate(shards: Params, batch: MicroBatch) -> Sums:
            row = self._device_pass(self.layout, shards, batch)
            return jax.lax.psum(self._loss(row, {}, row.forward()[0].hidden)[1], AXES)

        arguments = self._weight_types, self._batch_types
        return self._compile(jax.jit(self._per_device(evaluate, arguments, PartitionSpec())), *arguments)

    @functools.cached_property
    def companion_programs(self) -> dict[str, Any]:
        """For each companion, `(its weights, micro-batch) -> its entry in MicroBatch.companions`."""
        return {name: self._compile(jax.jit(each), *given) for name, (each, given) in self._companion_passes.items()}

    @functools.cached_property
    def companion_outputs(self) -> dict[str, jax.ShapeDtypeStruct]:
        return self._on_rows(
            {name: jax.eval_shape(each, *given) for name, (each, given) in self._companion_passes.items()}
        )

    def companion_weights(self, name: str, main: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
        return {path: own[path] if path in own else main[path] for path in self.layout.companions[name].model.params}

    def weights(self, main: Mapping[str, Any], companions: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        """Returns the main weights, and under `<name>:head` the head of each companion that gives whole logits."""
        weights = dict(main)
        for name, each in self.layout.companions.items():
            if each.companion.outputs is None:
                own = self.companion_weights(name, main, companions.get(name, {}))
                weights[f"{name}:head"] = own[each.model.architecture.head_path]
        return weights

    def activation_bytes(self) -> int:
        """Returns the most temporary memory that any program needs on a device."""
        return self._with_images(max(map(temporary_bytes, (self.evaluate, *self.companion_programs.values()))))

    @functools.cached_property
    def tower_programs(self) -> list[Any]:
        """The vision tower's programs, if there is one, for the largest image that a lane can hold."""
        return tower_programs(self.layout, self.plan.lane_tokens)

    def _with_images(self, size: int) -> int:
        """The tower runs before and after the decoder, which holds a row of its embeddings, and of their gradient."""
        if not (shape := self.layout.architecture).tower:
            return size
        row = self.plan.row_tokens * shape.hidden_size * self.layout.compute_dtype.itemsize
        return max(size + row * (1 + self.layout.trains_vision), *map(temporary_bytes, self.tower_programs))

    @property
    def rows(self) -> NamedSharding:
        """The sharding of a micro-batch."""
        return NamedSharding(self.layout.mesh, PartitionSpec(ROW_AXES))

    def place(self, own_rows: Any) -> Any:
        """Puts this host's rows on its devices, as its part of the global micro-batch."""

        def place_field(field: Any) -> jax.Array:
            shape = count_rows(self.layout.mesh), *field.shape[1:]
            return jax.make_array_from_process_local_data(self.rows, field, shape)

        return jax.tree.map(
            place_field, own_rows._replace(pictures=None) if isinstance(own_rows, MicroBatch) else own_rows
        )

    def _device_pass(self, layout: ModelLayout, shards: Params, batch: MicroBatch) -> DevicePass:
        return DevicePass(layout, self.attention, self.plan.lanes, shards, batch)

    def _loss(self, row: DevicePass, trainable: Params, hidden: jax.Array) -> tuple[jax.Array, Sums]:
        sums = self.row_sums(row.predictions(trainable, hidden, self.plan.logit_chunk))
        if self.layout.mesh.shape[SEQUENCE] > 1:  # the devices that share a row have the same sums, which count once
            sums = jax.tree.map(lambda total: jnp.where(jax.lax.axis_index(SEQUENCE) == 0, total, 0), sums)
        return sums["loss"], sums

    @functools.cached_property
    def _companion_passes(self) -> dict[str, tuple[Any, tuple]]:
        def run_companion(name: str, shards: Params, batch: MicroBatch) -> jax.Array:
            companion, model, _ = self.layout.companions[name]
            row = self._device_pass(model, shards, batch)
            predictions = row.predictions({}, row.forward()[0].hidden, self.plan.logit_chunk)
            return (companion.outputs(predictions) if companion.outputs else predictions.hidden)[None]

        programs = {}
        for name, each in self.layout.companions.items():
            batch = self._plain_batch_types._replace(images=self._image_types(each.model))
            arguments = self.companion_weights(name, self.layout.compute_params, each.own), batch
            function = self._per_device(functools.partial(run_companion, name), arguments, self.rows.spec)
            programs[name] = function, arguments
        return programs

    def _per_device(self, function: Any, arguments: tuple, out_specs: Any) -> Any:
        # Without `check_vma`, the gradient of a replicated parameter stays on its device, unreduced.
        return jax.shard_map(
            function, mesh=self.layout.mesh, in_specs=specs_of(arguments), out_specs=out_specs, check_vma=False
        )

    def _compile(self, jitted: Any, *arguments: Any) -> Any:
        with doing(f"tracing `{getattr(jitted, '__name__', 'a companion')}`") as activity:
            lowered = jitted.lower(*arguments)
            activity.name = activity.name.replace("tracing", "compiling")
            return lowered.compile(self.layout.compiler_options)

    @property
    def _weight_types(self) -> Any:
        own = {name: each.own for name, each in self.layout.companions.items()}
        return self.weights(self.layout.compute_params, own)

    @property
    def _plain_batch_types(self) -> MicroBatch:
        return self._on_rows(MicroBatch.empty(count_rows(self.layout.mesh), self.plan.row_tokens, self.target_extras))

    @property
    def _batch_types(self) -> MicroBatch:
        return self._plain_batch_types._replace(
            companions=self.companion_outputs, images=self._image_types(self.layout)
        )

    def _image_types(self, model: ModelLayout) -> ImageInputs | None:
        sizes = count_rows(self.layout.mesh), self.plan.row_tokens, model.architecture.hidden_size
        return self._on_rows(ImageInputs.empty(*sizes, model.compute_dtype)) if model.architecture.tower else None

    def _on_rows(self, tree: Any) -> Any:
        return jax.tree.map(lambda field: jax.ShapeDtypeStruct(field.shape, field.dtype, sharding=self.rows), tree)


def specs_of(types: Any) -> Any:
    return jax.tree.map(lambda array: array.sharding.spec, types)


def temporary_bytes(program: Any) -> int:
    return program.memory_analysis().temp_size_in_bytes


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
            row = self._device_pass(self.layout, shards, batch)
            stream, backward = row.forward(self.plan.recompute)
            # JAX differentiates what lies above the layers (`top`), and `backward` carries `d_hidden` through them.
            top = {path: shards[path] for path in row.top_paths if path in gradients}
            (d_top, d_hidden), sums = jax.grad(self._loss, argnums=(1, 2), has_aux=True)(row, top, stream.hidden)
            totals = backward(d_hidden, gradients | {path: gradients[path] + d_top[path] for path in top})
            return totals, jax.lax.psum(sums | row.routing_sums(stream), AXES)

        of_images = {IMAGE_GRADIENT: PartitionSpec(ROW_AXES, SEQUENCE)} if self.layout.trains_vision else {}
        out_specs = specs_of(self.layout.gradients) | of_images, PartitionSpec()
        weights = self._weight_types | ({BALANCE_WEIGHT: self._scalar} if self.layout.balancing_weight else {})
        batch = self._batch_types
        if self.layout.architecture.adapter_dropout:
            batch = batch._replace(dropout_keys=batch.tokens.update(dtype=jnp.uint32))
        arguments = weights, self.layout.gradients, batch
        return self._compile(jax.jit(self._per_device(accumulate, arguments, out_specs), donate_argnums=1), *arguments)

    @functools.cached_property
    def count_divisor(self) -> Any:
        """`(weights, micro-batch) -> its divisor and its tokens`. No layer runs, since neither depends on the model."""

        def count_divisor(shards: Params, batch: MicroBatch) -> Sums:
            outputs = {
                name: jnp.zeros((1, *each.shape[1:]), each.dtype) for name, each in self.companion_outputs.items()
            }
            row = self._device_pass(self.layout, shards, batch._replace(companions=outputs))
            segments = own_part(batch.segments, 1, SEQUENCE)
            hidden = jnp.zeros((*segments.shape, self.layout.architecture.hidden_size), self.layout.compute_dtype)
            sums = {"divisor": self._loss(row, {}, hidden)[1]["divisor"], "tokens": (segments > 0).sum()}
            return jax.lax.psum(sums, AXES)

        arguments = self._weight_types, self._plain_batch_types
        return self._compile(jax.jit(self._per_device(count_divisor, arguments, PartitionSpec())), *arguments)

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
        plan = f"planning for {self.plan.row_tokens:,} tokens with recompute={self.plan.recompute}"
        names = counted(("accumulate", "reduce", "apply"), plan, "programs")
        accumulate, reduce, apply = (temporary_bytes(getattr(self, name)) for name in names)
        companions = map(temporary_bytes, self.companion_programs.values())
        return max(self._with_images(max(accumulate, *companions, 0)), reduce, apply + self.layout.unplaced_bytes())

    @property
    def _scalar(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((), jnp.float32, sharding=NamedSharding(self.layout.mesh, PartitionSpec()))
