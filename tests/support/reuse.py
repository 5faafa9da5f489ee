"""A tiny run spends its time on tracing the step and on composing its recipe, so the runs of one process share both.

No list says what the programs depend on. The key has every field of the layout, the loss and the optimizer as JAX
lowers them, and the identity of all that the step's modules define, which a test may have replaced.
"""

import copy
import dataclasses
import gc
import sys
from pathlib import Path

import jax
import jax.numpy as jnp

from collators.examples import MicroBatch
from configs.loading import _compose
from trainers.step.predictions import Predictions
from trainers.step.programs import Programs

_composed, _known, _lowered_optimizers = {}, {}, {}
_MOST_MAPS = 20_000  # Linux allows a process 65,530, and one file of tests may add 30,000.


def composed(*arguments):
    if (key := repr(arguments)) not in _composed:
        _composed[key] = _compose(*arguments)
    return copy.deepcopy(_composed[key])


def programs_for(layout, row_sums, attention, plan, target_extras):
    programs = Programs(layout, row_sums, attention, plan, target_extras)
    if layout.companions:  # their outputs are further functions, and finding their shapes takes a trace
        return programs
    fields = [getattr(layout, field.name) for field in dataclasses.fields(layout) if field.name != "optimizer"]
    definitions = _definitions()
    code = tuple(map(id, definitions))
    optimizer = repr((vars(layout.optimizer), layout.trainable)), code
    if optimizer not in _lowered_optimizers:
        _lowered_optimizers[optimizer] = _optimizer(layout), definitions  # their ids stay theirs while they live
    key = repr((fields, attention, plan)), layout.mesh, _loss(programs), _lowered_optimizers[optimizer][0], code
    return _known.setdefault(key, programs)


def drop_programs_if_many():
    """Each compiled program holds memory maps, and XLA aborts the process when it gets no more."""
    if Path("/proc/self/maps").read_bytes().count(b"\n") > _MOST_MAPS:
        _known.clear()
        jax.clear_caches()
        gc.collect()


def _loss(programs):
    layout, plan = programs.layout, programs.plan

    def loss(hidden, head, batch):
        row = jax.tree.map(lambda field: field[0], batch)
        sums = programs.row_sums(Predictions(hidden, head, row.targets, plan.logit_chunk, row.segments))
        return sums["loss"], sums

    hidden = jax.ShapeDtypeStruct((plan.row_tokens, layout.architecture.hidden_size), jnp.float32)
    outputs = layout.params[layout.architecture.head_path].size // hidden.shape[1]
    head = hidden.update(shape=(outputs, hidden.shape[1]))
    batch = MicroBatch.empty(1, plan.row_tokens, programs.target_extras)
    return jax.jit(jax.grad(loss, has_aux=True)).lower(hidden, head, batch).as_text(), programs.target_extras


def _optimizer(layout):
    params, state = jax.tree.map(lambda array: array.update(sharding=None), (layout.trainable, layout.optimizer_state))
    rates = dict.fromkeys(layout.optimizer.members, 0.0)
    return jax.jit(layout.optimizer.update).lower(params, state, params, rates).as_text()


def _definitions():
    modules = [
        module for name, module in sys.modules.items() if name.startswith(("models.", "sharding.", "trainers.step."))
    ]
    values = [value for module in modules for name, value in vars(module).items() if not name.startswith("__")]
    return values + [member for value in values if isinstance(value, type) for member in vars(value).values()]
