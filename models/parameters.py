"""What a parameter is. Sharding, optimizers, counts, spectra and exports read that here, and not from its name."""

import math
from typing import Literal, NamedTuple

from sharding.mesh import EXPERT, TENSOR

EMBEDDING, HEAD, FINAL_NORM = "embed_tokens/embedding", "lm_head/kernel", "norm/scale"
REWARD_HEAD = "score/kernel"
LORA_A, LORA_B = "lora_a", "lora_b"

Role = Literal[
    "embedding", "head", "projection", "router", "adapter", "scale", "bias", "filter", "constant", "quantized"
]
"""A `constant` is stored with the weights, and never trained. Nor are the codes and scales of a `quantized` kernel."""
Initializer = Literal["normal", "fan_in", "zeros", "ones", "log_rate"]
"""`fan_in` is uniform within one over the root of the inputs."""
NORMAL_DEVIATION = 0.02

_STACKING_AXES = ("layer", "expert")
_TENSOR_AXES = ("heads", "kv_heads", "mlp")


class ParameterSpec(NamedTuple):
    shape: tuple[int, ...]
    axes: tuple[str, ...]
    role: Role
    initializer: Initializer
    layers: tuple[int, ...] = ()
    """Those that have this parameter. Axis 0 then runs over them."""
    is_precise: bool = False
    """Published files hold it in float32, whatever the type of the rest."""
    dtype: str | None = None
    """Of one that is never cast."""

    @classmethod
    def of(cls, role: Role, initializer: Initializer, **sizes: int) -> "ParameterSpec":
        """`sizes` are the axes, in their order."""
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
        """How many leading axes only hold separate parameters together."""
        return sum(axis in _STACKING_AXES for axis in self.axes)

    @property
    def is_matrix(self) -> bool:
        return self.role in ("embedding", "head", "projection", "router", "adapter")

    @property
    def is_transposed(self) -> bool:
        """Ours are `[in, out]`, and Hugging Face's `[out, in]`."""
        return self.is_matrix and self.role != "embedding"

    @property
    def tensor_axis(self) -> int | None:
        """The axis, from the end, that the devices along `tensor` share."""
        return next((n - len(self.axes) for n, axis in enumerate(self.axes) if axis in _TENSOR_AXES), None)

    @property
    def shared_axes(self) -> dict[int, str]:
        """For each axis, from the end, of which a device computes with its own share: the mesh's axis that has them."""
        experts = {self.axes.index("expert") - len(self.axes): EXPERT} if "expert" in self.axes else {}
        return experts | ({} if self.tensor_axis is None else {self.tensor_axis: TENSOR})


Table = dict[str, ParameterSpec]
"""By path."""


def projection(name: str, **sizes: int) -> Table:
    return {f"{name}/kernel": ParameterSpec.of("projection", "normal", **sizes)}


def norm(name: str, is_centred: bool = False, **sizes: int) -> Table:
    """A centred norm multiplies by 1 plus its scale."""
    return {f"{name}/scale": ParameterSpec.of("scale", "zeros" if is_centred else "ones", **sizes)}


def under(module: str, table: Table) -> Table:
    return {f"{module}/{path}": spec for path, spec in table.items()}
