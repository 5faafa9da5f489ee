"""`ModelLayout`: the types and shardings of a model's weights on a mesh, and the checks of that mesh."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from horizonlm_base.errors import UserError
from configs.schema import RunConfig
from models.architecture import Architecture
from models.parameters import LORA_B, ParameterSpec, sibling_path
from models.quantization import CODES, SCALES
from models.vision.tower import Tower
from sharding import hosts
from sharding.memory import device_memory
from sharding.mesh import AXES, EXPERT, SEQUENCE, TENSOR, make_mesh
from sharding.platforms import Platform, local_platform, platform_of
from sharding.rules import axes_of, parameter_shardings
from trainers.step.predictions import Companion
from trainers.step.selection import Selection

Types = dict[str, jax.ShapeDtypeStruct]
_SHARE_FOR_WEIGHTS = 0.7
T = TypeVar("T")


class CompanionLayout(NamedTuple):
    companion: Companion
    model: "ModelLayout"
    own: Types
    """The weights that it does not share with the main model. It shares the frozen ones, such as LoRA's base."""


@dataclass(frozen=True, kw_only=True)
class ModelLayout:
    """All that a forward pass needs to know about the weights. `StateLayout` extends it for training."""

    architecture: Architecture
    mesh: Mesh
    platform: Platform
    shardings: dict[str, NamedSharding]
    compute_dtype: Any
    is_float8: bool = False
    """Whether the step's projections multiply in float8. Only training sets it, and the sampler never reads it."""
    is_deterministic: bool = False
    selection: Selection = field(default_factory=lambda: Selection({}))
    starts_adapted: bool = False
    """Whether the adapters were trained before this run, and so belong to the model that it starts from."""
    named_companions: Mapping[str, tuple[Companion, dict[str, NamedSharding]]] = field(default_factory=dict)
    """Each companion, with the shardings of its weights."""
    reserved: Mapping[str, int] = field(default_factory=dict)
    """The bytes on each device that the objective holds by itself, by name."""

    @classmethod
    def from_config(
        cls,
        config: RunConfig,
        architecture: Architecture,
        mesh: Mesh | None = None,
        companions: Mapping[str, Companion] | None = None,
        platform: Platform | None = None,
    ) -> "ModelLayout":
        """By default the mesh is the config's, and the platform is that of the mesh's devices."""
        mesh, dtype = mesh or make_mesh(config.mesh), config.model.compute_dtype
        platform = platform or platform_of(mesh.devices.flat[0])
        if experts := architecture.experts:
            platform = platform.for_experts(experts.chosen * mesh.shape[EXPERT] / experts.count)
        shardings, named = _shard_by_config(architecture, config, mesh), {}
        for name, companion in (companions or {}).items():
            other = companion.architecture
            if other and companion.following and other.parameters != architecture.with_adapters(None).parameters:
                raise UserError(f"The {name} has another shape than the model, so it cannot follow it.")
            named[name] = companion, _shard_by_config(other, config, mesh) if other else shardings
        return ModelLayout(
            architecture=architecture,
            mesh=mesh,
            platform=platform,
            shardings=shardings,
            compute_dtype=platform.best_dtype if dtype == "auto" else jnp.dtype(dtype),
            is_deterministic=config.trainer.deterministic,
            named_companions=named,
        )

    @classmethod
    def on_this_host(cls, architecture: Architecture, dtype: Any = None) -> "ModelLayout":
        """Lays a model out on this host's devices for sampling, without a config."""
        dtype = jnp.dtype(dtype or _sampling_dtype(architecture))
        mesh, shardings = _shard_on_this_host(architecture, dtype)
        return ModelLayout(
            architecture=architecture, mesh=mesh, platform=local_platform(), shardings=shardings, compute_dtype=dtype
        )

    def with_tower(self, tower: Tower) -> "ModelLayout":
        architecture = replace(self.architecture, tower=tower)
        return replace(
            self, architecture=architecture, shardings=self.shardings | _shard_tower(architecture, self.mesh)
        )

    @property
    def trains_vision(self) -> bool:
        return any(path in self.selection for path in self.architecture.vision_parameters)

    @property
    def is_unrolled(self) -> bool:
        return self.architecture.num_hidden_layers <= self.platform.unrolled_layers

    @property
    def precision(self) -> str:
        """The types that it computes in, in words."""
        if not self.is_float8:
            return self.compute_dtype.name
        notes = ["emulated"] * self.platform.runs_on_a_cpu
        notes += ["not the routed experts'"] * bool(self.architecture.experts)
        return f"{self.compute_dtype.name} and float8 projections" + f" ({'; '.join(notes)})" * bool(notes)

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
        return {name: self._companion_layout(*each) for name, each in self.named_companions.items()}

    @property
    def running_companions(self) -> dict[str, CompanionLayout]:
        """The companions that stay on the devices and run on each micro-batch."""
        return {name: each for name, each in self.companions.items() if not each.companion.precomputing}

    def exchange(self, topic: str, value: T) -> list[T]:
        """All-gathers a value among the hosts that hold the model, which may be only this one."""
        return hosts.exchange(topic, value) if hosts.count() > 1 and self.mesh.is_multi_process else [value]

    def bytes_per_device(self) -> dict[str, int]:
        parts = self._own_arrays() | {name: each.own for name, each in self.running_companions.items() if each.own}
        sizes = {name: sum(map(shard_bytes, jax.tree.leaves(part))) for name, part in parts.items()}
        return sizes | dict(self.reserved)

    def _own_arrays(self) -> dict[str, Any]:
        return {"weights": self.params}

    def _companion_layout(self, companion: Companion, shardings: dict[str, NamedSharding]) -> CompanionLayout:
        at_the_start = self.architecture if self.starts_adapted else self.architecture.with_adapters(None)
        model = ModelLayout(
            architecture=companion.architecture or at_the_start,
            mesh=self.mesh,
            platform=self.platform,
            shardings=shardings,
            compute_dtype=self.compute_dtype,
            is_float8=self.is_float8,  # A reference must round as the model does, or their ratio would not start at 1.
        )
        is_apart = companion.architecture or companion.precomputing
        types = {path: array for path, array in model.params.items() if is_apart or path in self.selection}
        if companion.following:  # In bfloat16 its small steps would be rounded away.
            types = {path: array.update(dtype=jnp.float32) for path, array in types.items()}
        return CompanionLayout(companion, model, types)

    def _typed(self, path: str, shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self.shardings[path])


def shardings_of(types: Any) -> Any:
    return jax.tree.map(lambda array: array.sharding, types)


def shard_bytes(array: jax.ShapeDtypeStruct) -> int:
    return math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize


def _shard_by_config(architecture: Architecture, config: RunConfig, mesh: Mesh) -> dict[str, NamedSharding]:
    if architecture.quantization:
        return _shard_quantized(architecture, _shard_by_config(architecture.unquantized, config, mesh), mesh)
    _check_heads_divide(architecture, mesh)
    specs = architecture.decoder_parameters
    vocabulary_axes = {path: spec.axes.index("vocabulary") for path, spec in specs.items() if "vocabulary" in spec.axes}
    shapes = {path: spec.shape for path, spec in specs.items() if spec.role != "magnitude"}
    shardings = parameter_shardings(shapes, config.model.sharding, mesh, vocabulary_axes)
    for path in architecture.magnitudes:  # A rule for a module's matrices would not fit, so these follow a factor.
        entries, rank_axis = shardings[sibling_path(path, LORA_B)].spec, specs[path].stacking_axes
        shardings[path] = NamedSharding(mesh, PartitionSpec(*entries[:rank_axis], *entries[rank_axis + 1 :]))
    for path in architecture.stacks:
        if any(shardings[path].spec[:1]):
            raise UserError(f"Cannot shard {path} along axis 0, which runs over the layers. Start its spec with null.")
    return shardings | _shard_tower(architecture, mesh)


def _shard_tower(architecture: Architecture, mesh: Mesh) -> dict[str, NamedSharding]:
    """Every device holds all of a vision tower, so that it can encode images by itself."""
    return dict.fromkeys(architecture.vision_parameters, NamedSharding(mesh, PartitionSpec()))


def _weight_bytes(architecture: Architecture, dtype: Any) -> int:
    return sum(spec.size * jnp.dtype(spec.dtype or dtype).itemsize for spec in architecture.parameters.values())


def _sampling_dtype(architecture: Architecture) -> Any:
    """A card without bfloat16 units still takes that type for weights that would crowd out the caches in float32."""
    platform, devices = local_platform(), jax.local_devices()
    if platform.name == "cpu":
        return jnp.float32
    room = _SHARE_FOR_WEIGHTS * len(devices) * device_memory(devices[0], len(devices))
    return platform.best_dtype if _weight_bytes(architecture, platform.best_dtype) <= room else jnp.bfloat16


def _shard_on_this_host(architecture: Architecture, dtype: Any) -> tuple[Mesh, dict[str, NamedSharding]]:
    """Splits each layer's heads over the devices, so that a model may be larger than one device."""
    devices = jax.local_devices()
    sizes = set.union(*_tensor_parallel_sizes(architecture).values())
    sharing = math.gcd(len(devices), *sizes, *_tensor_parallel_blocks(architecture).values())
    mesh = Mesh(np.reshape(devices, (1, -1, 1, 1, sharing)), AXES)
    # The remaining devices hold replicas, or further shards if replicas would not fit.
    size = _weight_bytes(architecture, dtype) / sharing
    axes = (TENSOR,) if size < device_memory(devices[0], len(devices)) / 2 else (TENSOR, "fsdp")

    def sharding(spec: ParameterSpec) -> NamedSharding:
        entries: list[Any] = [None] * len(spec.shape)
        if spec.tensor_axis is not None:
            divides = spec.shape[spec.tensor_axis] % math.prod(mesh.shape[axis] for axis in axes) == 0
            entries[spec.tensor_axis] = axes if divides else TENSOR
        return NamedSharding(mesh, PartitionSpec(*entries))

    return mesh, {path: sharding(spec) for path, spec in architecture.parameters.items()}


def _shard_quantized(
    architecture: Architecture, of_kernels: dict[str, NamedSharding], mesh: Mesh
) -> dict[str, NamedSharding]:
    """Shards codes and scales like their kernel. Where their fewer rows do not divide, they are replicated."""
    for kernel, blocks in _tensor_parallel_blocks(architecture).items():
        if blocks % mesh.shape[TENSOR]:
            raise UserError(
                f"With model.quantize, mesh.tensor_axis_size ({mesh.shape[TENSOR]}) must divide the {blocks} block(s) "
                f"that the inputs of {kernel} are cut into. Change the mesh."
            )
    shardings = dict(of_kernels)
    for kernel in architecture.quantized_kernels:
        entries = shardings.pop(kernel).spec
        for path in (sibling_path(kernel, CODES), sibling_path(kernel, SCALES)):
            sizes = architecture.parameters[path].shape
            spec = (_dividing(axes_of(entry), size, mesh) or None for entry, size in zip(entries, sizes, strict=False))
            shardings[path] = NamedSharding(mesh, PartitionSpec(*spec))
    return shardings


def _dividing(axes: tuple[str, ...], size: int, mesh: Mesh) -> tuple[str, ...]:
    """Returns the longest prefix of `axes` whose devices divide `size`."""
    return _dividing(axes[:-1], size, mesh) if size % math.prod(mesh.shape[axis] for axis in axes) else axes


def _tensor_parallel_blocks(architecture: Architecture) -> dict[str, int]:
    """Counts the quantisation blocks of each kernel whose inputs are split along `tensor`."""
    scales = {path: architecture.parameters[sibling_path(path, SCALES)] for path in architecture.quantized_kernels}
    return {path: spec.shape[-2] for path, spec in scales.items() if spec.tensor_axis == -2}


def _tensor_parallel_sizes(architecture: Architecture) -> dict[str, set[int]]:
    """Returns the sizes that are split along `tensor`, under the config key that usually sets them."""
    kinds = set(architecture.layers)
    return {
        "num_attention_heads": {kind.mixer.heads for kind in kinds},
        "num_key_value_heads": {kind.mixer.kv_heads for kind in kinds},
        "intermediate_size": {width for kind in kinds for width in kind.mlp.widths},
    }


def _check_heads_divide(architecture: Architecture, mesh: Mesh) -> None:
    tensor, sequence = mesh.shape[TENSOR], mesh.shape[SEQUENCE]

    def named(key: str, size: int) -> str:
        return f"model.{key} ({size})" if size == getattr(architecture, key) else f"some layers' {key} ({size})"

    for key, sizes in _tensor_parallel_sizes(architecture).items():
        for size in (size for size in sizes if size % tensor):
            raise UserError(f"mesh.tensor_axis_size ({tensor}) must divide {named(key, size)}. Change the mesh.")
    if architecture.experts and architecture.experts.count % mesh.shape[EXPERT]:
        raise UserError(
            f"mesh.expert_axis_size ({mesh.shape[EXPERT]}) must divide the {architecture.experts.count} experts. "
            "Change the mesh."
        )
    for key, size in (kind.mixer.sequence_parallel_heads for kind in architecture.layers):
        if size % (tensor * sequence):
            raise UserError(
                f"mesh.sequence_axis_size ({sequence}) times mesh.tensor_axis_size ({tensor}) must divide "
                f"{named(key, size)}. Change the mesh."
            )
