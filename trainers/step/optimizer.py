"""Optax optimizers for groups of parameters, and their warmup-stable-decay learning-rate schedules."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import optax
from jax.sharding import NamedSharding, PartitionSpec

from horizonlm_base.errors import UserError, first_line
from configs.optimizers import resolve_optimizer
from configs.schema import GroupConfig, RunConfig
from models.decoder import Params
from models.parameters import ParameterSpec

# These work element by element, apart from sums over all parameters, so they must see a group at once.
_SUM_OVER_PARAMETERS = {f"optax.contrib.{name}" for name in ("dadapt_adamw", "dog", "dowg", "prodigy")}


class GroupedOptimizer:
    def __init__(self, groups: Mapping[str, GroupConfig], specs: Mapping[str, ParameterSpec]) -> None:
        """`specs` describes the trained parameters only."""
        self._groups, self._specs = groups, specs
        self._factories = {name: resolve_optimizer(name, group) for name, group in groups.items()}
        self.members = _assign_to_groups(groups, specs)

    def init(self, params: Params) -> dict[str, Any]:
        return {name: self._transform(name, 0.0).init(self._own(name, params)) for name in self.members}

    def update(
        self, gradients: Params, state: dict[str, Any], params: Params, rates: Mapping[str, Any]
    ) -> tuple[Params, dict[str, Any]]:
        """Returns the new parameters and state, with each group at its learning rate."""
        updates: Params = {}
        new_state = {}
        for name in self.members:
            transform = self._transform(name, rates[name])
            own, new_state[name] = transform.update(self._own(name, gradients), state[name], self._own(name, params))
            updates |= own
        return optax.apply_updates(params, updates), new_state

    def state_types(self, params: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, Any]:
        """Returns the state's types. An array of its parameter's shape is sharded like it, and others replicated."""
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
        # The rate is passed as a schedule, since some optimizers compare a plain number with 0 while tracing.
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
    """Maps an optimizer over stacked layers, since Muon and LAMB would treat a whole stack as one array."""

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


def _assign_to_groups(groups: Mapping[str, GroupConfig], paths: Iterable[str]) -> dict[str, list[str]]:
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


class Schedule(NamedTuple):
    """A warmup-stable-decay schedule. It runs on the host, so the rate is exact and changing it compiles nothing."""

    peak: float
    warmup: int
    stable: int | None
    """With `None`, the rate stays at its peak for ever."""
    decay: int
    final: float
    initial: float = 0.0
    is_linear: bool = False
    """Whether the decay is linear. Otherwise it is a cosine."""

    def __call__(self, updates_done: int) -> float:
        if updates_done < self.warmup:
            return self.initial + (self.peak - self.initial) * updates_done / self.warmup
        if self.stable is None or (decayed := updates_done - self.warmup - self.stable) < 0:
            return self.peak
        if decayed >= self.decay:
            return self.final
        left = 1 - decayed / self.decay if self.is_linear else (1 + math.cos(math.pi * decayed / self.decay)) / 2
        return self.final + (self.peak - self.final) * left


def resolve_schedule(name: str, group: GroupConfig, total_steps: int | None) -> Schedule:
    def run_length() -> int:
        if total_steps is None:
            raise UserError(
                f"The schedule of trainer.groups.{name} depends on the run's length, which is unknown for a stream. "
                "Set trainer.max_steps, or give the stream's length in data.num_rows."
            )
        return total_steps

    def updates(length: float) -> int:
        # The product is rounded first, or 0.07 * 100 would count as more than 7.
        return math.ceil(round(length * run_length(), 9)) if 0 < length < 1 else int(length)

    def rest_of_run(taken: int) -> int:
        return max(0, run_length() - taken - group.floor_steps)

    warmup, stable, decay = updates(group.warmup_steps), group.stable_steps, updates(group.decay_steps or 0)
    if group.initial_lr is None and 0 < group.warmup_steps < 1:
        warmup = min(warmup, run_length() - 1)  # so that even the shortest run reaches its rate
    final = group.lr * group.min_lr_ratio if group.final_lr is None else group.final_lr
    if group.schedule in ("cosine", "linear"):
        stable, decay = 0, decay or rest_of_run(warmup)
    elif stable is None and decay:
        stable = rest_of_run(warmup + decay)
    elif stable is not None and group.decay_steps is None and not final:
        decay = rest_of_run(warmup + stable)
    initial = group.initial_lr if group.initial_lr is not None else group.lr / (warmup + 1) if warmup else 0.0
    return Schedule(group.lr, warmup, stable, decay, final, initial, group.schedule == "linear")


def refuse_idle_updates(
    config: RunConfig, schedules: Mapping[str, Schedule], done: int, through: int, error: type[UserError] = UserError
) -> None:
    """Refuses a rate of 0 in the updates after `done` and up to `through`, unless the user has asked for it."""
    for name, schedule in schedules.items():
        group, key = config.trainer.groups[name], f"trainer.groups.{name}"
        is_asked = not group.lr or group.final_lr == 0 or f"{key}.decay_steps" in config.provenance.in_command
        if schedule.stable is None or schedule.final or is_asked:
            continue
        end = schedule.warmup + schedule.stable + schedule.decay
        if through > max(done, end + group.floor_steps):
            raise error(
                f"The rate of {key} is 0 from update {end + 1:,} on, so the run would learn nothing there. Let the "
                f"decay fill the run with {key}.decay_steps=null, end the run with trainer.max_steps={end}, or confirm "
                f"the rate with {key}.final_lr=0."
                + " A stored run takes another schedule with trainer.checkpoint.accept_changes=true."
                * bool(done)
            )
