"""The training state, and `StateLayout`: the types and shardings of its weights, gradients and optimizer."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from horizonlm_base.errors import UserError, log
from configs.schema import RunConfig
from models.architecture import Architecture
from models.decoder import Decoder, Params
from models.dora import norms_of
from models.parameters import sibling_path
from models.quantization import KERNEL
from models.weights import StoredArrays, by_path, byte_size, load_arrays
from sharding.collectives import per_replica
from sharding.mesh import EXPERT
from sharding.platforms import Platform
from sharding.rules import split_among_replicas
from trainers.step.layout import ModelLayout, Types, shard_bytes, shardings_of
from trainers.step.optimizer import GroupedOptimizer
from trainers.step.predictions import Companion
from trainers.step.selection import select_trainable

_HOST_MEMORY = "pinned_host"


class TrainState(NamedTuple):
    params: Params
    optimizer: dict[str, Any]
    companions: Mapping[str, Params]
    """For each companion, the weights that it does not share with `params`."""


@dataclass(frozen=True, kw_only=True)
class StateLayout(ModelLayout):
    optimizer: GroupedOptimizer
    stored_dtypes: Mapping[str, Any] = field(default_factory=dict)
    """The types of the stored weights. Frozen ones keep theirs, so they are saved unchanged and need no copy."""
    shards_optimizer: bool = False
    offloads_optimizer: bool = False
    balancing_weight: float = 0.0

    @classmethod
    def from_config(
        cls,
        config: RunConfig,
        architecture: Architecture,
        mesh: Mesh | None = None,
        companions: Mapping[str, Companion] | None = None,
        platform: Platform | None = None,
    ) -> "StateLayout":
        """An `architecture` that has adapters keeps them, and goes on training what was trained beside them."""
        trainer, given, wanted = config.trainer, architecture.adapters, architecture.with_adapters(config.model.lora)
        architecture = dataclasses.replace(
            wanted,
            adapters=given or wanted.adapters,
            also_trained=tuple(dict.fromkeys((*architecture.also_trained, *wanted.also_trained))),
            quantization=config.model.quantize,
        )
        if trainer.needs_reward_head:
            architecture = dataclasses.replace(architecture, has_reward_head=True)
        model = ModelLayout.from_config(config, architecture, mesh, companions, platform)
        if config.model.fp8 and not (model.platform.multiplies_float8 or model.platform.runs_on_a_cpu):
            raise UserError(
                "model.fp8 needs an NVIDIA GPU with float8 units (compute capability 8.9 or later, such as an L4, "
                "H100 or B200). On these devices it would only be slower and less exact. Set model.fp8=false."
            )
        others = (each.architecture for each in (companions or {}).values() if each.architecture)
        for key, is_set, shapes in (
            ("trainer.router_aux_loss_weight", trainer.router_aux_loss_weight, [architecture]),
            ("mesh.expert_axis_size", model.mesh.shape[EXPERT] > 1, [architecture, *others]),
        ):
            if is_set and not any(shape.experts for shape in shapes):
                raise UserError(f"This {architecture.model_type} model has no experts. Leave {key} out.")
        selection = select_trainable(
            architecture.unquantized, trainer.frozen, trainer.trained_layers, config.model.train_vision
        )
        if trained := [path for path in architecture.quantized_kernels if path in selection]:
            raise UserError(
                f"model.lora.also_train matches {trained[0]}, which model.quantize freezes in a few bits. Narrow the "
                "pattern, or leave model.quantize out."
            )
        if trained := [path for each in architecture.magnitudes if (path := sibling_path(each, KERNEL)) in selection]:
            raise UserError(
                f"model.lora.also_train matches {trained[0]}, whose length DoRA would scale away. Narrow the pattern, "
                "or take that projection out of model.lora.modules."
            )
        model = dataclasses.replace(model, selection=selection, starts_adapted=bool(given), is_float8=config.model.fp8)
        return cls(
            **vars(model),
            optimizer=GroupedOptimizer(
                trainer.groups, {path: architecture.parameters[path] for path in selection.layers}
            ),
            shards_optimizer=trainer.shard_optimizer,
            offloads_optimizer=trainer.offload_optimizer,
            balancing_weight=trainer.router_aux_loss_weight,
        )

    @functools.cached_property
    def params(self) -> Types:
        def dtype(path: str) -> Any:
            frozen = self.architecture.parameters[path].dtype or self.stored_dtypes.get(path, self.compute_dtype)
            return jnp.float32 if path in self.selection else frozen

        shapes = self.architecture.parameter_shapes()
        return {path: self._typed(path, shape, dtype(path)) for path, shape in shapes.items()}

    @functools.cached_property
    def trainable(self) -> Types:
        shapes = self.selection.shapes(self.architecture.parameter_shapes())
        return {path: self._typed(path, shape, jnp.float32) for path, shape in shapes.items()}

    @functools.cached_property
    def optimizer_state(self) -> dict[str, Any]:
        def place(array: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            array = split_among_replicas(array) if self.shards_optimizer else array
            on_host = self._is_offloaded(array)
            return array.update(sharding=array.sharding.with_memory_kind(_HOST_MEMORY)) if on_host else array

        return jax.tree.map(place, self.optimizer.state_types(self.trainable))

    @functools.cached_property
    def casts(self) -> Types:
        """The copies in the compute type that are made once an update. Norm scales and biases need none."""
        if self.compute_dtype == jnp.float32 and not self.platform.multiplies_bfloat16:
            return {}  # Wider copies of the frozen weights would fill such a card, so each is widened at its use.

        def is_cast(path: str) -> bool:
            role = self.architecture.parameters[path].role
            if role == "embedding" and path in self.selection:
                return path == self.architecture.head_path and self.platform.sparse_embedding
            # In an unrolled loop, every layer would cast the whole stack of an adapter.
            by_role = {"adapter": self.is_unrolled, "projection": self.platform.casts_layers}
            return by_role.get(role, role in ("embedding", "head"))

        return {
            path: self._typed(path, array.shape, self.compute_dtype)
            for path, array in self.params.items()
            if array.dtype != self.compute_dtype and is_cast(path)
        }

    @functools.cached_property
    def gradients(self) -> Types:
        return {path: per_replica(array, jnp.float32) for path, array in self.trainable.items()}

    @property
    def compute_params(self) -> Types:
        return self.params | self.casts

    @property
    def saved_items(self) -> dict[str, Any]:
        """The types of all that a resumable checkpoint holds, by item."""
        companions = {name: each.own for name, each in self.running_companions.items()}
        return {"params": self.params, "optimizer": self.optimizer_state, **companions}

    @property
    def saved_bytes(self) -> tuple[int, int]:
        """The size of the weights, and that of the rest of a resumable checkpoint."""
        sizes = [sum(map(byte_size, jax.tree.leaves(item))) for item in self.saved_items.values()]
        return sizes[0], sum(sizes[1:])

    def unplaced_bytes(self) -> int:
        """Counts offloaded state that the compiler misses when it compiles for a GPU that is not present."""
        offloaded = filter(self._is_offloaded, jax.tree.leaves(self.optimizer_state))
        return sum(shard_bytes(array) for array in offloaded if array.sharding.memory_kind != _HOST_MEMORY)

    def initial_optimizer_state(self, params: Params) -> dict[str, Any]:
        def init(params: Params) -> dict[str, Any]:
            return self.optimizer.init(self.selection.take(params))

        return jax.jit(init, out_shardings=shardings_of(self.optimizer_state))(params)

    def random_state(self, seed: int) -> TrainState:
        def initialize(key: jax.Array) -> Params:
            params = Decoder(self.architecture).initial_params(key)
            return {path: params[path].astype(array.dtype) for path, array in self.params.items()}

        params = jax.jit(initialize, out_shardings=shardings_of(self.params))(jax.random.key(seed))
        return TrainState(params, self.initial_optimizer_state(params), {})

    def load(self, weights: StoredArrays, optimizer: StoredArrays | None) -> TrainState:
        """Loads the weights and any saved optimizer state. The companions are loaded separately."""
        new = [path for path in self.architecture.magnitudes if path not in weights.types]
        params = load_arrays(weights, {path: array for path, array in self.params.items() if path not in new})
        for path in new:  # With these, the model starts as it was.
            norms = norms_of(params, self.architecture, path, self.compute_dtype)
            params[path] = jax.device_put(norms, self.shardings[path])
        if optimizer is None:
            return TrainState(params, self.initial_optimizer_state(params), {})
        wanted = by_path(self.optimizer_state)
        found = {
            path: array
            for path, array in wanted.items()
            if path in optimizer.types and optimizer.types[path].shape == array.shape
        }
        arrays = {} if len(found) == len(wanted) else by_path(self.initial_optimizer_state(params))
        if missing := [path for path, array in wanted.items() if path not in found and array.size]:
            log.warning(
                f"{len(missing)} arrays of the optimizer state were not saved and start afresh, such as {missing[0]}."
            )
        for path, array in found.items():
            arrays |= load_arrays(optimizer, {path: array})
        return TrainState(
            params, jax.tree.unflatten(jax.tree.structure(self.optimizer_state), map(arrays.get, wanted)), {}
        )

    def _is_offloaded(self, state: jax.ShapeDtypeStruct) -> bool:
        return self.offloads_optimizer and state.ndim > 1  # Counters and single norms stay on the device.

    def _own_arrays(self) -> dict[str, Any]:
        optimizer = [array for array in jax.tree.leaves(self.optimizer_state) if not self._is_offloaded(array)]
        return {"weights": [self.params, self.casts], "gradients": self.gradients, "optimizer": optimizer}
