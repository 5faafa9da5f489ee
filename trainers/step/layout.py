"""A model that only runs forward: the types and shardings of its weights. Training extends it."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from horizonlm_base.errors import UserError
from configs.schema import RunConfig
from models.architecture import Architecture
from models.parameters import ParameterSpec
from sharding.memory import device_memory
from sharding.mesh import AXES, SEQUENCE, TENSOR, make_mesh
from sharding.platforms import Platform, cpu_multiplies_bfloat16, local_platform, platform_of
from sharding.rules import parameter_shardings
from trainers.step.companion import Companion
from trainers.step.selection import Selection

Types = dict[str, jax.ShapeDtypeStruct]


class CompanionLayout(NamedTuple):
    companion: Companion
    model: "ModelLayout"
    own: Types
    """It shares the rest of its weights with the main model, where they are frozen. Under LoRA that is all of them."""


@dataclass(frozen=True, kw_only=True)
class ModelLayout:
    architecture: Architecture
    mesh: Mesh
    platform: Platform
    shardings: dict[str, NamedSharding]
    compute_dtype: Any
    is_deterministic: bool = False
    selection: Selection = field(default_factory=lambda: Selection({}))
    """What is trained."""
    named_companions: Mapping[str, tuple[Companion, dict[str, NamedSharding]]] = field(default_factory=dict)
    """With their shardings."""
    reserved: Mapping[str, int] = field(default_factory=dict)
    """By name, the bytes on each device that the objective holds by itself."""

    @classmethod
    def from_config(
        cls,
        config: RunConfig,
        architecture: Architecture,
        mesh: Mesh | None = None,
        companions: Mapping[str, Companion] | None = None,
        platform: Platform | None = None,
    ) -> "ModelLayout":
        """`platform` is by default that of the mesh's devices."""
        mesh, dtype = mesh or make_mesh(config.mesh), config.model.compute_dtype
        platform = platform or platform_of(mesh.devices.flat[0])
        if dtype == "auto":
            dtype = "bfloat16" if platform.name != "cpu" or cpu_multiplies_bfloat16() else "float32"
        shardings, named = _shard(architecture, config, mesh), {}
        for name, companion in (companions or {}).items():
            other = companion.architecture
            if other and companion.following and other.parameters != architecture.with_adapters(None).parameters:
                raise UserError(f"The {name} has another shape than the model, so it cannot follow it.")
            named[name] = companion, _shard(other, config, mesh) if other else shardings
        return ModelLayout(
            architecture=architecture,
            mesh=mesh,
            platform=platform,
            shardings=shardings,
            compute_dtype=jnp.dtype(dtype),
            is_deterministic=config.trainer.deterministic,
            named_companions=named,
        )

    @classmethod
    def on_this_host(cls, architecture: Architecture, dtype: Any) -> "ModelLayout":
        """With no config, for sampling. The devices share each layer's heads, so a model may be larger than one."""
        devices = jax.local_devices()
        sharing = math.gcd(len(devices), architecture.num_key_value_heads, architecture.intermediate_size)
        mesh = Mesh(np.reshape(devices, (1, -1, 1, sharing)), AXES)
        # What is left of the devices holds copies, or further shards if those would not fit.
        size = architecture.parameter_count * jnp.dtype(dtype).itemsize / sharing
        axes = (TENSOR,) if size < device_memory(devices[0], len(devices)) / 2 else (TENSOR, "fsdp")

        def sharding(spec: ParameterSpec) -> NamedSharding:
            entries: list[Any] = [None] * len(spec.shape)
            if spec.tensor_axis is not None:
                divides = spec.shape[spec.tensor_axis] % math.prod(mesh.shape[axis] for axis in axes) == 0
                entries[spec.tensor_axis] = axes if divides else TENSOR
            return NamedSharding(mesh, PartitionSpec(*entries))

        shardings = {path: sharding(spec) for path, spec in architecture.parameters.items()}
        return ModelLayout(
            architecture=architecture, mesh=mesh, platform=local_platform(), shardings=shardings, compute_dtype=dtype
        )

    @property
    def is_unrolled(self) -> bool:
        return self.architecture.num_hidden_layers <= self.platform.unrolled_layers

    @property
    def compiler_options(self) -> dict[str, Any]:
        return self.platform.compiler_options(self.is_deterministic)

    @functools.cached_property
    def params(self) -> Types:
        return {
            path: self._typed(path, spec.shape, self.compute_dtype if spec.is_matrix else jnp.float32)
            for path, spec in self.architecture.parameters.items()
        }

    @property
    def compute_params(self) -> Types:
        """The weights as the programs take them."""
        return self.params

    @functools.cached_property
    def companions(self) -> dict[str, CompanionLayout]:
        return {name: self._lay_out(*each) for name, each in self.named_companions.items()}

    @property
    def running_companions(self) -> dict[str, CompanionLayout]:
        """Those that stay on the devices, and run on each micro-batch."""
        return {name: each for name, each in self.companions.items() if not each.companion.precomputing}

    def bytes_per_device(self) -> dict[str, int]:
        parts = self._own_arrays() | {name: each.own for name, each in self.running_companions.items() if each.own}
        return {name: sum(map(shard_bytes, jax.tree.leaves(part))) for name, part in parts.items()} | dict(
            self.reserved
        )

    def _own_arrays(self) -> dict[str, Any]:
        return {"weights": self.params}

    def _lay_out(self, companion: Companion, shardings: dict[str, NamedSharding]) -> CompanionLayout:
        architecture = companion.architecture or self.architecture.with_adapters(None)
        model = ModelLayout(
            architecture=architecture,
            mesh=self.mesh,
            platform=self.platform,
            shardings=shardings,
            compute_dtype=self.compute_dtype,
        )
        is_apart = companion.architecture or companion.precomputing
        types = {path: array for path, array in model.params.items() if is_apart or path in self.selection}
        if companion.following:  # its small steps would round away
            types = {path: array.update(dtype=jnp.float32) for path, array in types.items()}
        return CompanionLayout(companion, model, types)

    def _typed(self, path: str, shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self.shardings[path])


def shardings_of(types: Any) -> Any:
    return jax.tree.map(lambda array: array.sharding, types)


def shard_bytes(array: jax.ShapeDtypeStruct) -> int:
    return math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize


def _shard(architecture: Architecture, config: RunConfig, mesh: Mesh) -> dict[str, NamedSharding]:
    _check_heads_divide(architecture, mesh)
    specs = architecture.parameters
    vocabulary_axes = {path: spec.axes.index("vocabulary") for path, spec in specs.items() if "vocabulary" in spec.axes}
    shardings = parameter_shardings(architecture.parameter_shapes(), config.model.sharding, mesh, vocabulary_axes)
    for path in architecture.stacks:
        if any(shardings[path].spec[:1]):
            raise UserError(f"Cannot shard {path} along axis 0, which runs over the layers. Start its spec with null.")
    return shardings


def _check_heads_divide(architecture: Architecture, mesh: Mesh) -> None:
    if architecture.part(mesh.shape[TENSOR]).num_attention_heads % mesh.shape[SEQUENCE]:
        raise UserError(
            f"mesh.sequence_axis_size ({mesh.shape[SEQUENCE]}) times mesh.tensor_axis_size ({mesh.shape[TENSOR]}) must "
            f"divide model.num_attention_heads ({architecture.num_attention_heads}). Change the mesh."
        )
