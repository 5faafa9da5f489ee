"""How an architecture's weights lie on the devices, and which meshes it refuses."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from horizonlm_base.errors import UserError
from configs.schema import RunConfig
from models.architecture import Architecture
from models.layers.attention import AttentionSpec
from models.parameters import ParameterSpec
from models.quantization import CODES, SCALES, beside
from sharding.memory import device_memory
from sharding.mesh import AXES, EXPERT, SEQUENCE, TENSOR
from sharding.rules import axes_of, parameter_shardings


def shard_by_config(architecture: Architecture, config: RunConfig, mesh: Mesh) -> dict[str, NamedSharding]:
    if architecture.quantization:
        return _shard_quantized(architecture, shard_by_config(architecture.unquantized, config, mesh), mesh)
    _check_heads_divide(architecture, mesh)
    specs = architecture.parameters
    vocabulary_axes = {path: spec.axes.index("vocabulary") for path, spec in specs.items() if "vocabulary" in spec.axes}
    shardings = parameter_shardings(architecture.parameter_shapes(), config.model.sharding, mesh, vocabulary_axes)
    for path in architecture.stacks:
        if any(shardings[path].spec[:1]):
            raise UserError(f"Cannot shard {path} along axis 0, which runs over the layers. Start its spec with null.")
    return shardings


def shard_on_this_host(architecture: Architecture, dtype: Any) -> tuple[Mesh, dict[str, NamedSharding]]:
    """The devices share each layer's heads, so a model may be larger than one."""
    devices = jax.local_devices()
    sharing = math.gcd(
        len(devices), *set.union(*_shared_sizes(architecture).values()), *_shared_blocks(architecture).values()
    )
    mesh = Mesh(np.reshape(devices, (1, -1, 1, 1, sharing)), AXES)
    # What is left of the devices holds copies, or further shards if those would not fit.
    specs = architecture.parameters.values()
    size = sum(spec.size * jnp.dtype(spec.dtype or dtype).itemsize for spec in specs) / sharing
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
    """Codes and scales lie as their kernel would. Where their fewer rows do not divide, devices hold copies."""
    for kernel, blocks in _shared_blocks(architecture).items():
        if blocks % mesh.shape[TENSOR]:
            raise UserError(
                f"With model.quantize, mesh.tensor_axis_size ({mesh.shape[TENSOR]}) must divide the {blocks} block(s) "
                f"that the inputs of {kernel} are cut into. Change the mesh."
            )
    shardings = dict(of_kernels)
    for kernel in architecture.quantized_kernels:
        entries = shardings.pop(kernel).spec
        for path in (beside(kernel, CODES), beside(kernel, SCALES)):
            sizes = architecture.parameters[path].shape
            spec = (_dividing(axes_of(entry), size, mesh) or None for entry, size in zip(entries, sizes, strict=False))
            shardings[path] = NamedSharding(mesh, PartitionSpec(*spec))
    return shardings


def _dividing(axes: tuple[str, ...], size: int, mesh: Mesh) -> tuple[str, ...]:
    """As many of the first `axes` as divide `size`."""
    return _dividing(axes[:-1], size, mesh) if size % math.prod(mesh.shape[axis] for axis in axes) else axes


def _shared_blocks(architecture: Architecture) -> dict[str, int]:
    """Of each quantised kernel whose inputs the devices along `tensor` share."""
    scales = {path: architecture.parameters[beside(path, SCALES)] for path in architecture.quantized_kernels}
    return {path: spec.shape[-2] for path, spec in scales.items() if spec.tensor_axis == -2}


def _shared_sizes(architecture: Architecture) -> dict[str, set[int]]:
    """What the devices along `tensor` each take a share of, under the key that usually sets it."""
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

    for key, sizes in _shared_sizes(architecture).items():
        for size in (size for size in sizes if size % tensor):
            raise UserError(f"mesh.tensor_axis_size ({tensor}) must divide {named(key, size)}. Change the mesh.")
    if architecture.experts and architecture.experts.count % mesh.shape[EXPERT]:
        raise UserError(
            f"mesh.expert_axis_size ({mesh.shape[EXPERT]}) must divide the {architecture.experts.count} experts. "
            "Change the mesh."
        )
    for mixer in (kind.mixer for kind in architecture.layers):
        # Attention repeats its keys where they do not divide.
        is_attention = isinstance(mixer, AttentionSpec)
        key, size = ("num_attention_heads", mixer.heads) if is_attention else ("num_key_value_heads", mixer.kv_heads)
        if size % (tensor * sequence):
            raise UserError(
                f"mesh.sequence_axis_size ({sequence}) times mesh.tensor_axis_size ({tensor}) must divide "
                f"{named(key, size)}. Change the mesh."
            )
