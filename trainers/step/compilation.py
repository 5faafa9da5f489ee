"""Compiling a run's update to fit its devices, with a cache on disk."""

import functools
import os
from collections.abc import Callable
from pathlib import Path

import jax

from collators.packing import Demand
from configs.schema import RunConfig
from models.attention.backends import backend_for, choose_backend
from models.attention.kernel_check import find_mismatch
from models.attention.layout import Backend
from sharding import hosts
from sharding.memory import device_memory
from sharding.mesh import SEQUENCE, count_rows
from trainers.step.candidates import candidate_plans
from trainers.step.forward import Plan
from trainers.step.layout import ModelLayout
from trainers.step.planning import P, fit_into_memory

_LANES_CHECKED = 2


def enable_compilation_cache() -> None:
    """`JAX_COMPILATION_CACHE_DIR` moves the cache, and `JAX_ENABLE_COMPILATION_CACHE=false` turns it off."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(caches / "horizonlm" / "xla"))


def compile_run(
    config: RunConfig,
    layout: ModelLayout,
    make_programs: Callable[[Backend, Plan], P],
    demand: Demand,
    earlier: Plan | None = None,
) -> tuple[P, str]:
    """The programs, and the name of their attention back end.

    `earlier` is the plan of the run being resumed. It is kept where it can be, so that rounding stays the same.
    """
    mesh = layout.mesh
    plans = candidate_plans(config, layout.platform, demand, count_rows(mesh), mesh.shape[SEQUENCE])
    if earlier is not None and _is_allowed(earlier, config) and _suits_devices(earlier, layout, plans[0]):
        plans.insert(0, earlier)

    agree = functools.cache(functools.partial(_agree_on_backend, config, layout))

    def backend_of(plan: Plan) -> str:
        return agree(plan.lane_tokens, min(plan.lanes, _LANES_CHECKED))

    def build(plan: Plan) -> P:
        return make_programs(backend_for(backend_of(plan), layout.platform), plan)

    programs = fit_into_memory(layout, plans, build, memory_budget(layout))
    return programs, backend_of(programs.plan)


def memory_budget(layout: ModelLayout) -> int:
    """The bytes that each device of all hosts may use."""
    devices = layout.mesh.local_devices
    return min(hosts.exchange("memory", device_memory(devices[0], len(devices))))


def _agree_on_backend(config: RunConfig, layout: ModelLayout, lane_tokens: int, lanes: int) -> str:
    def find_problem(backend: Backend) -> str | None:
        dtype, options = layout.compute_dtype, layout.compiler_options
        return find_mismatch(backend, layout.architecture, dtype, lane_tokens, lanes, options)

    requested, longest = config.model.attention_backend, config.data.collator.longest_example
    own = choose_backend(requested, layout.platform, layout.compute_dtype, longest, find_problem)
    is_unanimous = len(set(hosts.exchange("the attention back end", own))) == 1  # a kernel may fail its check on some
    return own if is_unanimous else "blockwise"


def _suits_devices(plan: Plan, layout: ModelLayout, fastest: Plan) -> bool:
    """On more devices than before, a row of many lanes could be mostly empty."""
    lanes_suit = plan.lanes == 1 or (layout.platform.rows == "lanes" and plan.row_tokens <= fastest.row_tokens)
    return lanes_suit and plan.row_tokens % layout.mesh.shape[SEQUENCE] == 0


def _is_allowed(plan: Plan, config: RunConfig) -> bool:
    return (
        config.trainer.micro_batch_tokens in ("auto", plan.row_tokens)
        and config.model.recompute in ("auto", plan.recompute)
        and (config.model.gradient_checkpointing or plan.recompute == "none")
        and config.data.collator.longest_example <= plan.lane_tokens
        and plan.logit_chunk <= max(1, plan.row_tokens // config.trainer.num_logit_iterations)
    )
