"""The weights as the sampler reads them: gathered, cast, dequantised and merged once, and not for every token."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from models.architecture import Architecture
from models.decoder import Params
from models.dora import gains, norms_of
from models.dropout import fold
from models.matmul import contract
from models.parameters import GAIN, LORA_A, LORA_B, MAGNITUDE, sibling_path
from models.quantization import CODES, SCALES, dequantize

Types = Mapping[str, jax.ShapeDtypeStruct]


@dataclass(frozen=True)
class Preparation:
    """Each further step takes more memory, and makes decoding faster."""

    source: Architecture
    stored: Types
    """The types and shardings of the weights that it is given."""
    dtype: Any
    gathers: bool = False
    dequantizes: bool = False
    merges: bool = False
    """Whether the adapters are added to their kernels. That takes plain kernels."""

    @functools.cached_property
    def architecture(self) -> Architecture:
        plain = self.source.unquantized if self.dequantizes else self.source
        if self.merges:
            return plain.with_adapters(None)
        # A copy of an adapter has its scale in the second factor, which saves a kernel for each projection.
        adapters = (each._replace(alpha=each.rank) if self.gathers else each for each in plain.adapters)
        # DoRA's gains are always worked out beforehand. They are small, and each takes a pass over its kernel.
        return dataclasses.replace(plain, adapters=tuple(each._replace(dora=each.dora and GAIN) for each in adapters))

    @functools.cached_property
    def copies(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The weights that it makes."""
        copies, mesh = {}, next(iter(self.stored.values())).sharding.mesh
        for path, spec in self.architecture.decoder_parameters.items():
            if not self.gathers and path in self.stored:
                continue
            axes = PartitionSpec(*(spec.shared_axes.get(axis) for axis in range(-len(spec.shape), 0)))
            wanted = jax.ShapeDtypeStruct(spec.shape, spec.dtype or self.dtype, sharding=NamedSharding(mesh, axes))
            stored = self.stored.get(path)
            is_new = stored is None or bool(self._adapter_scale(path))
            if is_new or ((spec.is_matrix or spec.role == "quantized") and _differs(wanted, stored)):
                copies[path] = wanted
        return copies

    @functools.cached_property
    def types(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {path: self.copies.get(path) or self.stored[path] for path in self.architecture.decoder_parameters}

    def __call__(self, params: Params) -> Params:
        """One weight is made after the other, so that little else is held meanwhile."""
        weights = {path: params[path] for path in self.types if path not in self.copies}
        for path, wanted in self.copies.items():
            if path.endswith(GAIN):
                weights[path] = jax.device_put(self._gains(params, path), wanted.sharding)
                continue
            kernel = [params[path]] if path in params else [params[sibling_path(path, n)] for n in (CODES, SCALES)]
            scale = self._adapter_scale(path)
            is_merged = scale and not path.endswith(LORA_B)
            factors = [params[sibling_path(path, name)] for name in (LORA_A, LORA_B)] if is_merged else []
            factors += [self._gains(params, path)] if is_merged and self.source.magnitudes else []
            weights[path] = _converted(wanted, scale, kernel, factors, np.uint32(zlib.crc32(path.encode())))
        return weights

    def _gains(self, params: Params, sibling: str) -> jax.Array:
        path = sibling_path(sibling, MAGNITUDE)
        return gains(params[path], norms_of(params, self.source, path, self.dtype))

    def _adapter_scale(self, path: str) -> float:
        """Returns the scale that goes into this weight, which is a merged kernel or a second factor, or else 0."""
        takes_scale = self.merges or path.endswith(LORA_B)
        adapter = self.source.adapter_of(path.replace(f"/{LORA_B}", "")) if takes_scale else None
        return adapter.scale if adapter else 0

    def steps(self) -> list["Preparation"]:
        """Lists the preparations of these weights, from none to all."""
        switches = (False, False, False), (True, False, False), (True, True, False), (True, True, True)
        return [dataclasses.replace(self, gathers=a, dequantizes=b, merges=c) for a, b, c in switches]


def _differs(wanted: jax.ShapeDtypeStruct, stored: Any) -> bool:
    sizes = [math.prod(each.sharding.shard_shape(each.shape)) for each in (wanted, stored)]
    return wanted.dtype != stored.dtype or sizes[0] > sizes[1]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _converted(to: jax.ShapeDtypeStruct, scale: float, kernel: list, factors: list, seed: jax.Array) -> jax.Array:
    def of_layer(arrays: tuple) -> jax.Array:
        kernel, factors, key = arrays
        plain = (kernel[0] if len(kernel) == 1 else dequantize(*kernel)).astype(to.dtype)
        if not factors:
            return plain
        first, second, *gain = factors
        change = contract("...ir,...ro->...io", first.astype(to.dtype), second.astype(to.dtype))
        merged = plain.astype(jnp.float32) + scale * change
        return _rounded_without_bias(merged * gain[0][..., None, :] if gain else merged, to.dtype, key)

    if len(kernel) == 1 and not factors:
        return jax.lax.with_sharding_constraint((kernel[0] * (scale or 1)).astype(to.dtype), to.sharding)
    keys = fold(seed, jnp.arange(to.shape[0], dtype=jnp.uint32))
    return jax.lax.with_sharding_constraint(jax.lax.map(of_layer, (kernel, factors, keys)), to.sharding)


def _rounded_without_bias(exact: jax.Array, dtype: Any, key: jax.Array) -> jax.Array:
    """Rounds up or down with the odds that keep the mean, by a hash of each weight's place.

    An adapter often changes a weight by less than half of bfloat16's spacing. The nearest number would then be the
    base's own, and the sampler would not be the policy that is trained.
    """
    if dtype == jnp.float32:
        return exact
    for axis in range(exact.ndim):
        key = fold(key, jax.lax.broadcasted_iota(jnp.uint32, exact.shape, axis))
    rounded = ((exact.view(jnp.uint32) + (key >> 16)) >> 16).astype(jnp.uint16).view(jnp.bfloat16)
    return jnp.where(jnp.isfinite(exact), rounded, exact.astype(dtype))
