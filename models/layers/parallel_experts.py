"""Experts beside a dense MLP, as in Gemma 4. Each of the two has norms around it, and the router has a third."""

from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from models.layers.base import BlockConfig, Context, Routing
from models.layers.experts import Experts, ExpertsSpec
from models.layers.layer import MLP_OUTPUT
from models.layers.mlp import MLP
from models.parameters import ParameterSpec, Table, norm

_DENSE_NORMS = "pre_feedforward_layernorm", "post_feedforward_layernorm_1"
_ROUTED_NORMS = "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2"


@dataclass(frozen=True)
class ParallelExpertsSpec(ExpertsSpec):
    """`shared` is the dense MLP, and has no gate. The block takes the residual stream without a norm."""

    def parameters(self, hidden: int) -> Table:
        table = {path: spec for path, spec in super().parameters(hidden).items() if "shared_expert_gate" not in path}
        for name in (*_DENSE_NORMS, *_ROUTED_NORMS, "router_norm"):
            table |= norm(name, hidden=hidden)
        return table | {"per_expert_scale": ParameterSpec.of("scale", "ones", choice=self.count)}

    def forward(self, config: BlockConfig, hidden: jax.Array, context: Context, routing: Any) -> tuple[jax.Array, Any]:
        return ParallelExperts(config, name=self.name)(hidden, context, routing)


class ParallelExperts(Experts):
    @nn.compact
    def __call__(self, hidden: jax.Array, context: Context, routing: Any) -> tuple[jax.Array, Routing]:
        spec: ParallelExpertsSpec = context.kind.mlp
        scale = self.weights("router_norm")["scale"].astype(jnp.float32) * hidden.shape[-1] ** -0.5
        shares, choices, routing = self.route(self.config.norm(hidden, scale), context, routing)
        # A look-up's gradient would be a scatter, in which many tokens meet at each expert.
        shares *= (nn.one_hot(choices, spec.count) * self.weights("per_expert_scale")).sum(axis=-1)
        routed = self.routed(spec, self.norm(_ROUTED_NORMS[0], hidden), shares, choices)
        assert spec.shared is not None
        dense = MLP(self.config, name="shared_expert")(self.norm(_DENSE_NORMS[0], hidden), spec.shared)
        dense, routed = checkpoint_name((dense, routed), MLP_OUTPUT)  # The norms' gradients need their inputs.
        return self.norm(_DENSE_NORMS[1], dense) + self.norm(_ROUTED_NORMS[1], routed), routing
