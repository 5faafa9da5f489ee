"""The gated MLP: `down_proj(activation(gate_proj(x)) * up_proj(x))`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from models.layers.base import Block, BlockConfig, Context, FeedForwardSpec
from models.parameters import Table, projection

Activation = Callable[[jax.Array], jax.Array]


@dataclass(frozen=True)
class MLPSpec(FeedForwardSpec):
    width: int
    activation: Activation = nn.silu
    name: str = "mlp"

    def parameters(self, hidden: int) -> Table:
        return (
            projection("gate_proj", hidden=hidden, mlp=self.width)
            | projection("up_proj", hidden=hidden, mlp=self.width)
            | projection("down_proj", mlp=self.width, hidden=hidden)
        )

    def forward(self, config: BlockConfig, hidden: jax.Array, context: Context, routing: Any) -> tuple[jax.Array, Any]:
        return MLP(config, name=self.name)(hidden, self), routing


class MLP(Block):
    @nn.compact
    def __call__(self, hidden: jax.Array, spec: MLPSpec) -> jax.Array:
        inputs = self.config.parallelism.enter(hidden)
        gate, up = self.linear("gate_proj", inputs), self.linear("up_proj", inputs)
        return self.config.parallelism.leave(self.linear("down_proj", gated(spec.activation, gate, up)))


def gated(activation: Activation, gate: jax.Array, values: jax.Array) -> jax.Array:
    return (activation(gate.astype(jnp.float32)) * values).astype(values.dtype)
