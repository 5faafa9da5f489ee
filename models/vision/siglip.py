"""SigLIP's tower, which takes square tiles of one size, with the projectors of SmolVLM and of Gemma 3."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from models.layers.base import RMSNorm
from models.parameters import ParameterSpec, Table, norm, projection
from models.vision.tower import Patches, Surroundings, Tower, TowerBlock, layer_norm, linear

_PATCHES, _POSITIONS = "embeddings/patch_embedding", "embeddings/position_embedding/embedding"


class SiglipBlock(TowerBlock):
    def embed(self, pixels: jax.Array, patches: Patches) -> jax.Array:
        weights, (rows, columns) = self.weights(_PATCHES), jnp.unstack(patches.places, axis=-1)
        kernel = weights["kernel"].transpose(2, 3, 1, 0).reshape(-1, self.tower.hidden_size)
        numbers = jnp.asarray(self.tower.position_numbers)
        positions = self.weights(_POSITIONS)[numbers[rows] * len(numbers) + numbers[columns]]
        return self.times(pixels.astype(self.dtype), kernel, weights["bias"]) + positions

    def layer(self, hidden: jax.Array, around: Surroundings) -> jax.Array:
        heads, epsilon = self.tower.num_attention_heads, self.tower.layer_norm_eps
        inputs = self.layer_norm("layer_norm1", hidden, epsilon)
        query, key, value = (
            self.linear(f"self_attn/{letter}_proj", inputs).reshape(*hidden.shape[:2], heads, -1) for letter in "qkv"
        )
        hidden += self.linear("self_attn/out_proj", self.attend(query, key, value, query.shape[-1] ** -0.5, None))
        inner = self.linear("mlp/fc1", self.layer_norm("layer_norm2", hidden, epsilon))
        return hidden + self.linear("mlp/fc2", nn.gelu(inner.astype(jnp.float32)).astype(inner.dtype))

    def pool(self, hidden: jax.Array) -> jax.Array:
        return self.layer_norm("post_layernorm", hidden, self.tower.layer_norm_eps)


class Siglip(Tower):
    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 12
    patch_size: PositiveInt = 16
    image_size: PositiveInt = 224
    num_channels: Literal[3] = 3
    layer_norm_eps: PositiveFloat = 1e-6

    @model_validator(mode="after")
    def _check_merge(self) -> Self:
        if not self.merge or self.patches_a_side % self.merge:
            raise ValueError(f"a tile's {self.patches_a_side} patches a side do not make whole tokens")
        return self

    @property
    def patches_a_side(self) -> int:
        return self.image_size // self.patch_size

    @property
    def tile_side(self) -> int:
        return self.patches_a_side // self.merge

    @property
    def position_numbers(self) -> np.ndarray:
        """The row or column of the table of positions that each row or column of patches takes."""
        return np.arange(self.patches_a_side)

    def outer_parameters(self) -> Table:
        hidden, patch = self.hidden_size, self.patch_size
        return {
            f"{_PATCHES}/kernel": ParameterSpec.of("filter", "normal", hidden=hidden, colour=3, y=patch, x=patch),
            f"{_PATCHES}/bias": ParameterSpec.of("bias", "zeros", hidden=hidden),
            _POSITIONS: ParameterSpec.of("bias", "normal", position=self.patches_a_side**2, hidden=hidden),
        } | layer_norm("post_layernorm", hidden)

    def layer_parameters(self) -> Table:
        hidden, inner = self.hidden_size, self.intermediate_size
        table = layer_norm("layer_norm1", hidden) | layer_norm("layer_norm2", hidden)
        for name in ("q", "k", "v", "out"):
            table |= linear(f"self_attn/{name}_proj", hidden, hidden)
        return table | linear("mlp/fc1", hidden, inner) | linear("mlp/fc2", inner, hidden)


class Idefics3Block(SiglipBlock):
    def project(self, features: jax.Array) -> jax.Array:
        return self.linear("proj", features.reshape(*features.shape[:2], -1))


class Idefics3Tower(Siglip):
    """SmolVLM's. A token's patches are laid side by side, which is called a pixel shuffle, and projected."""

    image_token_id: NonNegativeInt = 128257
    hidden_size: PositiveInt = 1152
    num_attention_heads: PositiveInt = 16
    patch_size: PositiveInt = 32
    scale_factor: PositiveInt = 2

    Block: ClassVar[Any] = Idefics3Block
    renamed: ClassVar[Mapping[str, str]] = {
        "vision_tower.layers.": "vision_model.encoder.layers.",
        "vision_tower.": "vision_model.",
        "projector.": "connector.modality_projection.",
    }

    @property
    def merge(self) -> int:
        return self.scale_factor

    @property
    def position_numbers(self) -> np.ndarray:
        """transformers compares float32 fractions of the side, so some patches round down into the row before."""
        side = self.patches_a_side
        fractions = np.arange(side, dtype=np.float32) * (1 / np.float32(side))
        return np.searchsorted((np.arange(1, side) / side).astype(np.float32), fractions, side="right")

    def projector_parameters(self, decoder_width: int) -> Table:
        return projection("proj", inputs=self.hidden_size * self.merge**2, outputs=decoder_width)


class Gemma3Block(SiglipBlock):
    def pool(self, hidden: jax.Array) -> jax.Array:
        return super().pool(hidden).mean(axis=2)

    def project(self, features: jax.Array) -> jax.Array:
        normalized = RMSNorm(self.tower.layer_norm_eps, is_centred=True)(features, self.weights("norm/scale"))
        return self.times(normalized, self.weights("proj/kernel"))


class Gemma3Tower(Siglip):
    """A token's patches are averaged, normalised and projected."""

    image_token_id: NonNegativeInt = Field(default=262144, validation_alias="image_token_index")
    boi_token_index: NonNegativeInt = 255999
    eoi_token_index: NonNegativeInt = 256000
    mm_tokens_per_image: PositiveInt = 256

    Block: ClassVar[Any] = Gemma3Block
    renamed: ClassVar[Mapping[str, str]] = {
        "vision_tower.layers.": "vision_tower.encoder.layers.",
        "projector.norm.": "multi_modal_projector.mm_soft_emb_norm.",
        "projector.proj.weight": "multi_modal_projector.mm_input_projection_weight",
    }

    @property
    def merge(self) -> int:
        return self.patches_a_side // math.isqrt(self.mm_tokens_per_image)

    @property
    def marks(self) -> tuple[int, ...]:
        return self.boi_token_index, self.eoi_token_index

    def sees_whole_image(self, window: int | None) -> bool:
        return True

    def projector_parameters(self, decoder_width: int) -> Table:
        kernel = ParameterSpec.of("filter", "normal", inputs=self.hidden_size, outputs=decoder_width)  # stored so
        return norm("norm", True, hidden=self.hidden_size) | {"proj/kernel": kernel}
