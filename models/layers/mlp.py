"""The gated feed-forward block."""

from collections.abc import Callable
from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp

from models.layers.block import Block
from models.parameters import Table, projection

Activation = Callable[[jax.Array], jax.Array]


@dataclass(frozen=True)
class MLPSpec:
    width: int
    activation: Activation = nn.silu
    name: str = "mlp"
    """Of the module. Layers whose MLP has one name have parameters of one shape."""

    def parameters(self, hidden: int) -> Table:
        return (
            projection("gate_proj", hidden=hidden, mlp=self.width)
            | projection("up_proj", hidden=hidden, mlp=self.width)
            | projection("down_proj", mlp=self.width, hidden=hidden)
        )

    @property
    def widths(self) -> set[int]:
        """What the devices along `tensor` each take a share of."""
        return {self.width}

    @property
    def kept_width(self) -> int:
        """Of the inner features that the backward pass may keep."""
        return self.width


class MLP(Block):
    @nn.compact
    def __call__(self, hidden: jax.Array, spec: MLPSpec) -> jax.Array:
        gate, up = self.linear("gate_proj", hidden), self.linear("up_proj", hidden)
        return self.linear("down_proj", gated(spec.activation, gate, up))


def gated(activation: Activation, gate: jax.Array, values: jax.Array) -> jax.Array:
    return (activation(gate.astype(jnp.float32)) * values).astype(values.dtype)
