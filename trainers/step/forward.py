"""The compiled programs that only run forward: evaluation, and each companion's outputs."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from collators.examples import MicroBatch
from configs.schema import Recompute
from models.attention.layout import Backend
from models.decoder import Params
from sharding.mesh import AXES, ROW_AXES, SEQUENCE, count_rows
from trainers.step.device_row import DeviceRow
from trainers.step.layout import ModelLayout
from trainers.step.predictions import Predictions, Sums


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
class ForwardPrograms:
    """Shapes are fixed, so the number of micro-batches may change and nothing is compiled again."""

    layout: ModelLayout
    row_sums: Callable[[Predictions], Sums]
    attention: Backend
    plan: Plan
    target_extras: tuple[str, ...] = ()

    @functools.cached_property
    def evaluate(self) -> Any:
        """`(weights, micro-batch) -> sums`"""

        def evaluate(shards: Params, batch: MicroBatch) -> Sums:
            row = self._row(self.layout, shards, batch)
            return jax.lax.psum(self._loss(row, {}, row.forward()[0].hidden)[1], AXES)

        arguments = self._weight_types, self._batch_types
        return self._compile(jax.jit(self._per_device(evaluate, arguments, PartitionSpec())), *arguments)

    @functools.cached_property
    def accompany(self) -> dict[str, Any]:
        """For each companion, `(its weights, micro-batch) -> its entry in MicroBatch.companions`."""
        return {name: self._compile(jax.jit(each), *given) for name, (each, given) in self._accompanying.items()}

    @functools.cached_property
    def companion_outputs(self) -> dict[str, jax.ShapeDtypeStruct]:
        return self._on_rows({name: jax.eval_shape(each, *given) for name, (each, given) in self._accompanying.items()})

    def companion_weights(self, name: str, main: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
        return {path: own[path] if path in own else main[path] for path in self.layout.companions[name].model.params}

    def weights(self, main: Mapping[str, Any], companions: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        """The main model's, and under `<name>:head` the head of each companion that gives its whole predictions."""
        heads = {
            f"{name}:head": self.companion_weights(name, main, companions.get(name, {}))[
                each.model.architecture.head_path
            ]
            for name, each in self.layout.companions.items()
            if each.companion.outputs is None
        }
        return {**main, **heads}

    def activation_bytes(self) -> int:
        """On each device, at the peak of the hungriest program."""
        return max(map(temporary_bytes, (self.evaluate, *self.accompany.values())))

    @property
    def rows(self) -> NamedSharding:
        """How a micro-batch lies on the mesh."""
        return NamedSharding(self.layout.mesh, PartitionSpec(ROW_AXES))

    def place(self, own_rows: Any) -> Any:
        """This host's rows, as its part of the micro-batch of all hosts."""

        def place_field(field: Any) -> jax.Array:
            shape = count_rows(self.layout.mesh), *field.shape[1:]
            return jax.make_array_from_process_local_data(self.rows, field, shape)

        return jax.tree.map(place_field, own_rows)

    def _row(self, layout: ModelLayout, shards: Params, batch: MicroBatch) -> DeviceRow:
        return DeviceRow(layout, self.attention, self.plan.lanes, shards, batch)

    def _loss(self, row: DeviceRow, trainable: Params, hidden: jax.Array) -> tuple[jax.Array, Sums]:
        sums = self.row_sums(row.predictions(trainable, hidden, self.plan.logit_chunk))
        if self.layout.mesh.shape[SEQUENCE] > 1:  # the devices that share a row have the same sums, which count once
            sums = jax.tree.map(lambda total: jnp.where(jax.lax.axis_index(SEQUENCE) == 0, total, 0), sums)
        return sums["loss"], sums

    @functools.cached_property
    def _accompanying(self) -> dict[str, tuple[Any, tuple]]:
        def accompany(name: str, shards: Params, batch: MicroBatch) -> jax.Array:
            companion, model, _ = self.layout.companions[name]
            row = self._row(model, shards, batch)
            predictions = row.predictions({}, row.forward()[0].hidden, self.plan.logit_chunk)
            return (companion.outputs(predictions) if companion.outputs else predictions.hidden)[None]

        programs = {}
        for name, each in self.layout.companions.items():
            arguments = self.companion_weights(name, self.layout.compute_params, each.own), self._plain_batch_types
            programs[name] = self._per_device(functools.partial(accompany, name), arguments, self.rows.spec), arguments
        return programs

    def _per_device(self, function: Any, arguments: tuple, out_specs: Any) -> Any:
        # Without `check_vma`, the gradient of a replicated parameter stays on its device, unreduced.
        return jax.shard_map(
            function, mesh=self.layout.mesh, in_specs=specs_of(arguments), out_specs=out_specs, check_vma=False
        )

    def _compile(self, jitted: Any, *arguments: Any) -> Any:
        return jitted.lower(*arguments).compile(self.layout.compiler_options)

    @property
    def _weight_types(self) -> Any:
        own = {name: each.own for name, each in self.layout.companions.items()}
        return self.weights(self.layout.compute_params, own)

    @property
    def _plain_batch_types(self) -> MicroBatch:
        return self._on_rows(MicroBatch.empty(count_rows(self.layout.mesh), self.plan.row_tokens, self.target_extras))

    @property
    def _batch_types(self) -> MicroBatch:
        return self._plain_batch_types._replace(companions=self.companion_outputs)

    def _on_rows(self, tree: Any) -> Any:
        return jax.tree.map(lambda field: jax.ShapeDtypeStruct(field.shape, field.dtype, sharding=self.rows), tree)


def specs_of(types: Any) -> Any:
    return jax.tree.map(lambda array: array.sharding.spec, types)


def temporary_bytes(program: Any) -> int:
    return program.memory_analysis().temp_size_in_bytes
