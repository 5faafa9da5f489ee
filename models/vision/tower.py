"""The interface of a vision tower, and the forward pass that all towers share.

An image is one or more *tiles*. A tile is cut into square *patches*, which attend to each other, and each square of
`merge` by `merge` patches then becomes one token of the decoder.
"""

import abc
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt

from models.kernels.patch_attention import fused_patch_attention, plain_patch_attention
from models.layers.base import RMSNorm
from models.matmul import project
from models.parameters import TOWER_LAYER, ParameterSpec, Table, prefixed, projection
from models.rope import Rotation
from sharding.platforms import Platform

TOWER, PROJECTOR = "vision_tower", "projector"
"""The paths of a tower's parameters start with one of these."""
_LAYERS = f"{TOWER}/layers/"

Params = Mapping[str, jax.Array]


def is_of_vision(path: str) -> bool:
    return path.partition("/")[0] in (TOWER, PROJECTOR)


class Patches(NamedTuple):
    """A batch of tiles, one in each lane. The patches of one token are neighbours, and padding comes last."""

    pixels: Any  # uint8 [lanes, length, patch * patch * 3]
    places: Any
    """Each patch's row and column, `[lanes, length, 2]`."""
    grids: Any
    """Each tile's number of rows and columns of patches, `[lanes, 2]`."""
    normalization: Any
    """The factor and the offset of each colour, `[lanes, 2, 3]`."""


class Tower(BaseModel, abc.ABC):
    """A tower's hyperparameters, under the names of `vision_config` and with the defaults of transformers."""

    model_config = ConfigDict(frozen=True)

    type: str
    """The `model_type` of the whole model."""
    image_token_id: NonNegativeInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    patch_size: PositiveInt
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    attention_dropout: Literal[0] | None = 0

    Block: ClassVar[Any]
    renamed: ClassVar[Mapping[str, str]]
    """Maps parts of our tensors' names to what the files have in their place. They are replaced in this order."""

    @property
    @abc.abstractmethod
    def merge(self) -> int: ...

    @abc.abstractmethod
    def outer_parameters(self) -> Table:
        """Lists the tower's parameters before and after its layers."""

    @abc.abstractmethod
    def layer_parameters(self) -> Table: ...

    @abc.abstractmethod
    def projector_parameters(self, decoder_width: int) -> Table: ...

    @property
    def head_width(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def tile_side(self) -> int | None:
        """The tokens along each side of a tile, in a tower that takes tiles of only one size."""
        return None

    @property
    def marks(self) -> tuple[int, ...]:
        """The tokens before and after an image, where the config names them and the chat template omits them."""
        return ()

    def sees_whole_image(self, window: int | None) -> bool:
        """Tells whether, in a decoder layer with this window, an image's tokens also attend to its later ones."""
        return False

    def parameters(self, decoder_width: int) -> Table:
        layers = {
            path: spec._replace(shape=(self.num_hidden_layers, *spec.shape), axes=(TOWER_LAYER, *spec.axes))
            for path, spec in self.layer_parameters().items()
        }
        tower = prefixed(TOWER, self.outer_parameters() | prefixed("layers", layers))
        return tower | prefixed(PROJECTOR, self.projector_parameters(decoder_width))

    def multiplications(self, decoder_width: int, tokens: int) -> int:
        """Counts the multiply-adds of the forward pass over one tile of so many tokens."""
        patches, total = tokens * self.merge**2, 0
        for path, spec in self.parameters(decoder_width).items():
            total += (
                spec.size * (patches if path.startswith(TOWER) else tokens) * (spec.role in ("projection", "filter"))
            )
        return total + 2 * patches**2 * self.hidden_size * self.num_hidden_layers


def linear(name: str, inputs: int, outputs: int) -> Table:
    bias = ParameterSpec.of("bias", "zeros", outputs=outputs)
    return projection(name, inputs=inputs, outputs=outputs) | {f"{name}/bias": bias}


def layer_norm(name: str, width: int) -> Table:
    scale, bias = ParameterSpec.of("scale", "ones", hidden=width), ParameterSpec.of("bias", "zeros", hidden=width)
    return {f"{name}/scale": scale, f"{name}/bias": bias}


class Surroundings(NamedTuple):
    """What all layers of a tower know about their batch."""

    lengths: jax.Array | None
    """Each lane's number of patches, unless no lane can have padding."""
    rotation: Rotation | None


class TowerBlock(nn.Module):
    """Computes the stages of a tower, each from its own weights. It creates none."""

    tower: Any
    platform: Platform
    is_fused: bool
    dtype: Any

    def embed(self, pixels: jax.Array, patches: Patches) -> jax.Array:
        """Maps the normalised float32 pixels to the first layer's input."""
        raise NotImplementedError

    def rotation(self, places: jax.Array) -> Rotation | None:
        return None

    def layer(self, hidden: jax.Array, around: Surroundings) -> jax.Array:
        raise NotImplementedError

    def pool(self, hidden: jax.Array) -> jax.Array:
        """Maps the last layer's output, `[lanes, tokens, merge * merge, hidden]`, to the projector's input."""
        raise NotImplementedError

    def project(self, features: jax.Array) -> jax.Array:
        raise NotImplementedError

    @nn.nowrap
    def weights(self, path: str) -> Any:
        first, *rest = path.split("/")
        return functools.reduce(lambda module, name: module[name], rest, self.get_variable("params", first))

    @nn.nowrap
    def times(self, inputs: jax.Array, kernel: jax.Array, bias: jax.Array | None = None) -> jax.Array:
        outputs = project(self.platform, inputs.reshape(-1, len(kernel)), kernel.astype(inputs.dtype))
        if bias is not None:
            outputs = (outputs + bias.astype(jnp.float32)).astype(inputs.dtype)
        return outputs.reshape(*inputs.shape[:-1], -1)

    @nn.nowrap
    def linear(self, path: str, inputs: jax.Array) -> jax.Array:
        return self.times(inputs, **self.weights(path))

    @nn.nowrap
    def layer_norm(self, path: str, inputs: jax.Array, epsilon: float) -> jax.Array:
        wide, weights = inputs.astype(jnp.float32), self.weights(path)
        normalized = RMSNorm(epsilon)(wide - wide.mean(axis=-1, keepdims=True), weights["scale"])
        return (normalized + weights["bias"]).astype(inputs.dtype)

    @nn.nowrap
    def attend(self, query: jax.Array, key: jax.Array, value: jax.Array, scale: float, lengths: Any) -> jax.Array:
        """Takes `[lanes, length, heads, dim]`, and joins the heads of the result."""
        plain = functools.partial(plain_patch_attention, most_scores=self.platform.patch_scores)
        mixed = (fused_patch_attention if self.is_fused else plain)(query, key, value, scale, lengths)
        return mixed.reshape(*query.shape[:2], -1)


def axial_angles(places: jax.Array, theta: float, head_dim: int) -> jax.Array:
    """Returns `[lanes, length, 1, 2, head_dim / 4]`: half of a head's pairs turn with each of the two coordinates."""
    exponents = np.arange(0, head_dim // 2, 2, dtype=np.float32) / np.float32(head_dim // 2)
    return places[:, :, None, :, None].astype(jnp.float32) * (1 / np.float32(theta) ** exponents)


@dataclass(frozen=True)
class Encoder:
    """A tower's forward pass, in two stages, since training may want the gradient of the second alone."""

    tower: Tower
    dtype: Any
    platform: Platform
    is_fused: bool = False
    """Whether cuDNN computes the attention."""

    def features(self, params: Params, patches: Patches) -> jax.Array:
        """Returns the projector's input, `[lanes, tokens, …]`. A backward pass keeps only each layer's input."""
        (lanes, length, _), tower = patches.pixels.shape, self.tower
        factor, offset = (patches.normalization[:, None, None, part] for part in (0, 1))
        pixels = (patches.pixels.reshape(lanes, length, -1, 3) * factor + offset).reshape(patches.pixels.shape)
        hidden = self._run("embed", params, f"{TOWER}/", pixels, patches).astype(self.dtype)
        lengths = None if tower.tile_side else jnp.maximum(patches.grids.prod(axis=-1), 1)
        around = Surroundings(lengths, self._run("rotation", {}, "", patches.places))

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def layer(hidden: jax.Array, weights: Params) -> tuple[jax.Array, None]:
            return self._run("layer", weights, _LAYERS, hidden, around), None

        hidden, _ = jax.lax.scan(layer, hidden, {path: params[path] for path in params if path.startswith(_LAYERS)})
        return self._run("pool", params, f"{TOWER}/", hidden.reshape(lanes, -1, tower.merge**2, tower.hidden_size))

    def embeddings(self, params: Params, features: jax.Array) -> jax.Array:
        """Returns what the decoder reads in place of the image tokens' embeddings, `[lanes, tokens, hidden]`."""
        return self._run("project", params, f"{PROJECTOR}/", features)

    def _run(self, stage: str, params: Params, prefix: str, *arguments: Any) -> Any:
        own = {path.removeprefix(prefix): array for path, array in params.items() if path.startswith(prefix)}
        block = self.tower.Block(self.tower, self.platform, self.is_fused, self.dtype, parent=None)
        return block.apply({"params": unflatten_dict(own, sep="/")}, *arguments, method=stage)
