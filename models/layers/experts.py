"""A mixture of experts in place of the MLP: a router chooses a few small MLPs for each token."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from horizonlm_base.errors import UserError
from models.kernels.expert_backends import ExpertShape, dispatch
from models.kernels.experts import Expert
from models.kernels.grouped import GroupedProduct
from models.layers.base import Block, BlockConfig, Context, FeedForwardSpec, Routing
from models.layers.mlp import MLP, MLPSpec, gated
from models.matmul import contract
from models.parameters import LORA_A, LORA_B, Adapter, ParameterSpec, Table, prefixed, sibling_path
from sharding.collectives import gather, scatter

_PROJECTIONS = "gate_proj", "up_proj", "down_proj"
_SWIGLU = functools.partial(gated, nn.silu)


def is_expert_matrix(path: str) -> bool:
    """Whether the experts' kernels multiply by this parameter as it is, and so can take it as a `Stack`."""
    *modules, name = path.split("/")
    return "experts" in modules and name in ("kernel", LORA_A, LORA_B)


@dataclass(frozen=True)
class ExpertsSpec(FeedForwardSpec):
    count: int
    chosen: int
    width: int
    renormalises: bool
    """Whether the routing weights of a token's chosen experts are scaled to add up to 1."""
    shared: MLPSpec | None = None
    """An MLP that every token also passes through, behind a sigmoid gate."""
    name: str = "mlp"
    gating: Callable[[jax.Array, jax.Array], jax.Array] = _SWIGLU
    """Maps the outputs of `gate_proj` and `up_proj` to the input of `down_proj`."""
    has_bias: bool = False
    """Whether the router and the experts' projections have biases."""
    is_always_recomputed = True  # The backward pass would otherwise keep the tokens of other devices.

    def __post_init__(self) -> None:
        if self.chosen > self.count:
            raise UserError(f"model.options.num_experts_per_tok is {self.chosen}, of {self.count} experts. Lower it.")

    def parameters(self, hidden: int) -> Table:
        each = MLPSpec(self.width).parameters(hidden)
        table = {"gate/kernel": ParameterSpec.of("router", "normal", hidden=hidden, choice=self.count)}
        if self.has_bias:
            each, table = each | _biases(each), table | _biases(table)
        if self.shared:
            table["shared_expert_gate/kernel"] = ParameterSpec.of("router", "normal", hidden=hidden, choice=1)
            table |= prefixed("shared_expert", self.shared.parameters(hidden))
        return table | prefixed("experts", {path: spec.for_experts(self.count) for path, spec in each.items()})

    def forward(self, config: BlockConfig, hidden: jax.Array, context: Context, routing: Any) -> tuple[jax.Array, Any]:
        return Experts(config, name=self.name)(hidden, context, routing)

    @property
    def widths(self) -> set[int]:
        return {self.width, *(self.shared.widths if self.shared else ())}

    def kept_width(self, expert_devices: int) -> int:
        routed = self.chosen * self.width if expert_devices == 1 else 0
        return routed + (self.shared.width if self.shared else 0)

    def shape(
        self, hidden: int, tokens: int, devices: int = 1, tensor: int = 1, adapters: Iterable[Adapter] = ()
    ) -> ExpertShape:
        """Returns one device's work. `devices` split the experts and `tensor` their width, with `tokens` in all."""
        rank = max((adapter.rank for adapter in adapters if adapter.module in _PROJECTIONS), default=0)
        return ExpertShape(self.count // devices, self.chosen, hidden, self.width // tensor, tokens, devices, rank)


def _biases(kernels: Table) -> Table:
    return {
        sibling_path(path, "bias"): ParameterSpec(spec.shape[-1:], spec.axes[-1:], "bias", "zeros")
        for path, spec in kernels.items()
    }


class Experts(Block):
    @nn.compact
    def __call__(self, hidden: jax.Array, context: Context, routing: Any) -> tuple[jax.Array, Routing]:
        spec: ExpertsSpec = context.kind.mlp
        shares, choices, routing = self.route(hidden, context, routing)
        output = self.routed(spec, hidden, shares, choices)
        if spec.shared:
            common = MLP(self.config, name="shared_expert")(hidden, spec.shared)
            output += (common * nn.sigmoid(self._logits("shared_expert_gate", hidden))).astype(output.dtype)
        return output, routing

    @nn.nowrap
    def route(self, hidden: jax.Array, context: Context, routing: Routing) -> tuple[jax.Array, jax.Array, Routing]:
        """Returns the routing weights and the choices of this device's own tokens, `[batch, length, chosen]`."""
        spec: ExpertsSpec = context.kind.mlp
        probabilities = nn.softmax(self._logits("gate", hidden))  # [batch, length, experts]
        shares, choices = jax.lax.top_k(probabilities, spec.chosen)
        if spec.renormalises:
            shares /= shares.sum(axis=-1, keepdims=True)
        choices = jnp.where(context.segments[..., None] > 0, choices, -1)  # Padding is not routed.
        return shares, choices, self._add_statistics(routing, probabilities, choices, context.segments)

    @nn.nowrap
    def _logits(self, name: str, hidden: jax.Array) -> jax.Array:
        weights = self.weights(name)
        logits = contract("blh,he->ble", hidden, weights["kernel"].astype(hidden.dtype))
        return logits + weights["bias"] if "bias" in weights else logits

    @nn.nowrap
    def routed(self, spec: ExpertsSpec, *own: jax.Array) -> jax.Array:
        """Each device along the expert axis gets the tokens of all, and computes those that chose its experts."""
        parallelism, axis = self.config.parallelism, self.config.parallelism.expert_axis
        hidden, shares, choices = (gather(parallelism.enter(array), [axis]) for array in own)
        devices, number = (jax.lax.axis_size(axis), jax.lax.axis_index(axis)) if axis else (1, 0)
        batch, length, features = hidden.shape
        shape = spec.shape(features, batch * length, devices, self._tensor_devices, self.config.adapters.values())

        keys = jax.tree.map(lambda keys: gather(keys, [axis]), self.config.dropout_keys)
        by_token = (hidden, keys), shares, choices - number * shape.experts
        flat = jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), by_token)
        expert = Expert(self._up, functools.partial(self._down, spec), keeps_inner=self.config.keeps_mlp)
        output = dispatch(self.config.platform, shape, expert, self.weights("experts"), *flat)
        return parallelism.leave(scatter(output.reshape(hidden.shape), axis))

    @nn.nowrap
    def _up(
        self, weights: Any, inputs: tuple[jax.Array, Any], grouped: GroupedProduct | None = None
    ) -> list[jax.Array]:
        return [self._project(name, weights[name], *inputs, grouped) for name in _PROJECTIONS[:2]]

    @nn.nowrap
    def _down(
        self,
        spec: ExpertsSpec,
        weights: Any,
        inputs: tuple,
        inner: list,
        shares: jax.Array,
        grouped: GroupedProduct | None = None,
    ) -> jax.Array:
        """The routing weights are applied before the product, so that their gradient does not need its result."""
        rows = (spec.gating(*inner) * shares[:, None]).astype(inner[0].dtype)
        # The devices along `tensor` add up their outputs, so each adds its share of the bias.
        return self._project(
            "down_proj", weights["down_proj"], rows, inputs[1], grouped, shares[:, None] / self._tensor_devices
        )

    @nn.nowrap
    def _project(
        self, name: str, weights: Any, rows: jax.Array, keys: Any, grouped: GroupedProduct | None, bias_factor: Any = 1
    ) -> jax.Array:
        others = {key: weight for key, weight in weights.items() if key != "bias"}
        outputs = self.apply_projection(f"experts/{name}", others, rows, keys, grouped)
        if "bias" not in weights:
            return outputs
        bias = weights["bias"].astype(outputs.dtype)
        bias = grouped.by_row(bias, len(rows)) if grouped else bias
        return (outputs + bias.astype(jnp.float32) * bias_factor).astype(outputs.dtype)

    @property
    def _tensor_devices(self) -> int:
        return jax.lax.axis_size(axis) if (axis := self.config.parallelism.tensor_axis) else 1

    @nn.nowrap
    def _add_statistics(
        self, routing: Routing, probabilities: jax.Array, choices: jax.Array, segments: jax.Array
    ) -> Routing:
        experts, axis = probabilities.shape[-1], self.config.parallelism.sequence_axis
        counts = (choices[..., None] == jnp.arange(experts)).sum(axis=-2, dtype=jnp.float32)
        max_examples = 1 + segments.shape[1] * (jax.lax.axis_size(axis) if axis else 1)
        by_example = jax.vmap(lambda own, numbers: jax.ops.segment_sum(own, numbers, max_examples))(counts, segments)
        by_example = jax.lax.psum(by_example, axis) if axis else by_example
        # Each token gets the share of its example's tokens that chose each expert.
        own = jnp.take_along_axis(by_example, segments[..., None], axis=1)
        fractions = own * choices.shape[-1] / jnp.maximum(own.sum(axis=-1, keepdims=True), 1)
        loads = jnp.concatenate([routing.loads[1:], counts.sum(axis=(0, 1))[None]])
        return Routing(loads, routing.imbalance + experts * (fractions * probabilities).sum() / len(loads))
