"""Gemma 4's tower: layers like its decoder's, on an image that keeps its proportions within a budget of tokens."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from models.layers.base import RMSNorm
from models.layers.layer import NORMS_AROUND
from models.layers.mlp import gated
from models.parameters import ParameterSpec, Table, norm, projection
from models.rope import Rotation, rotate
from models.vision.tower import Patches, Surroundings, Tower, TowerBlock, axial_angles

_PATCHES, _POSITIONS = "patch_embedder/input_proj", "patch_embedder/position_embedding_table"
_BOUNDS = "input_min", "input_max", "output_min", "output_max"


class Gemma4Block(TowerBlock):
    def embed(self, pixels: jax.Array, patches: Patches) -> jax.Array:
        (by_column, by_row), (rows, columns) = self.weights(_POSITIONS), jnp.unstack(patches.places, axis=-1)
        return self.linear(_PATCHES, (2 * pixels - 1).astype(self.dtype)) + (by_column[columns] + by_row[rows])

    def rotation(self, places: jax.Array) -> Rotation:
        angles = axial_angles(places[..., ::-1], self.tower.rope_theta, self.tower.head_dim)
        return Rotation(jnp.cos(angles), jnp.sin(angles))

    def layer(self, hidden: jax.Array, around: Surroundings) -> jax.Array:
        inputs = self._norm(NORMS_AROUND.before_mixer, hidden)

        def heads(letter: str) -> jax.Array:
            own = self._clipped(f"self_attn/{letter}_proj", inputs).reshape(*hidden.shape[:2], -1, self.tower.head_dim)
            if letter == "v":
                return self._norm(None, own)
            assert around.rotation
            halves = self._norm(f"self_attn/{letter}_norm", own).reshape(*own.shape[:3], 2, -1)
            return rotate(halves, around.rotation).reshape(own.shape)

        mixed = self._clipped("self_attn/o_proj", self.attend(heads("q"), heads("k"), heads("v"), 1.0, around.lengths))
        hidden += self._norm(NORMS_AROUND.after_mixer, mixed)
        inputs = self._norm(NORMS_AROUND.before_mlp, hidden)
        inner = gated(nn.gelu, self._clipped("mlp/gate_proj", inputs), self._clipped("mlp/up_proj", inputs))
        return hidden + self._norm(NORMS_AROUND.after_mlp, self._clipped("mlp/down_proj", inner))

    def pool(self, hidden: jax.Array) -> jax.Array:
        pooled = hidden.astype(jnp.float32).mean(axis=2) * self.tower.hidden_size**0.5
        if self.tower.standardize:
            pooled = (pooled - self.weights("std_bias")) * self.weights("std_scale")
        return pooled.astype(hidden.dtype)

    def project(self, features: jax.Array) -> jax.Array:
        return self.linear("embedding_projection", self._norm(None, features))

    @nn.nowrap
    def _norm(self, path: str | None, inputs: jax.Array) -> jax.Array:
        return RMSNorm(self.tower.rms_norm_eps)(inputs, self.weights(path)["scale"] if path else 1.0)

    @nn.nowrap
    def _clipped(self, path: str, inputs: jax.Array) -> jax.Array:
        if not self.tower.use_clipped_linears:
            return self.linear(f"{path}/linear", inputs)
        bounds = [self.weights(f"{path}/{name}").astype(inputs.dtype) for name in _BOUNDS]
        return jnp.clip(self.linear(f"{path}/linear", jnp.clip(inputs, *bounds[:2])), *bounds[2:])


class Gemma4Tower(Tower):
    image_token_id: NonNegativeInt = 258880
    boi_token_id: NonNegativeInt = 255999
    eoi_token_id: NonNegativeInt = 258882
    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 16
    num_attention_heads: PositiveInt = 12
    num_key_value_heads: PositiveInt = 12
    head_dim: PositiveInt = 64
    patch_size: PositiveInt = 16
    pooling_kernel_size: PositiveInt = 3
    position_embedding_size: PositiveInt = 10240
    rms_norm_eps: PositiveFloat = 1e-6
    rope_theta: PositiveFloat = 100.0
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    use_clipped_linears: bool = False
    standardize: bool = False
    use_bidirectional_attention: Literal["vision"] | None = None
    """This is the text model's key. The small sizes leave it unset."""

    Block: ClassVar[Any] = Gemma4Block
    renamed: ClassVar[Mapping[str, str]] = {
        "vision_tower.layers.": "vision_tower.encoder.layers.",
        "projector.": "embed_vision.",
    }

    @property
    def merge(self) -> int:
        return self.pooling_kernel_size

    @property
    def head_width(self) -> int:
        return self.head_dim

    @property
    def marks(self) -> tuple[int, ...]:
        return self.boi_token_id, self.eoi_token_id

    def sees_whole_image(self, window: int | None) -> bool:
        return bool(self.use_bidirectional_attention and window)

    def outer_parameters(self) -> Table:
        hidden, side = self.hidden_size, self.position_embedding_size
        table = projection(_PATCHES, inputs=3 * self.patch_size**2, outputs=hidden)
        table[_POSITIONS] = ParameterSpec.of("bias", "normal", coordinate=2, position=side, hidden=hidden)
        if self.standardize:
            table["std_bias"] = ParameterSpec.of("constant", "zeros", hidden=hidden)
            table["std_scale"] = ParameterSpec.of("constant", "ones", hidden=hidden)
        return table

    def layer_parameters(self) -> Table:
        hidden, inner = self.hidden_size, self.intermediate_size
        queries, keys = self.num_attention_heads * self.head_dim, self.num_key_value_heads * self.head_dim
        sizes = {
            "self_attn/q_proj": (hidden, queries),
            "self_attn/k_proj": (hidden, keys),
            "self_attn/v_proj": (hidden, keys),
            "self_attn/o_proj": (queries, hidden),
            "mlp/gate_proj": (hidden, inner),
            "mlp/up_proj": (hidden, inner),
            "mlp/down_proj": (inner, hidden),
        }
        table = norm("self_attn/q_norm", hidden=self.head_dim) | norm("self_attn/k_norm", hidden=self.head_dim)
        for name in filter(None, NORMS_AROUND):
            table |= norm(name, hidden=hidden)
        for path, (inputs, outputs) in sizes.items():
            table |= projection(f"{path}/linear", inputs=inputs, outputs=outputs)
            if self.use_clipped_linears:
                table |= {f"{path}/{name}": ParameterSpec.of("constant", "zeros") for name in _BOUNDS}
        return table

    def projector_parameters(self, decoder_width: int) -> Table:
        return projection("embedding_projection", inputs=self.hidden_size, outputs=decoder_width)
