"""What a config would need on a cluster, as the plain data that `--json` prints."""

import math
from typing import Any

from collators.packing import Demand
from configs.errors import UserError, log
from configs.schema import RunConfig
from models.architecture import Architecture, missing_shape_keys, resolve_architecture
from models.attention.backends import FUSED, preferred_backend
from sharding.mesh import SEQUENCE, count_rows, make_mesh
from sharding.rules import axes_of, matching_rule
from tools.planning.arithmetic import estimate_memory, gpu_layout
from tools.planning.compiled import compile_to_fit, describe_devices, traffic_of
from tools.planning.hardware import Cluster
from trainers.step.planning import USABLE_SHARE, DoesNotFit, candidate_plans, memory_by_part
from trainers.step.state import StateLayout, shard_bytes
from trainers.stored_model import open_model
from trainers.tracking.speed import Work, necessary_flops, published_flops


def architecture_of(config: RunConfig) -> Architecture:
    """A recipe that spells out its shape needs no access to its model."""
    if config.initialization is None:
        return resolve_architecture(config.model)
    try:
        origin = open_model(config.initialization, config.initialization_step, config.initialization_revision)
    except UserError:
        if missing_shape_keys(config.model):
            raise
        log.warning(
            f"Cannot open {config.initialization}, so the shape is the config's, by default with a separate head."
        )
        return resolve_architecture(config.model)
    return resolve_architecture(config.model, origin.architecture)


def forecast(
    config: RunConfig, architecture: Architecture, cluster: Cluster, example_tokens: int | None
) -> dict[str, Any]:
    reference = open_model(config.trainer.ref_model).architecture if config.trainer.ref_model else None
    if cluster.topology:
        mesh = make_mesh(config.mesh, describe_devices(cluster))
        layout = StateLayout.from_config(config, architecture, mesh, reference)
    else:
        layout = gpu_layout(config, architecture, cluster.chips, reference)
    longest, rows = config.data.collator.longest_example, count_rows(layout.mesh)
    length = min(example_tokens or longest, longest)
    demand = Demand([length], config.trainer.global_batch_size * config.data.collator.cluster_length)
    tokens = int(demand.tokens)
    plans = candidate_plans(config, layout.platform, demand, rows, layout.mesh.shape[SEQUENCE])
    backend, budget = _backend(config, layout), int(USABLE_SHARE * cluster.chip.memory)
    result: dict[str, Any] = {
        "hardware": cluster.name,
        "chips": cluster.chips,
        "method": "compiled" if cluster.topology else "arithmetic estimate",
        "mesh": dict(layout.mesh.shape),
        "attention": backend,
        "available_bytes_per_chip": budget,
        "parameters": _parameters(config, layout),
    }
    programs = None
    if cluster.topology:
        try:
            programs = compile_to_fit(config, layout, backend, plans, budget)
        except DoesNotFit as error:
            return result | _memory(error.needed, fits=False) | {"reason": str(error)}
        plan, memory = programs.plan, memory_by_part(programs)
    else:
        plan = next((each for each in plans if sum(estimate_memory(layout, each).values()) <= budget), plans[-1])
        memory = estimate_memory(layout, plan)
    micro_batches = math.ceil(tokens / rows / plan.row_tokens)
    traffic = traffic_of(programs, micro_batches) if programs else None
    attended = min((length + 1) // 2, architecture.sliding_window or length)
    flops = necessary_flops(Work(tokens, tokens, tokens * attended, tokens), layout)
    seconds = {
        "arithmetic": flops / cluster.chips / (published_flops(cluster.chip.kind) or math.inf),
        "traffic": sum(row["bytes"] for row in traffic or []) / cluster.chip.link_speed,
    }
    return (
        result
        | _memory(memory, fits=sum(memory.values()) <= budget)
        | {
            "micro_batch": plan._asdict(),
            "example_tokens": length,
            "tokens_per_update": tokens,
            "micro_batches_per_update": micro_batches,
            "collectives": traffic,
            "estimated_seconds": seconds,
            "estimated_step_time_lower_bound_s": max(seconds.values()),
        }
    )


def _backend(config: RunConfig, layout: StateLayout) -> str:
    requested, platform = config.model.attention_backend, layout.platform
    if requested in FUSED.values() and requested != FUSED[platform]:
        raise UserError(f"model.attention_backend={requested} does not run on a {platform}. Set it to auto.")
    return preferred_backend(requested, platform, layout.compute_dtype, config.data.collator.longest_example)


def _memory(parts: dict[str, int], fits: bool) -> dict[str, Any]:
    return {"fits": fits, "peak_bytes_per_chip": sum(parts.values()), "bytes_per_chip": parts}


def _parameters(config: RunConfig, layout: StateLayout) -> dict[str, dict[str, Any]]:
    def describe(path: str) -> dict[str, Any]:
        array, rule = layout.params[path], matching_rule(path, config.model.sharding)
        return {
            "shape": array.shape,
            "trained": path in layout.selection,
            "rule": rule.pattern if rule else "default",
            "spec": [axes_of(entry) for entry in array.sharding.spec],
            "shard_shape": array.sharding.shard_shape(array.shape),
            "shard_bytes": shard_bytes(array),
        }

    return {path: describe(path) for path in layout.params}
