"""Optax optimizers over groups of parameters, acting on a stack as they would on its separate layers."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import optax
from jax.sharding import NamedSharding, PartitionSpec

from horizonlm_base.errors import UserError, first_line
from configs.optimizers import resolve_optimizer
from configs.schema import GroupConfig
from models.decoder import Params
from models.parameters import ParameterSpec

# These work element by element, apart from sums over all parameters, so they must see a group at once.
_SUM_OVER_PARAMETERS = {f"optax.contrib.{name}" for name in ("dadapt_adamw", "dog", "dowg", "prodigy")}


class GroupedOptimizer:
    def __init__(self, groups: Mapping[str, GroupConfig], specs: Mapping[str, ParameterSpec]) -> None:
        """`specs` are those of the trained parameters."""
        self._groups, self._specs = groups, specs
        self._factories = {name: resolve_optimizer(name, group) for name, group in groups.items()}
        self.members = _assign(groups, specs)

    def init(self, params: Params) -> dict[str, Any]:
        return {name: self._transform(name, 0.0).init(self._own(name, params)) for name in self.members}

    def update(
        self, gradients: Params, state: dict[str, Any], params: Params, rates: Mapping[str, Any]
    ) -> tuple[Params, dict[str, Any]]:
        """The new parameters and state, with each group at its learning rate."""
        updates: Params = {}
        new_state = {}
        for name in self.members:
            transform = self._transform(name, rates[name])
            own, new_state[name] = transform.update(self._own(name, gradients), state[name], self._own(name, params))
            updates |= own
        return optax.apply_updates(params, updates), new_state

    def state_types(self, params: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, Any]:
        """The state's shapes. What has the shape of its parameter is sharded like it; the rest is replicated."""
        replicated = NamedSharding(next(iter(params.values())).sharding.mesh, PartitionSpec())

        def place(key_path: tuple, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            owners = (params[key.key] for key in key_path if getattr(key, "key", None) in params)
            sharding = next((owner.sharding for owner in owners if owner.shape == leaf.shape), replicated)
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        try:
            state = jax.eval_shape(self.init, params)
            jax.eval_shape(self.update, params, state, params, dict.fromkeys(self.members, 0.0))
        except (TypeError, ValueError) as error:
            raise UserError(
                f"An optimizer in trainer.groups cannot run with its arguments: {first_line(error)}"
            ) from error
        return jax.tree.map_with_path(place, state)

    def _own(self, name: str, arrays: Params) -> Params:
        return {path: arrays[path] for path in self.members[name]}

    def _transform(self, name: str, rate: Any) -> optax.GradientTransformation:
        # Given as a schedule, which every optimizer takes; some compare a plain number with 0 while tracing.
        group, build = self._groups[name], functools.partial(self._factories[name], learning_rate=lambda _: rate)

        def for_path(path: str) -> optax.GradientTransformation:
            return build(weight_decay=0.0) if re.search(group.no_weight_decay or "(?!)", path) else build()

        if group.target not in _SUM_OVER_PARAMETERS:
            return _for_each_layer(for_path, self._specs)
        if group.no_weight_decay:
            raise UserError(
                f"{group.target} decays a whole group alike. Set trainer.groups.{name}.no_weight_decay=null."
            )
        return build()


def _for_each_layer(
    transform: Callable[[str], optax.GradientTransformation], specs: Mapping[str, ParameterSpec]
) -> optax.GradientTransformation:
    """Muon and LAMB treat an array as a whole, and would take a stack of norm scales for a matrix."""

    def over_layers(function: Callable[..., Any], path: str) -> Callable[..., Any]:
        for _ in range(specs[path].stacking_axes):
            function = jax.vmap(function)
        return function

    def init(params: Params) -> dict[str, Any]:
        return {path: over_layers(transform(path).init, path)(array) for path, array in params.items()}

    def update(gradients: Params, state: dict[str, Any], params: Params) -> tuple[Params, dict[str, Any]]:
        updates, new_state = {}, {}
        for path, array in params.items():
            own = over_layers(transform(path).update, path)
            updates[path], new_state[path] = own(gradients[path], state[path], array)
        return updates, new_state

    return optax.GradientTransformation(init, update)


def _assign(groups: Mapping[str, GroupConfig], paths: Iterable[str]) -> dict[str, list[str]]:
    """Each path goes to the first group whose pattern matches, or else to the group without a pattern."""
    members: dict[str, list[str]] = {name: [] for name in groups}
    by_priority = sorted(groups, key=lambda name: groups[name].pattern is None)
    for path in paths:
        owner = next((name for name in by_priority if re.search(groups[name].pattern or "", path)), None)
        if owner is None:
            raise UserError(f"{path} is in no group. Add a group without a pattern, or add the path to trainer.frozen.")
        members[owner].append(path)
    for name, own in members.items():
        if not own:
            raise UserError(
                f"trainer.groups.{name} gets no parameter: what it matches is frozen or in another group. "
                f"Change its pattern or trainer.frozen, or remove it with ~trainer.groups.{name}."
            )
    return members
