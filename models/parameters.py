"""What a parameter is. Sharding, optimizers, counts, spectra and exports read that here, and not from its name."""

import math
from typing import Literal, NamedTuple

EMBEDDING, HEAD, FINAL_NORM = "embed_tokens/embedding", "lm_head/kernel", "norm/scale"
REWARD_HEAD = "score/kernel"
LORA_A, LORA_B = "lora_a", "lora_b"

Axis = Literal["layer", "vocabulary", "hidden", "heads", "kv_heads", "head_dim", "mlp", "rank", "reward"]
Role = Literal["embedding", "head", "projection", "adapter", "scale", "bias"]
Initializer = Literal["normal", "fan_in", "zeros", "ones"]
"""`fan_in` is uniform within one over the root of the inputs."""
NORMAL_DEVIATION = 0.02

_STACKING_AXES = ("layer",)
_TENSOR_AXES = ("heads", "kv_heads", "mlp")


class ParameterSpec(NamedTuple):
    shape: tuple[int, ...]
    axes: tuple[Axis, ...]
    role: Role
    initializer: Initializer

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_stacked(self) -> bool:
        """Whether axis 0 runs over the layers."""
        return self.axes[0] == "layer"

    @property
    def stacking_axes(self) -> int:
        """How many leading axes only hold separate parameters together."""
        return sum(axis in _STACKING_AXES for axis in self.axes)

    @property
    def is_matrix(self) -> bool:
        return self.role not in ("scale", "bias")

    @property
    def is_transposed(self) -> bool:
        """Ours are `[in, out]`, and Hugging Face's `[out, in]`."""
        return self.is_matrix and self.role != "embedding"

    @property
    def tensor_axis(self) -> int | None:
        """The axis, from the end, that the devices along `tensor` share."""
        return next((n - len(self.axes) for n, axis in enumerate(self.axes) if axis in _TENSOR_AXES), None)
