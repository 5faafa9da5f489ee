"""A model that only runs forward: the types and shardings of its weights. Training extends it."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding

from horizonlm_base.errors import UserError
from configs.schema import RunConfig
from models.architecture import Architecture
from sharding.mesh import EXPERT, make_mesh
from sharding.platforms import Platform, cpu_multiplies_bfloat16, local_platform, platform_of
from trainers.step.companion import Companion
from trainers.step.selection import Selection
from trainers.step.shardings import shard_by_config, shard_on_this_host

Types = dict[str, jax.ShapeDtypeStruct]


class CompanionLayout(NamedTuple):
    companion: Companion
    model: "ModelLayout"
    own: Types
    """It shares the rest of its weights with the main model, where they are frozen. Under LoRA that is the base."""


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
    starts_adapted: bool = False
    """The adapters were trained before the run, so they are part of the model that it starts from."""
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
        if experts := architecture.experts:
            platform = platform.for_experts(experts.chosen * mesh.shape[EXPERT] / experts.count)
        if dtype == "auto":
            dtype = "bfloat16" if platform.name != "cpu" or cpu_multiplies_bfloat16() else "float32"
        shardings, named = shard_by_config(architecture, config, mesh), {}
        for name, companion in (companions or {}).items():
            other = companion.architecture
            if other and companion.following and other.parameters != architecture.with_adapters(None).parameters:
                raise UserError(f"The {name} has another shape than the model, so it cannot follow it.")
            named[name] = companion, shard_by_config(other, config, mesh) if other else shardings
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
        """With no config, for sampling."""
        mesh, shardings = shard_on_this_host(architecture, dtype)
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
            path: self._typed(path, spec.shape, spec.dtype or (self.compute_dtype if spec.is_matrix else jnp.float32))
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
        at_the_start = self.architecture if self.starts_adapted else self.architecture.with_adapters(None)
        model = ModelLayout(
            architecture=companion.architecture or at_the_start,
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
