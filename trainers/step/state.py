"""The arrays that training keeps on the devices: their types, shapes and shardings."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding

from configs.errors import UserError
from configs.schema import RunConfig
from models.architecture import EMBEDDING, HEAD, VOCABULARY_AXES, Architecture, is_adapter, is_stacked
from models.llama import LlamaForCausalLM, Params
from sharding.collectives import per_replica
from sharding.mesh import SEQUENCE, TENSOR, make_mesh
from sharding.platforms import Platform, cpu_multiplies_bfloat16, platform_of
from sharding.rules import parameter_shardings, split_among_replicas
from trainers.step.optimizer import GroupedOptimizer
from trainers.step.selection import Selection, select_trainable

Types = dict[str, jax.ShapeDtypeStruct]
_HOST_MEMORY = "pinned_host"


class TrainState(NamedTuple):
    params: Params
    optimizer: dict[str, Any]
    reference: Params
    """What DPO's reference does not share with `params`. Empty in any other training."""


class Reference(NamedTuple):
    """The model that DPO compares with."""

    architecture: Architecture
    shardings: dict[str, NamedSharding]
    own_paths: list[str]
    """It shares the rest with the policy, where they are frozen. Under LoRA that is all of it."""
    follows: bool
    is_precomputed: bool


@dataclass(frozen=True)
class StateLayout:
    architecture: Architecture
    mesh: Mesh
    platform: Platform
    shardings: dict[str, NamedSharding]
    selection: Selection
    optimizer: GroupedOptimizer
    compute_dtype: Any
    stored_dtypes: Mapping[str, Any]
    """The types that the weights come in. Frozen ones stay so: they are saved unchanged and need no float32 copy."""
    shards_optimizer: bool = False
    offloads_optimizer: bool = False
    is_deterministic: bool = False
    reference: Reference | None = None

    @classmethod
    def from_config(
        cls,
        config: RunConfig,
        architecture: Architecture,
        mesh: Mesh | None = None,
        reference: Architecture | None = None,
        platform: Platform | None = None,
    ) -> "StateLayout":
        """`reference` is that of `trainer.ref_model`. `platform` is by default that of the mesh's devices."""
        architecture, trainer = architecture.with_adapters(config.model.lora), config.trainer
        mesh, shapes = mesh or make_mesh(config.mesh), architecture.parameter_shapes()
        platform = platform or platform_of(mesh.devices.flat[0])
        shardings = _shard(architecture, config, mesh)
        selection = select_trainable(shapes, trainer.frozen, trainer.trained_layers, config.model.lora)
        optimizer = GroupedOptimizer(trainer.groups, selection.layers)
        dtype = config.model.compute_dtype
        if dtype == "auto":
            dtype = "bfloat16" if platform.name != "cpu" or cpu_multiplies_bfloat16() else "float32"
        switches = trainer.shard_optimizer, trainer.offload_optimizer, trainer.deterministic
        layout = cls(architecture, mesh, platform, shardings, selection, optimizer, jnp.dtype(dtype), {}, *switches)
        return layout._with_reference(config, reference) if trainer.has_reference else layout

    def _with_reference(self, config: RunConfig, other: Architecture | None) -> "StateLayout":
        trainer, base = config.trainer, self.architecture.with_adapters(None)
        shapes = (other or base).parameter_shapes()
        if trainer.sync_ref_model and shapes != base.parameter_shapes():
            raise UserError(
                "trainer.ref_model has another shape, so it cannot follow. Set trainer.sync_ref_model=false."
            )
        own = [path for path in shapes if other or trainer.precompute_ref_log_probs or path in self.selection]
        shardings = _shard(other, config, self.mesh) if other else self.shardings
        reference = Reference(other or base, shardings, own, trainer.sync_ref_model, trainer.precompute_ref_log_probs)
        return dataclasses.replace(self, reference=reference)

    @property
    def is_unrolled(self) -> bool:
        return self.architecture.num_hidden_layers <= self.platform.unrolled_layers

    @property
    def compiler_options(self) -> dict[str, Any]:
        return self.platform.compiler_options(self.is_deterministic)

    @functools.cached_property
    def params(self) -> Types:
        def dtype(path: str) -> Any:
            return jnp.float32 if path in self.selection else self.stored_dtypes.get(path, self.compute_dtype)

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

        def is_cast(path: str) -> bool:
            if is_adapter(path):
                return self.is_unrolled  # or every layer would cast the whole stack
            if is_stacked(path):
                return path.endswith("/kernel") and self.platform.casts_layers
            if path == EMBEDDING and path in self.selection:
                return self.architecture.tie_word_embeddings and self.platform.sparse_embedding
            return path in (EMBEDDING, HEAD)

        return {
            path: self._typed(path, array.shape, self.compute_dtype)
            for path, array in self.params.items()
            if array.dtype != self.compute_dtype and is_cast(path)
        }

    @functools.cached_property
    def gradients(self) -> Types:
        return {path: per_replica(array, jnp.float32) for path, array in self.trainable.items()}

    @functools.cached_property
    def reference_params(self) -> Types:
        """Its own arrays. Matrices are in the compute type, unless it follows: small steps would round away."""
        if (reference := self.reference) is None:
            return {}

        def typed(path: str, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
            is_rounded = path.endswith(("/kernel", "/embedding")) and not reference.follows
            dtype = self.compute_dtype if is_rounded else jnp.float32
            return jax.ShapeDtypeStruct(shape, dtype, sharding=reference.shardings[path])

        shapes = reference.architecture.parameter_shapes()
        return {path: typed(path, shapes[path]) for path in reference.own_paths}

    @property
    def held_reference(self) -> Types:
        """What stays of it during training."""
        return {} if self.reference and self.reference.is_precomputed else self.reference_params

    def bytes_per_device(self) -> dict[str, int]:
        optimizer = [array for array in jax.tree.leaves(self.optimizer_state) if not self._is_offloaded(array)]
        parts = {"weights": [self.params, self.casts], "gradients": self.gradients, "optimizer": optimizer}
        parts |= {"reference": self.held_reference} if self.held_reference else {}
        return {name: sum(map(shard_bytes, jax.tree.leaves(part))) for name, part in parts.items()}

    def unplaced_bytes(self) -> int:
        """Offloaded state whose visit to the device the compiler cannot count: an absent GPU has no host memory."""
        offloaded = filter(self._is_offloaded, jax.tree.leaves(self.optimizer_state))
        return sum(shard_bytes(array) for array in offloaded if array.sharding.memory_kind != _HOST_MEMORY)

    def initial_optimizer_state(self, params: Params) -> dict[str, Any]:
        def init(params: Params) -> dict[str, Any]:
            return self.optimizer.init(self.selection.take(params))

        return jax.jit(init, out_shardings=shardings_of(self.optimizer_state))(params)

    def random_state(self, seed: int) -> TrainState:
        def initialize(key: jax.Array) -> Params:
            params = LlamaForCausalLM(self.architecture).initial_params(key)
            return {path: params[path].astype(array.dtype) for path, array in self.params.items()}

        params = jax.jit(initialize, out_shardings=shardings_of(self.params))(jax.random.key(seed))
        return TrainState(params, self.initial_optimizer_state(params), {})

    def _is_offloaded(self, state: jax.ShapeDtypeStruct) -> bool:
        return self.offloads_optimizer and state.ndim > 1  # the rest is counters and single norms

    def _typed(self, path: str, shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self.shardings[path])


def shardings_of(types: Any) -> Any:
    return jax.tree.map(lambda array: array.sharding, types)


def shard_bytes(array: jax.ShapeDtypeStruct) -> int:
    return math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize


def _shard(architecture: Architecture, config: RunConfig, mesh: Mesh) -> dict[str, NamedSharding]:
    _check_heads_divide(architecture, mesh)
    shardings = parameter_shardings(architecture.parameter_shapes(), config.model.sharding, mesh, VOCABULARY_AXES)
    for path, sharding in shardings.items():
        if is_stacked(path) and any(sharding.spec[:1]):
            raise UserError(f"Cannot shard {path} along axis 0, which runs over the layers. Start its spec with null.")
    return shardings


def _check_heads_divide(architecture: Architecture, mesh: Mesh) -> None:
    if architecture.part(mesh.shape[TENSOR]).num_attention_heads % mesh.shape[SEQUENCE]:
        raise UserError(
            f"mesh.sequence_axis_size ({mesh.shape[SEQUENCE]}) times mesh.tensor_axis_size ({mesh.shape[TENSOR]}) must "
            f"divide model.num_attention_heads ({architecture.num_attention_heads}). Change the mesh."
        )
