"""Parameter specs, and random initial values.

Sharding, optimizers, FLOP counts, spectra and exports take a parameter's meaning from its spec, not from its name.
"""

import functools
import math
from typing import Any, Literal, NamedTuple

import flax.core
import flax.linen as nn
import jax
import jax.numpy as jnp

from sharding.mesh import EXPERT, TENSOR

EMBEDDING, HEAD, FINAL_NORM = "embed_tokens/embedding", "lm_head/kernel", "norm/scale"
REWARD_HEAD = "score/kernel"
LORA_A, LORA_B = "lora_a", "lora_b"
MAGNITUDE, GAIN = "lora_magnitude", "lora_gain"

Role = Literal[
    "embedding",
    "head",
    "projection",
    "router",
    "adapter",
    "magnitude",
    "scale",
    "bias",
    "filter",
    "constant",
    "quantized",
]
"""An `adapter` is one of LoRA's factors, and a `magnitude` is DoRA's.
A `constant`, and the codes and scales of a `quantized` kernel, are stored but never trained."""
Initializer = Literal["normal", "fan_in", "zeros", "ones", "log_rate"]
"""`fan_in` is uniform within `1 / sqrt(inputs)`."""
NORMAL_DEVIATION = 0.02

TOWER_LAYER = "tower_layer"
_STACKING_AXES = ("layer", "expert", TOWER_LAYER)
_TENSOR_AXES = ("heads", "kv_heads", "mlp")


class ParameterSpec(NamedTuple):
    shape: tuple[int, ...]
    axes: tuple[str, ...]
    role: Role
    initializer: Initializer
    layers: tuple[int, ...] = ()
    """The layers that have this parameter, which axis 0 runs over. It is empty outside the layers."""
    is_precise: bool = False
    """Whether published files hold it in float32, whatever the type of the rest."""
    dtype: str | None = None
    """The fixed type of a parameter that is never cast."""

    @classmethod
    def of(cls, role: Role, initializer: Initializer, **sizes: int) -> "ParameterSpec":
        """Makes a spec whose axes are the names and values of `sizes`, in order."""
        return cls(tuple(sizes.values()), tuple(sizes), role, initializer)

    def stacked(self, layers: tuple[int, ...]) -> "ParameterSpec":
        return self._replace(shape=(len(layers), *self.shape), axes=("layer", *self.axes), layers=layers)

    def for_experts(self, count: int) -> "ParameterSpec":
        return self._replace(shape=(count, *self.shape), axes=("expert", *self.axes))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_stacked(self) -> bool:
        return bool(self.layers)

    @property
    def stacking_axes(self) -> int:
        """How many leading axes run over layers or experts."""
        return sum(axis in _STACKING_AXES for axis in self.axes)

    @property
    def is_matrix(self) -> bool:
        return self.role in ("embedding", "head", "projection", "router", "adapter")

    @property
    def is_of_adapter(self) -> bool:
        return self.role in ("adapter", "magnitude")

    @property
    def is_transposed(self) -> bool:
        """Whether Hugging Face stores it as `[out, in]`, where we have `[in, out]`."""
        return self.is_matrix and self.role != "embedding"

    @property
    def tensor_axis(self) -> int | None:
        """The axis that tensor parallelism splits, as a negative index."""
        return next((n - len(self.axes) for n, axis in enumerate(self.axes) if axis in _TENSOR_AXES), None)

    @property
    def shared_axes(self) -> dict[int, str]:
        """The axes that stay split during computation, as negative indices, each with its mesh axis."""
        experts = {self.axes.index("expert") - len(self.axes): EXPERT} if "expert" in self.axes else {}
        return experts | ({} if self.tensor_axis is None else {self.tensor_axis: TENSOR})


Table = dict[str, ParameterSpec]


class Adapter(NamedTuple):
    """LoRA on one projection in every layer: its kernel acts as `kernel + alpha / rank * lora_a @ lora_b`."""

    module: str
    rank: int
    alpha: float
    dora: str | None = None
    """With DoRA, the name of the array that rescales the outputs: `MAGNITUDE`, or `GAIN` where that is worked out."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


def projection(name: str, **sizes: int) -> Table:
    return {f"{name}/kernel": ParameterSpec.of("projection", "normal", **sizes)}


def norm(name: str, is_centred: bool = False, **sizes: int) -> Table:
    """A centred norm multiplies by 1 plus its scale."""
    return {f"{name}/scale": ParameterSpec.of("scale", "zeros" if is_centred else "ones", **sizes)}


def prefixed(module: str, table: Table) -> Table:
    return {f"{module}/{path}": spec for path, spec in table.items()}


def sibling_path(path: str, name: str) -> str:
    """Returns the path of the array `name` in the same module as `path`."""
    return f"{path.rpartition('/')[0]}/{name}"


_INITIALIZERS: dict[Initializer, Any] = {
    "normal": nn.initializers.normal(NORMAL_DEVIATION),
    "fan_in": lambda key, shape: jax.random.uniform(key, shape, minval=-1) * shape[-2] ** -0.5,
    "zeros": nn.initializers.zeros,
    "ones": nn.initializers.ones,
    "log_rate": lambda key, shape: jnp.log(jax.random.uniform(key, shape, minval=0.01, maxval=16)),
}


def initial_params(table: Table, depth: int, key: jax.Array) -> dict[str, jax.Array]:
    """The embedding, the head and each layer have a key of their own, into which Flax folds a module's path."""
    keys, params = jax.random.split(key, 2 + depth), {}
    for number, (path, spec) in enumerate(table.items()):
        if not spec.is_stacked:
            own = jax.random.fold_in(key, 2 + depth + number) if number else keys[0]
            params[path] = _INITIALIZERS[spec.initializer](keys[1] if spec.role == "head" else own, spec.shape)
    for layers in dict.fromkeys(spec.layers for spec in table.values() if spec.is_stacked):
        draw = functools.partial(_draw_layer, {path: spec for path, spec in table.items() if spec.layers == layers})
        params |= jax.vmap(flax.core.init(draw))(keys[2:][jnp.array(layers)])[0]
    return params


def _draw_layer(table: Table, layer: flax.core.Scope) -> dict[str, jax.Array]:
    params = {}
    for path, spec in table.items():
        _, *modules, name = path.split("/")
        scope = functools.reduce(lambda outer, module: outer.push(module, reuse=True), modules, layer)
        params[path] = scope.param(name, _INITIALIZERS[spec.initializer], spec.shape[1:])
    return params
