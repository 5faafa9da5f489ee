"""Qwen3.5's tower, which takes an image whole and at any size."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from models.parameters import ParameterSpec, Table
from models.rope import Rotation, rotate
from models.vision.tower import Patches, Surroundings, Tower, TowerBlock, axial_angles, layer_norm, linear

_EPSILON = 1e-6
_PATCHES, _POSITIONS = "patch_embed/proj", "pos_embed/embedding"


class QwenBlock(TowerBlock):
    def embed(self, pixels: jax.Array, patches: Patches) -> jax.Array:
        weights = self.weights(_PATCHES)
        # A patch is several frames deep, and those of a still image are all the same.
        kernel = weights["kernel"].astype(jnp.float32).sum(axis=2).transpose(2, 3, 1, 0)
        embedded = self.times(pixels.astype(self.dtype), kernel.reshape(pixels.shape[-1], -1), weights["bias"])
        return embedded + self._positions(patches)

    @nn.nowrap
    def _positions(self, patches: Patches) -> jax.Array:
        """Stretches the learned square of positions over each tile, from corner to corner, and interpolates."""
        table = self.weights(_POSITIONS).astype(jnp.float32)
        side = math.isqrt(len(table))
        exact = patches.places * jnp.float32(side - 1) / jnp.maximum(patches.grids[:, None] - 1, 1)
        before, total = jnp.floor(exact), jnp.zeros(())
        for corner in jnp.array([[0, 0], [0, 1], [1, 0], [1, 1]]):
            row, column = jnp.unstack(jnp.minimum(before.astype(jnp.int32) + corner, side - 1), axis=-1)
            total += table[row * side + column] * (1 - jnp.abs(exact - before - corner)).prod(axis=-1, keepdims=True)
        return total

    def rotation(self, places: jax.Array) -> Rotation:
        angles = axial_angles(places, self.tower.rope_theta, self.tower.head_width)
        return Rotation(*(function(angles.reshape(*angles.shape[:3], -1)) for function in (jnp.cos, jnp.sin)))

    def layer(self, hidden: jax.Array, around: Surroundings) -> jax.Array:
        assert around.rotation
        fused = self.linear("attn/qkv", self.layer_norm("norm1", hidden, _EPSILON))
        query, key, value = jnp.unstack(fused.reshape(*hidden.shape[:2], 3, self.tower.num_attention_heads, -1), axis=2)
        query, key = rotate(query, around.rotation), rotate(key, around.rotation)
        hidden += self.linear("attn/proj", self.attend(query, key, value, query.shape[-1] ** -0.5, around.lengths))
        inner = self.linear("mlp/linear_fc1", self.layer_norm("norm2", hidden, _EPSILON))
        return hidden + self.linear("mlp/linear_fc2", nn.gelu(inner.astype(jnp.float32)).astype(inner.dtype))

    def pool(self, hidden: jax.Array) -> jax.Array:
        return hidden

    def project(self, features: jax.Array) -> jax.Array:
        inner = self.linear("linear_fc1", self.layer_norm("norm", features, _EPSILON).reshape(*features.shape[:2], -1))
        return self.linear("linear_fc2", nn.gelu(inner.astype(jnp.float32), approximate=False).astype(inner.dtype))


class QwenTower(Tower):
    image_token_id: NonNegativeInt = 248056
    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 4304
    num_hidden_layers: PositiveInt = Field(default=27, validation_alias="depth")
    num_attention_heads: PositiveInt = Field(default=16, validation_alias="num_heads")
    patch_size: PositiveInt = 16
    temporal_patch_size: PositiveInt = 2
    spatial_merge_size: PositiveInt = 2
    num_position_embeddings: PositiveInt = 2304
    rope_theta: PositiveFloat = 10000.0
    in_channels: Literal[3] = 3
    deepstack_visual_indexes: tuple[()] = ()

    Block: ClassVar[Any] = QwenBlock
    renamed: ClassVar[Mapping[str, str]] = {
        "vision_tower.layers.": "visual.blocks.",
        "vision_tower.": "visual.",
        "projector.": "visual.merger.",
    }

    @property
    def merge(self) -> int:
        return self.spatial_merge_size

    def outer_parameters(self) -> Table:
        hidden, patch = (
            self.hidden_size,
            {"frame": self.temporal_patch_size, "y": self.patch_size, "x": self.patch_size},
        )
        return {
            f"{_PATCHES}/kernel": ParameterSpec.of("filter", "normal", hidden=hidden, colour=3, **patch),
            f"{_PATCHES}/bias": ParameterSpec.of("bias", "zeros", hidden=hidden),
            _POSITIONS: ParameterSpec.of("bias", "normal", position=self.num_position_embeddings, hidden=hidden),
        }

    def layer_parameters(self) -> Table:
        hidden, inner = self.hidden_size, self.intermediate_size
        return (
            layer_norm("norm1", hidden)
            | linear("attn/qkv", hidden, 3 * hidden)
            | linear("attn/proj", hidden, hidden)
            | layer_norm("norm2", hidden)
            | linear("mlp/linear_fc1", hidden, inner)
            | linear("mlp/linear_fc2", inner, hidden)
        )

    def projector_parameters(self, decoder_width: int) -> Table:
        merged = self.hidden_size * self.merge**2
        mlp = linear("linear_fc1", merged, merged) | linear("linear_fc2", merged, decoder_width)
        return layer_norm("norm", self.hidden_size) | mlp
