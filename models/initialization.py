"""Random parameters, for training from scratch."""

import functools
from typing import Any

import flax.core
import flax.linen as nn
import jax
import jax.numpy as jnp

from models.parameters import NORMAL_DEVIATION, Initializer, Table

_INITIALIZERS: dict[Initializer, Any] = {
    "normal": nn.initializers.normal(NORMAL_DEVIATION),
    "fan_in": lambda key, shape: jax.random.uniform(key, shape, minval=-1) * shape[-2] ** -0.5,
    "zeros": nn.initializers.zeros,
    "ones": nn.initializers.ones,
    "log_rate": lambda key, shape: jnp.log(jax.random.uniform(key, shape, minval=0.01, maxval=16)),
}


def initial_params(table: Table, depth: int, key: jax.Array) -> dict[str, jax.Array]:
    """The embedding, the head and each layer have a key of their own, into which Flax folds a module's path."""
    keys, params = jax.random.split(key, 2 + depth), {}
    for number, (path, spec) in enumerate(table.items()):
        if not spec.is_stacked:
            own = jax.random.fold_in(key, 2 + depth + number) if number else keys[0]
            params[path] = _INITIALIZERS[spec.initializer](keys[1] if spec.role == "head" else own, spec.shape)
    for layers in dict.fromkeys(spec.layers for spec in table.values() if spec.is_stacked):
        draw = functools.partial(_draw_layer, {path: spec for path, spec in table.items() if spec.layers == layers})
        params |= jax.vmap(flax.core.init(draw))(keys[2:][jnp.array(layers)])[0]
    return params


def _draw_layer(table: Table, layer: flax.core.Scope) -> dict[str, jax.Array]:
    params = {}
    for path, spec in table.items():
        _, *modules, name = path.split("/")
        scope = functools.reduce(lambda outer, module: outer.push(module, reuse=True), modules, layer)
        params[path] = scope.param(name, _INITIALIZERS[spec.initializer], spec.shape[1:])
    return params
